import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sklearn import datasets

import bench
from bench.core import coalitions
from bench.registry.entries import METRICS, TASKS
from bench.tasks import real

NAMES = ["breast-cancer", "diabetes", "digits", "breast-cancer-decoys"]


def case(name, seed=0, **options):
    (only,) = TASKS[name].function(seed, **options)
    return only


@pytest.mark.parametrize(("name", "least"), list(zip(NAMES, [0.94, 0.35, 0.93, 0.94], strict=True)))
def test_the_model_has_learnt_and_the_rows_form_twenty_blocks(name, least):
    found = case(name)
    assert min(found.facts.values()) > least
    assert found.blocks.bincount().tolist() == [10] * 20
    assert len(found.feature_names) == found.problem.features
    assert {*TASKS[name].metrics, *TASKS[name].extra_metrics} <= set(METRICS.all())


def test_accuracy_is_measured_on_the_data_sets_own_rows():
    found, data = case("digits"), datasets.load_digits()
    images = torch.tensor(data.images[found.row_numbers] / 16).float()[:, None]
    assert found.problem.inputs.equal(images)
    right = found.targets.numpy() == data.target[found.row_numbers]
    assert found.facts["accuracy"] == right.mean()


def test_the_explained_rows_were_not_trained_on(monkeypatch):
    seen = []

    def network():
        model = real.training.BREAST_CANCER.network()
        model.register_forward_pre_hook(lambda _, rows: seen.append(rows[0]))
        return model

    recipe = real.training.Recipe("breast_cancer", network, 2, steps=100, rate=0.01)
    held = real.training._train(recipe, 0)["inputs"]
    assert torch.cdist(held, torch.cat(seen)).min() > 0.1


def test_the_split_chooses_the_model_and_the_seed_does_not():
    rows = case("diabetes").row_numbers
    assert case("diabetes", seed=5).row_numbers.equal(rows)
    assert case("diabetes", rows=30).row_numbers.equal(rows[:30])
    assert not case("diabetes", split=1).row_numbers.equal(rows)


@pytest.mark.parametrize("decoys", [1, 45])
def test_the_mask_holds_exactly_the_features_that_the_model_uses(decoys):
    found, plain = case("breast-cancer-decoys", decoys=decoys), case("breast-cancer")
    mask = found.references["mask"].values
    problem = found.scored_problem
    assert (coalitions.drops(problem).abs().amax(0) > 1e-5).equal(mask)
    assert found.references["dummies"].values.equal(~mask)
    assert [name.startswith("decoy") for name in found.feature_names] == (~mask).tolist()
    assert found.problem.inputs.std(0).min() > 0.5
    torch.testing.assert_close(
        *(each.problem.outputs(each.problem.inputs) for each in (found, plain))
    )


def test_a_run_scores_every_default_metric_and_tells_a_method_from_noise(tmp_path):
    tasks = [f"{name}[rows=20]" for name in NAMES if name != "digits"]
    results = bench.run(tasks, ["perturbation"], out=tmp_path / "run", jobs=0, quiet=True)
    means = results.frame.pivot_table("value", ["task", "metric"], "method")
    for name, label in zip([name for name in NAMES if name != "digits"], tasks, strict=True):
        scores = means.loc[label]
        assert {*TASKS[name].metrics, *TASKS[name].extra_metrics} <= set(scores.index)
        assert scores["perturbation"]["deletion"] < scores["random"]["deletion"]
    assert scores["perturbation"]["relevance_mass"] == pytest.approx(1)


def test_a_warm_cache_needs_no_scikit_learn():
    for name in NAMES:
        case(name)
    code = f"""import sys
from bench.registry.entries import TASKS
for name in {NAMES}: list(TASKS[name].function(0))
sys.exit(any(name in sys.modules for name in ("sklearn", "pyarrow")))"""
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3]).returncode == 0
    )
