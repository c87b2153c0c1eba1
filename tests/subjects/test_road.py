"""What holds for every kind of data: one set-up, the model's own answer, ids, and removals."""

import threading
from dataclasses import replace

import joblib
import numpy as np
import pandas as pd
import pytest
import shap
import torch
from sklearn.linear_model import Ridge
from torch import nn

import bench
from bench.cli import main
from bench.core import coalitions
from bench.subjects import setup
from bench.subjects.models import networks
from bench.subjects.subject import Recipe

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=list("abc"))
RIDGE = Ridge().fit(TABLE, TABLE.a + 2 * TABLE.b)
QUICK = {"methods": "perturbation", "metrics": "local_accuracy", "jobs": 0, "quiet": True}


def test_a_run_in_this_process_builds_its_subject_once_and_pickles_nothing(tmp_path, monkeypatch):
    built, build = [], Recipe.build
    monkeypatch.setattr(Recipe, "build", lambda recipe: built.append(1) or build(recipe))
    lock = threading.Lock()

    def model(rows):
        with lock:
            return np.asarray(rows).sum(1)

    results = bench.run(model=model, data=TABLE, baseline="mean,zero", out=tmp_path, **QUICK)
    assert set(results.cells.status) == {"ok"} and len(built) == 1


def test_a_shortcut_that_changes_the_answer_is_refused(monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Conv2d(2, 1, 38), nn.Flatten())
    spoilt = nn.Sequential(model, nn.Softplus())
    monkeypatch.setattr(networks, "with_channels_last", lambda *_: spoilt)
    with pytest.raises(bench.UsageError, match=r"row 0 .* own call gives \S+ where we would"):
        bench.explain(model, torch.ones(1, 3, 40, 40))


def test_a_function_of_tensors_is_explained_on_tensors():
    """NumPy's std divides by n, and torch's by n - 1."""
    rows = torch.tensor(TABLE.to_numpy())

    def spread(rows):
        found = rows.std(1)
        return found.detach() if isinstance(found, torch.Tensor) else found

    np.testing.assert_allclose(bench.Explainer(spread, baseline=0)(rows).output, rows.std(1))


def test_one_subject_takes_another_removal():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 36 * 36, 1))
    images = torch.rand(2, 3, 36, 36)
    grey = setup.subject_of(model, images, by="patch:18")
    blurred = grey.under(replace(grey.options, baseline="blur"))
    one, other = grey.case(images).problem, blurred.case(images).problem
    assert one.model is other.model and one.groups.equal(other.groups)
    nothing = torch.zeros(1, 4, dtype=torch.bool)
    with torch.no_grad():
        torch.testing.assert_close(coalitions.values(one, nothing), model(images * 0))
        torch.testing.assert_close(
            coalitions.values(other, nothing), model(blurred.removal.blurred(images))
        )


def test_the_largest_of_a_bare_vector_names_the_option_target(recwarn):
    horizons = nn.Linear(3, 12)
    with pytest.warns(UserWarning, match="12 outputs.*target"):
        explanation = bench.Explainer(horizons, baseline=0)(torch.ones(2, 3))
    assert "target" in explanation.notes[0]
    recwarn.clear()
    for model, options in (
        (horizons, {"target": 3}),
        (horizons, {"output": "margin"}),
        (nn.Sequential(horizons, nn.Softmax(1)), {}),
    ):
        notes = bench.Explainer(model, baseline=0, **options)(torch.ones(2, 3)).notes
        assert "target" not in " ".join([*notes, *(str(one.message) for one in recwarn)])


@pytest.mark.parametrize(
    "summary",
    [
        shap.maskers.Independent,
        shap.maskers.Partition,
        lambda rows: shap.kmeans(rows, 4, round_values=False),
    ],
)
@pytest.mark.parametrize("order", ["abc", "cab"])
def test_shaps_summaries_serve_as_the_background(summary, order):
    explanation = bench.Explainer(RIDGE, summary(TABLE[list(order)]))(TABLE[:2]).to_frame()
    expected = RIDGE.coef_ * (TABLE[:2] - TABLE.mean())
    np.testing.assert_allclose(explanation[list("abc")], expected, atol=1e-6)


def test_a_masker_without_rows_is_refused():
    with pytest.raises(bench.UsageError, match="Fixed holds no rows"):
        bench.Explainer(RIDGE, shap.maskers.Fixed())


@pytest.mark.parametrize("name", ["Customer", "row", "output", "line"])
def test_ids_and_lines_reach_every_output(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    joblib.dump(RIDGE, "model.joblib")
    ids = [f"{at:04}" for at in range(40)]
    header, *lines = TABLE.assign(**{name: ids}).to_csv(index=False).splitlines()
    (tmp_path / "rows.csv").write_text("\n".join([header, *lines[:5], "", ",,,", *lines[5:]]))
    given = ["--model", "model.joblib", "--data", "rows.csv", "--id", name.upper()]
    assert main(["explain", *given, "--out", "reasons.csv"]) == 0
    assert main(["explain", *given, "--row", "7"]) == 0
    assert f"Row 7 ({name} 0007, {'_' * (name == 'line')}line 11)" in capsys.readouterr().out
    more = ["--methods", "perturbation", "--jobs", "0", "--save-attributions", "--out", "run"]
    more += ["--rows", "40"]
    assert main(["run", *given, *more]) == 0
    assert f"{name} 00" in (tmp_path / "run" / "examples.html").read_text(encoding="utf-8")
    for path in ("reasons.csv", *tmp_path.glob("run/attributions/*perturbation*.csv")):
        written = pd.read_csv(path, dtype={name: str})
        assert written[name].tolist() == ids
        assert written["_" * (name == "row") + "row"].tolist() == list(range(40))
        assert written["_" * (name == "line") + "line"].tolist() == [*range(2, 7), *range(9, 44)]
        np.testing.assert_allclose(
            written.a - written.a[0], RIDGE.coef_[0] * (TABLE.a - TABLE.a[0])
        )
    frame = bench.Explainer(RIDGE, TABLE, id=name)(TABLE.assign(**{name: ids})[3:6]).to_frame()
    assert frame[name].tolist() == ids[3:6] and frame.index.tolist() == [3, 4, 5]
