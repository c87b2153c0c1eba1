"""`bench.explain` on each kind of model and rows that users bring."""

import copy
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import bench
from bench.core.problem import has_gradients
from bench.subjects.models.exported import InPieces
from bench.subjects.setup import subject_of

W = np.array([1.0, -2.0, 0.5, 3.0])
X = np.random.default_rng(0).normal(size=(11, 4))
FRAME = pd.DataFrame(X, columns=list("abcd"))
ROWS = torch.tensor(X, dtype=torch.float32)
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:explains the largest")


def explain(model, inputs=X, **options):
    return bench.explain(model, inputs, "perturbation", **{"baseline": 0} | options).numpy()


def as_problem(model, rows):
    case, _ = subject_of(model, rows, baseline=0).aimed(rows, None)
    return case.problem, case.targets


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def linear(dtype=torch.float32):
    layer = nn.Linear(4, 1, dtype=dtype)
    layer.weight.data = torch.tensor(W, dtype=dtype)[None]
    return layer


def drops(predict, rows, columns):
    """By brute force, for each row's own column of the output."""
    at = np.arange(len(rows)), columns
    return np.stack([predict(rows)[at] - predict(rows * keep)[at] for keep in 1 - np.eye(4)], 1)


def network():
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 3)
    )
    net(ROWS)
    return net


@pytest.mark.parametrize(
    "inputs",
    [X, X.astype(">f4"), X[::-1].copy()[::-1], X.tolist(), FRAME, FRAME.convert_dtypes(), ROWS],
    ids=["array", "big-endian", "reversed", "list", "frame", "nullable", "tensor"],
)
@pytest.mark.parametrize(
    "model",
    [
        linear(),
        linear(torch.float64),
        linear().forward,
        lambda x, w=torch.tensor(W).float(): x @ w,  # noqa: B008
        lambda x: np.einsum("ij,j->i", x.astype(float), W),
        lambda x: list(np.dot(x, W)),
        lambda x: x.detach().numpy() @ W,
        LinearRegression().fit(X, X @ W),
        LinearRegression().fit(FRAME, X @ W),
    ],
    ids=["f32", "f64", "method", "torch", "numpy", "list", "detached", "estimator", "named"],
)
def test_every_model_on_every_kind_of_rows(model, inputs):
    close(explain(model, inputs), X * W)


def test_numbers_beyond_a_modules_precision_are_explained_in_a_wider_one():
    close(explain(linear(), X * 1e300) / 1e300, X * W)


def test_whole_numbers_and_booleans_are_rows_too():
    frame = FRAME.abs().round().astype({"a": int, "b": bool, "c": "uint8"})
    close(explain(linear(), frame), frame.to_numpy(float) * W)
    close(explain(linear(), torch.ones(2, 4, dtype=torch.long)), np.ones((2, 4)) * W)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_a_model_in_train_mode_is_explained_in_eval_mode_and_left_untouched(wrap):
    net = network()
    before, state = copy.deepcopy(net).eval(), torch.get_rng_state()
    found = explain(wrap(net))

    def predict(rows):
        return before(torch.tensor(rows).float()).detach().numpy()

    close(found, drops(predict, X, predict(X).argmax(1)))
    assert all(part.training for part in net.modules())
    assert all(weights.requires_grad for weights in net.parameters())
    torch.testing.assert_close(net.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_function_that_writes_into_its_input_spoils_nothing():
    def doubled(x):
        x *= 2
        return np.dot(x, W)

    rows = X.copy()
    close(explain(doubled, rows), 2 * X * W)
    assert (rows == X).all()


def test_a_function_gets_tensors_if_that_gives_gradients_and_the_same_answer():
    assert has_gradients(as_problem(lambda x: x[:, 0] * x[:, 1], X)[0])
    assert not has_gradients(as_problem(lambda x: np.sin(x).sum(1), X)[0])
    for rows in (X, ROWS):  # std divides by n on arrays, and by n − 1 on tensors
        problem, _ = as_problem(lambda x: x.std(1), rows)
        close(problem.outputs(problem.inputs)[:, 0], rows.std(1))
    close(explain(lambda frame: frame["d"] * 3, FRAME), X * [0, 0, 0, 3])


@pytest.mark.parametrize("pack", [lambda y: y.squeeze(), lambda y: {"logits": y}, lambda y: (y,)])
def test_outputs_are_unpacked(pack):
    class Packed(nn.Sequential):
        def forward(self, x):
            return pack(super().forward(x))

    close(explain(Packed(network()), X[:1]), explain(network(), X[:1]))


class Flattening(nn.Sequential):
    def forward(self, x):
        return super().forward(x.view(x.size(0), 2, 2).view(x.size(0), -1))


class Stubborn(nn.Sequential):
    def forward(self, x):
        return super().forward(torch.stack([x[i] for i in range(len(x))]))


@pytest.mark.parametrize(
    ("kind", "batch", "dynamic", "train"),
    [
        (Flattening, 1, None, False),
        (Flattening, 3, None, True),
        (Flattening, 3, {"max": 4}, False),
        (Flattening, 3, {}, True),
        (Stubborn, 3, None, False),
    ],
)
def test_exported_programs_take_any_number_of_rows(kind, batch, dynamic, train):
    shapes = None if dynamic is None else ({0: torch.export.Dim("rows", **dynamic)},)
    net = kind(network()).train(train)
    program = torch.export.export(net, (ROWS[:batch].clone(),), dynamic_shapes=shapes)
    for model in (program, program.module()):
        close(explain(model), explain(network()))
        problem, _ = as_problem(model, X)
        assert has_gradients(problem)
        assert isinstance(problem.model, InPieces) == (kind is Stubborn)
    with pytest.raises(bench.UsageError, match="takes 4 columns, but the data has 3"):
        explain(program, X[:, :3])


def test_an_estimator_gets_its_columns_in_the_order_it_was_fitted_on():
    scale = make_column_transformer((StandardScaler(), ["d", "b"]), remainder="passthrough")
    model = make_pipeline(scale, LinearRegression()).fit(FRAME, X @ W)
    shuffled = FRAME[list("cadb")]
    close(explain(model, shuffled.rename(columns=str.upper)), explain(model, shuffled))
    for form in (model, model.predict, lambda rows: model.predict(rows)):
        found = explain(form, shuffled, baseline=FRAME.mean())
        close(found, ((X - X.mean(0)) * W)[:, [2, 0, 3, 1]])


def test_a_function_around_an_estimator_cannot_hide_a_wrong_order():
    model = LinearRegression().fit(FRAME, X @ W)
    close(explain(lambda rows: model.predict(rows), FRAME), X * W)
    with pytest.raises(bench.UsageError, match="same order"):
        explain(lambda rows: model.predict(rows), FRAME[list("cadb")])


@pytest.mark.parametrize(
    ("classes", "target", "column"),
    [
        (["x", "y", "z"], "z", 2),
        (["x", "y", "z"], 1, 1),
        ([1, 2, 3], 1, 0),
        ([1.0, 2.0, 3.0], "3", 2),
        ([1, 2, 3], [3, 1] * 5 + [2], [2, 0] * 5 + [1]),
        ([1, 2, 3], None, None),
    ],
)
def test_a_classifier_is_explained_by_the_probability_of_a_class(classes, target, column):
    model = LogisticRegression().fit(X, np.resize(classes, len(X)))
    column = model.predict_proba(X).argmax(1) if column is None else column
    close(explain(model, target=target), drops(model.predict_proba, X, column))


def test_a_classifier_without_probabilities_is_explained_by_its_score():
    model = RidgeClassifier().fit(X, X @ W > 0)
    close(explain(model), X * model.coef_)
    close(explain(model, target=False), -X * model.coef_)


HOLED = FRAME.mask(X[7, 2] == FRAME)
NAMED = LinearRegression().fit(FRAME, X @ W)


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        (linear(), HOLED, {}, "missing or infinite value in the inputs in row 7, column 'c'"),
        (linear(), np.ma.masked_invalid(HOLED.to_numpy()), {}, "row 7, column 2"),
        (linear(), FRAME.assign(b="text"), {}, "column 'b' of the inputs holds"),
        (linear(), [[1, 2], [3]], {}, "cannot read the inputs"),
        (linear(), X[0], {}, r"shape \(rows, features"),
        (linear(), X[:0], {}, r"shape \(rows, features"),
        (linear(), FRAME.assign(y=1), {}, "takes 4 columns, but the data has 5 columns .*'y'"),
        (LinearRegression().fit(X, X @ W), X[:, :3], {}, "takes 4 columns, but the data has 3"),
        (NAMED, X[:, :3], {}, "takes 4 columns, but the data has 3"),
        (NAMED, FRAME.rename(columns={"a": "z"}), {}, "lacks the column 'a'.* has the column 'z'"),
        (lambda x: x @ W, X[:, :3], {}, "fails on the data's 3 columns"),
        (lambda x: linear()(x), X[:, :3], {}, "3 columns: .*shapes cannot be multiplied"),
        (LinearRegression(), X, {}, "not fitted"),
        (lambda x: x.sum(), X, {}, r"shape \(\) for 2 rows"),
        (lambda x: x[0] * x[1], X[:, :2], {}, "one result for each"),
        (lambda x: (x, x), X, {}, "returned a tuple"),
        (lambda x: x.log(), ROWS, {}, "NaN or infinity for row 0"),
        (nn.Linear, X, {}, "not a class"),
        ("model.py", X, {}, "as model.py:NAME"),
        (7, X, {}, "not int"),
        (nn.LazyLinear(1), X, {}, "lazy layers"),
        (linear(), X, {"baseline": float("nan")}, "in the baseline"),
        (linear(), FRAME, {"background": FRAME[["a"]]}, "the background lacks the column 'b'"),
        (linear(), X, {"target": 1}, "only one output"),
        (network(), X, {"target": 3}, "outputs, 0 to 2"),
        (network(), X, {"target": -1}, "outputs, 0 to 2"),
        (network(), X, {"target": 0.5}, "outputs, 0 to 2"),
        (network(), X, {"target": [0, 1]}, "2 targets for 11 rows"),
        (LogisticRegression().fit(X, [1, 2] * 5 + [1]), X, {"target": 0}, "classes: 1, 2"),
    ],
)
def test_bad_input_is_refused_with_its_cause(model, inputs, options, message):
    with pytest.raises(bench.UsageError, match=message):
        explain(model, inputs, **options)


def test_rows_are_not_copied_and_the_model_sees_one_batch_at_a_time():
    rows, sizes = np.ones((100_000, 4)), []
    tracemalloc.start()
    problem, targets = as_problem(lambda x: sizes.append(len(x)) or x.astype(float), rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.shares_memory(problem.inputs.numpy(), rows)
    assert len(targets) == len(rows)
    assert max(sizes) == problem.batch_rows
    assert peak < rows.nbytes / 2
