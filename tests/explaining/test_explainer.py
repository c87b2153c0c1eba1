import copy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn

import bench

pytestmark = pytest.mark.filterwarnings("ignore:treeshap")


def totals(explanation):
    return explanation.base_value + explanation.values.reshape(len(explanation), -1).sum(1)


@pytest.mark.parametrize("method", [None, "treeshap[paths=true]", "shapley-gp", "kernelshap"])
def test_a_table_adds_up_to_the_second_class(pipeline, loans, method):
    explanation = bench.Explainer(pipeline, loans[:10], method)(loans[:6])
    expected = pipeline.decision_function(loans[:6])
    assert np.allclose(totals(explanation), expected, atol=1e-6)
    assert np.allclose(explanation.output, expected)
    assert list(explanation.target) == ["late"] * 6
    assert explanation.method == (method or "treeshap")


@pytest.mark.parametrize("method", ["deeplift-complete", "shapley-gp"])
def test_texts_add_up(bert, texts, method):
    model, tokenizer = bert
    explanation = bench.Explainer(model, method=method, tokenizer=tokenizer)(texts, "good")
    logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.detach()
    assert np.allclose(totals(explanation), logits[:, 1] - logits[:, 0], atol=1e-4)
    assert explanation[3].feature_names == texts[3].split()
    assert explanation[3].values.shape == (5,)
    frame = explanation.to_frame()
    assert list(frame.feature) == " ".join(texts).split()
    assert np.allclose(frame.groupby("row").attribution.sum(), explanation.values.sum(1), atol=1e-5)


@pytest.mark.parametrize("baseline", ["mask", "delete"])
def test_texts_add_up_call_after_call(bert, baseline):
    explainer = bench.Explainer(bert[0], tokenizer=bert[1], baseline=baseline)
    for text in ("good", "very good", "not bad", "not very bad"):
        for target in ("good", "bad"):
            explanation = explainer([text], target)
            assert np.allclose(totals(explanation), explanation.output, atol=1e-4)


@pytest.mark.parametrize("baseline", [None, "blur"])
@pytest.mark.parametrize("method", ["deeplift-complete", "shapley-gp"])
def test_images_add_up_call_after_call(cnn, photos, method, baseline):
    model, process = cnn
    explainer = bench.Explainer(model, method=method, processor=process, baseline=baseline)
    for photo in photos[:3]:
        best = model(process(photo)[None]).detach().max(1)
        explanation = explainer([photo])
        assert np.allclose(totals(explanation), best.values, atol=1e-4)
        assert explanation[0].target == best.indices


def test_a_linear_model_gets_its_closed_form():
    draws = np.random.default_rng(0)
    train = pd.DataFrame(draws.normal(size=(30, 3)), columns=["row", "b", "output"])
    model = LinearRegression().fit(train, train @ [1, -2, 3] + 5)
    rows = train[10:14]
    explanation = bench.Explainer(model, train)(rows[["b", "output", "row"]])
    assert np.allclose(explanation.values, (rows - train.mean()) * [1, -2, 3])
    assert np.allclose(explanation.base_value, model.predict(train).mean())
    assert explanation.target is None
    frame = explanation[1:].to_frame()
    assert list(frame) == ["_row", "target", "_output", "base_value", "row", "b", "output"]
    assert (list(frame.index), list(frame._row)) == ([11, 12, 13], [1, 2, 3])


def test_one_margin_is_the_second_class(loans):
    rows = loans[["age", "amount"]] / 1000
    model = LogisticRegression().fit(rows, np.where(loans.arrears > 0, "yes", "no"))
    one = bench.Explainer(model, rows[:5], output="margin")(rows[:2])[1]
    assert one.target == "yes"
    assert f"to {one.output:.4g} for yes" in repr(one)
    assert one.output == pytest.approx(model.decision_function(rows)[1])


def test_each_target_has_its_own_base_value(mlp):
    model, rows = mlp(4), torch.randn(9, 4)
    explainer = bench.Explainer(model, rows[:5])
    expected = model(rows[:5]).mean(0).detach()
    for targets in ([0, 0], [2, 0], [1, 2]):
        assert np.allclose(explainer(rows[5:7], targets).base_value, expected[targets], atol=1e-6)


def test_a_row_may_be_a_series_and_lack_the_dropped_columns(pipeline, raw):
    whole = pd.read_csv(raw)
    explainer = bench.Explainer(pipeline, whole, drop="label")
    expected = explainer(whole[:8])[4].values
    new = whole.drop(columns="label")
    for row in (new[4:5], new.iloc[4], whole.iloc[4], new.iloc[4].to_dict()):
        assert np.allclose(explainer(row)[0].values, expected)


@pytest.mark.parametrize("form", [torch.from_numpy, np.asarray, pd.DataFrame])
@pytest.mark.parametrize("reference", ["background", "baseline"])
def test_later_edits_reach_neither_explainer_nor_explanation(mlp, form, reference):
    numbers = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    given, rows, model = form(numbers[:1].copy()), form(numbers[1:].copy()), mlp(4)
    expected = bench.explain(model, rows, **{reference: given}).numpy()
    explainer = bench.Explainer(model, **{reference: given})
    given[:] = 7
    explanation = explainer(rows)
    rows[:] = 7
    explanation.values[:] = 7
    explanation[0].values[:] = 7
    assert np.allclose(explanation.values, expected)
    assert np.allclose(explanation.to_shap().data, numbers[1:])
    assert float(explanation[0].shown()[0].cells[0]) == pytest.approx(numbers[1, 0], rel=1e-5)


@pytest.mark.parametrize("method", [None, "own"])
def test_later_calls_copy_no_model(mlp, method):
    copies = []

    class Watched(nn.Sequential):
        def __deepcopy__(self, memo):
            copies.append(self)
            return Watched(*copy.deepcopy(list(self), memo))

    bench.method("own")(lambda problem: problem.inputs)
    explainer = bench.Explainer(Watched(*mlp(4)), torch.randn(3, 4), method)
    explainer(torch.randn(2, 4))
    before = len(copies)
    explainer(torch.randn(5, 4))
    assert len(copies) == before > 0


def test_a_method_that_writes_to_the_model_harms_no_later_call(mlp):
    @bench.method("vandal")
    def vandal(problem):
        for weight in problem.model.parameters():
            weight.data.zero_()
        return problem.inputs

    model, rows = mlp(4), torch.randn(3, 4)
    expected = model(rows)[:, 0].detach()
    explainer = bench.Explainer(model, method="vandal", baseline=0, target=0)
    for _ in range(3):
        assert np.allclose(explainer(rows).output, expected)


def test_paths_need_no_background_nor_many_rows(pipeline, loans):
    method = "treeshap[paths=true]"
    expected = bench.Explainer(pipeline, loans[:5], method)(loans[3:6])
    explainer = bench.Explainer(pipeline, method=method)
    for at in (1, 0):  # the first of these has a missing cell
        one = explainer(loans[3 + at : 4 + at])[0]
        assert np.allclose(one.values, expected[at].values)
    assert "training data" in one.notes[0]
    assert np.allclose(bench.explain(pipeline, loans[3:6], method), expected.values)


def test_treeshap_gives_the_same_on_threads(pipeline, loans):
    from bench.core.threads import pinned

    explainer = bench.Explainer(pipeline, loans)
    with pinned(2):
        shared = explainer(loans).values
    assert np.allclose(shared, explainer(loans).values, atol=1e-12)


def test_a_reference_is_never_taken_from_the_rows(pipeline, loans, cnn):
    with pytest.raises(bench.UsageError, match=r"background.*baseline"):
        bench.Explainer(pipeline)(loans)
    with pytest.raises(bench.UsageError, match="background to take the mean from"):
        bench.Explainer(cnn[0], processor=cnn[1], baseline="mean")


def test_a_caveat_is_a_warning_once_and_always_a_note(pipeline, loans, recwarn):
    explainer = bench.Explainer(pipeline, loans[:4], "treeshap", output="probability")
    for _ in range(2):
        assert "rescaled" in explainer(loans[:1]).notes[-1]
    assert [caught.filename for caught in recwarn if "rescaled" in str(caught.message)] == [
        __file__
    ]


def test_very_wide_rows_get_a_line_for_each_value_that_is_not_zero():
    rows = torch.zeros(2, 10_001)
    rows[0, [5, 9000]] = torch.tensor([2.0, 3.0])
    frame = bench.Explainer(lambda x: x.sum(1), baseline=0)(rows).to_frame()
    lines = frame[["row", "feature", "attribution"]].to_numpy().tolist()
    assert lines == [[0, "5", 2], [0, "9000", 3], [1, "0", 0]]


def test_tensors_need_no_pandas(start):
    program = (
        "import sys, torch, bench; bench.explain(torch.nn.Linear(3, 1), torch.ones(2, 3)); "
        "print({'pandas', 'sklearn', 'numba', 'shap'} & set(sys.modules))"
    )
    assert start("-c", program).communicate() == ("set()\n", "")
