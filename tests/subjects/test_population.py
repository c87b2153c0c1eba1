"""A table's whole background: what methods get, what notes say, and what a run scores against."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import bench
from bench.cli import main
from bench.running.study import Study
from bench.subjects import population
from bench.subjects.options import Options
from tests.inner import explained

pytestmark = pytest.mark.filterwarnings("ignore:the (reference is|model does not use)")


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1500, 3)).round(3), columns=["a", "b", "c"])
    return frame.assign(rare=(rng.random(1500) < 0.03) * 1.0)


@pytest.fixture
def trees(rows):
    labels = rows.a * rows.b + rows.c + 9 * rows.rare
    return HistGradientBoostingRegressor(max_iter=10, max_depth=3).fit(rows, labels)


def problem_of(model, background, row, **options):
    return explained(
        bench.Explainer(model, background, "perturbation", **options), row
    ).case.problem


def test_the_population_is_every_row_from_a_frame_or_a_file_in_any_order(trees, rows, tmp_path):
    rows.to_csv(tmp_path / "rows.csv", index=False)
    problem = problem_of(trees, rows, rows[:1])
    assert sorted(problem.population.tolist()) == sorted(rows.to_numpy().tolist())
    assert (problem.population_total, problem.reference.shape[1]) == (None, 16)
    for same in (rows[::-1], tmp_path / "rows.csv"):
        assert problem_of(trees, same, rows[:1]).population.equal(problem.population)
    old = problem_of(trees, rows, rows[:1], defaults="0.2")
    assert old.population is None and old.reference.equal(problem.reference)


@pytest.mark.parametrize("from_file", [False, True])
def test_past_its_limit_the_population_is_a_sample(trees, rows, tmp_path, monkeypatch, from_file):
    monkeypatch.setattr(population, "MOST_ROWS", 1200)
    rows = rows.sort_values("a")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    background = tmp_path / "rows.csv" if from_file else rows
    problem = problem_of(trees, background, rows[:1])
    assert (len(problem.population), problem.population_total) == (1200, 1500)
    assert abs(problem.population[:400, 0].mean() - rows.a.mean()) < 0.15
    note = "the reference is a random sample of 1,200 of the background's 1,500 rows"
    assert note in bench.Explainer(trees, background)(rows[:1]).notes


def test_each_method_tells_the_reference_that_it_used(trees, rows):
    for method, about, count in [
        ("treeshap", "the background's 1,500 rows", 1500),
        ("perturbation", "16 real rows, chosen to stand for the 1,500 of the background", 16),
    ]:
        explainer = bench.Explainer(trees, rows, method)
        assert "against" not in repr(explainer)
        explanation = explainer(rows[:1])
        assert f"the reference is {about}" in explanation.notes and about in repr(explainer)
        assert len(used := rows.iloc[explainer.reference_rows]) == count
        assert explanation.base_value[0] == pytest.approx(trees.predict(used).mean())


def test_a_method_that_reads_no_reference_names_none(trees, rows):
    explainer = bench.Explainer(trees, rows, "treeshap[paths=true]")
    assert "the reference is the training data" in " ".join(explainer(rows[:1]).notes)
    assert explainer.reference_rows is None


def test_a_plugin_that_reads_no_reference_is_not_said_to_read_trees(rows):
    @bench.method("own", takes="features", reads_reference=lambda: False)
    def own(problem):
        return torch.ones(len(problem.inputs), problem.features)

    model = LinearRegression().fit(rows, np.arange(len(rows)))
    assert (
        "the reference is the method's own" in bench.Explainer(model, rows, "own")(rows[:1]).notes
    )


@pytest.mark.parametrize("source", ["data", "background"])
def test_a_later_baseline_of_a_run_gets_the_whole_file(trees, rows, tmp_path, source):
    rows.to_csv(tmp_path / "rows.csv", index=False)
    given = {"data": rows[:30], source: tmp_path / "rows.csv", "baseline": "mean,sample,sample:9"}
    study = Study.of(trees, given.pop("data"), Options.of(given))
    populations = [study.case(2, label)[0].problem.population for label in study.subjects]
    assert [None if found is None else len(found) for found in populations] == [None, 1500, 9]


@pytest.mark.parametrize("method", [None, "perturbation"])
def test_a_fixed_sample_serves_every_method_and_names_its_rows(trees, rows, tmp_path, method):
    rows.to_parquet(tmp_path / "rows.parquet")
    explainer = bench.Explainer(trees, tmp_path / "rows.parquet", method, baseline="sample:120")
    used, found = explainer.reference_rows, explainer(rows[:2])
    assert len(set(used)) == 120 and any(", ".join(map(str, used)) in note for note in found.notes)
    assert found.base_value[0] == pytest.approx(trees.predict(rows.iloc[used]).mean())
    for baseline in ("sample:0", "sample:x", "sample:"):
        with pytest.raises(bench.UsageError, match="sample:N"):
            bench.Explainer(trees, rows, baseline=baseline)


@pytest.mark.parametrize("count", [80, 1500])
def test_an_id_that_a_pipeline_drops_changes_no_row_and_no_value(rows, count):
    found = []
    for frame in (rows[:count], rows[:count].assign(key=[f"k{at}" for at in range(count)])):
        kept = make_column_transformer(("passthrough", list(rows)))
        model = make_pipeline(kept, RandomForestClassifier(3, max_depth=3, random_state=0))
        explainer = bench.Explainer(model.fit(frame, frame.a > frame.b), frame, "perturbation")
        found.append(explained(explainer, frame[:3]))
    plain, with_id = (one.case.problem for one in found)
    assert plain.population.equal(with_id.population) and plain.reference.equal(with_id.reference)
    assert found[0].answer.values.equal(found[1].answer.values)


def test_a_rejected_cell_is_named_and_a_pickle_gets_the_same_codes(tmp_path):
    frame = pd.DataFrame({"home": ["own", "rent"] * 2000, "age": np.arange(4000.0)})
    strict, lenient = (
        make_pipeline(
            make_column_transformer((OneHotEncoder(handle_unknown=unknown), ["home"])),
            LinearRegression(),
        ).fit(frame, frame.age % 2)
        for unknown in ("error", "ignore")
    )
    frame.loc[[3917, 3990], "home"] = "boat"
    frame[:3950].to_csv(tmp_path / "one.csv", index=False)
    with pytest.raises(bench.UsageError, match="row 3917") as caught:
        bench.Explainer(strict, tmp_path / "one.csv")
    assert "'boat'" in str(caught.value) and "'home'" in str(caught.value)
    frame.loc[::7, "home"] = [f"new {at % 90}" for at in range(572)]
    frame.to_csv(tmp_path / "many.csv", index=False)
    explainer = bench.Explainer(lenient, tmp_path / "many.csv", "perturbation")
    twins = (explainer, pickle.loads(pickle.dumps(explainer)))
    here, there = (explained(one, frame[1:2]).case.problem for one in twins)
    assert here.population.equal(there.population) and here.reference.equal(there.reference)


def test_a_plugin_cannot_change_the_population(trees, rows):
    @bench.method("spoils", takes="features")
    def spoils(problem):
        before = problem.population.abs().sum()
        problem.population.zero_()
        return torch.zeros_like(problem.inputs) + before

    explainer = bench.Explainer(trees, rows, "spoils")
    for _ in range(2):
        assert explainer(rows[:1]).values[0, 0] == pytest.approx(rows.abs().sum().sum())


def test_boosted_trees_are_explained_on_their_margin_unless_asked(rows):
    labels = rows.a + rows.b > 0
    model = make_pipeline(GradientBoostingClassifier(n_estimators=5)).fit(rows, labels)
    background, some = rows[:8], rows[:3]
    found = bench.Explainer(model, background)(some)
    assert found.method == "treeshap"
    np.testing.assert_allclose(found.output, model.decision_function(some))
    forest = RandomForestClassifier(3, max_depth=2).fit(rows, labels)
    for given, output in [(model, "probability"), (model.predict_proba, None), (forest, None)]:
        found = bench.Explainer(given, background, output=output)(some)
        own = forest if given is forest else model
        np.testing.assert_allclose(found.output, own.predict_proba(some)[:, 1])
        exact = bench.explain(given, some, "shapley-exact", background=background, output=output)
        np.testing.assert_allclose(found.values, exact, atol=1e-6)
    with pytest.raises(bench.UsageError, match="for regressors"):
        bench.Explainer(model, background, output="prediction")
    with pytest.raises(bench.UsageError, match="for an estimator"):
        bench.Explainer(torch.nn.Linear(4, 1), background, output="prediction")


def test_one_row_under_several_methods_names_each_reference(rows, trees, tmp_path, capsys):
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(trees))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    files = ["--model", str(tmp_path / "model.pkl"), "--data", str(tmp_path / "rows.csv")]
    assert main(["explain", *files, "--row", "1", "--method", "treeshap,perturbation"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "the reference is the data's 1,500 rows" in text
    assert "perturbation: the reference is 16 real rows" in text


def test_a_run_judges_every_method_against_the_whole_data(trees, rows, tmp_path):
    seen = []

    @bench.metric("sees", better="lower", takes="features")
    def sees(evaluation):
        seen.append(evaluation.problem.reference)
        return float((evaluation.explain(evaluation.problem) - evaluation.attributions).abs().max())

    metrics = "shapley_error,local_accuracy,sees"
    own = {"model": trees, "data": rows, "rows": 40, "out": tmp_path / "run", "quiet": True}
    results = bench.run(None, "treeshap,shapley-exact", metrics, jobs=0, **own)
    means = results.frame.pivot_table("value", "method", "metric")
    exact = means.loc[["treeshap", "shapley-exact"]]
    assert (exact[["local_accuracy", "sees"]] < 1e-9).all().all()
    assert exact.shapley_error.treeshap < 1e-12 < 1e-4 < exact.shapley_error["shapley-exact"]
    judged = torch.cat(seen).flatten(0, 1).unique(dim=0)
    assert len(judged) > 400 and {*map(tuple, judged.tolist())} <= {*map(tuple, rows.to_numpy())}
    on_population = {name: cell.on_population for (_, name, _), cell in results.records.items()}
    assert on_population == {"treeshap": True, "shapley-exact": False, "random": False}
    text = " ".join(results.text().split())
    assert "the reference is the data's 1,500 rows" in text
    assert "shapley-exact: explains against 16 rows" in text
