"""ONNX files and sessions, against the models that they were made from."""

import pickle
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from onnx import helper, numpy_helper
from scipy.special import softmax
from sklearn import cluster, ensemble, linear_model, naive_bayes, neural_network, svm
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import bench
from bench.errors import UsageError
from bench.subjects.models import saved
from tests.optional import imported


def to_onnx(*arguments, **options):
    return imported("skl2onnx").to_onnx(*arguments, **options)


pytestmark = pytest.mark.filterwarnings("ignore")
DRAW = np.random.default_rng(0)
X = DRAW.normal(size=(120, 3)).astype(np.float32)
SCORE = X @ [1.0, -0.5, 0.2] + DRAW.normal(size=120) / 2
LABELS = {2: np.where(SCORE > 0, "yes", "no"), 3: 10 * np.digitize(SCORE, [-0.5, 0.5]) + 5}


@pytest.fixture
def save(tmp_path):
    def write(model, example=X, **options):
        if not isinstance(model, onnx.ModelProto):
            example = None if example is None else example[:1]
            model = to_onnx(model, example, target_opset={"": 18, "ai.onnx.ml": 3}, **options)
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


def explained(model, rows=X, **options):
    return bench.Explainer(model, method="perturbation", background=rows[-8:], **options)(rows[:5])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def linear(shape, weights, last="Identity"):
    """A network that flattens its rows and multiplies them by `weights`."""
    nodes = [
        helper.make_node("Flatten", ["rows"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["logits"]),
        helper.make_node(last, ["logits"], ["out"]),
    ]
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sizes)]
        for name, sizes in (("rows", shape), ("out", [shape[0], weights.shape[1]]))
    ]
    weights = numpy_helper.from_array(weights.astype(np.float32), "weights")
    graph = helper.make_graph(nodes, "linear", *ends, [weights])
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])


@pytest.mark.parametrize("zipmap", [True, False, "columns"])
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        linear_model.LogisticRegression(),
        ensemble.GradientBoostingClassifier(n_estimators=4),
        neural_network.MLPClassifier(4, max_iter=20, random_state=0),
        naive_bayes.GaussianNB(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_classifier_has_its_estimators_defaults(model, count, zipmap, save):
    path = save(model.fit(X, LABELS[count]), options={"zipmap": zipmap})
    for output in (None, "margin"):
        found, expected = (explained(one, output=output or "probability") for one in (path, model))
        assert list(found.target) == list(expected.target)
        assert_close(found.output, expected.output)
        assert_close(found.values, expected.values)


@pytest.mark.parametrize("zipmap", [True, "columns"])
@pytest.mark.parametrize("count", [2, 3])
def test_a_margin_goes_on_where_float32_probabilities_end(count, zipmap, save):
    model = linear_model.LogisticRegression().fit(X, LABELS[count])
    model.coef_ *= 20
    expected = explained(model, output="margin").output
    assert np.abs(expected).max() > 20
    path = save(model, options={"zipmap": zipmap})
    assert_close(explained(path, output="margin").output, expected)


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (linear_model.Ridge(), SCORE),
        (ensemble.RandomForestRegressor(3), SCORE),
        (svm.SVC(), LABELS[2]),
        (svm.NuSVC(), LABELS[2]),
        (svm.LinearSVC(), LABELS[2]),
        (svm.LinearSVC(), LABELS[3]),
        (cluster.KMeans(3, random_state=0), None),
    ],
)
def test_predictions_scores_and_clusters(model, labels, save):
    path = save(model.fit(X, labels))
    assert_close(explained(path).output, explained(model).output)
    assert_close(explained(path).values, explained(model).values)
    with pytest.raises(UsageError, match="'probability' does not apply"):
        explained(path, output="probability")


def test_an_input_for_each_column(save):
    rows = pd.DataFrame({"net pay": X[:, 0], "2nd-debt": X[:, 1], "floor": LABELS[3]})
    rows["zip"] = np.where(SCORE > 0, "01", "1")
    steps = (
        (StandardScaler(), ["net pay", "2nd-debt"]),
        (OneHotEncoder(), ["zip"]),
        (OneHotEncoder(), ["floor"]),
    )
    model = make_pipeline(make_column_transformer(*steps), linear_model.LogisticRegression())
    path = save(model.fit(rows, LABELS[2]), rows)
    found = explained(path, rows.iloc[:, ::-1].assign(label=0))
    assert list(found.feature_names) == list(rows.columns[::-1])
    assert_close(found.output, model.predict_proba(rows)[:5, 1])
    with pytest.raises(UsageError, match="'floor'"):
        explained(path, rows.assign(floor=5.5))
    with pytest.raises(UsageError, match="takes text"):
        saved.load(path).predict_proba(rows.assign(zip=1))


def test_a_classifier_of_texts(save):
    texts = ["win cash today", "lunch with mum", "cash for lunch"]
    model = make_pipeline(CountVectorizer(), linear_model.LogisticRegression()).fit(
        texts, [1, 0, 1]
    )
    types = [("text", imported("skl2onnx.common.data_types").StringTensorType([None]))]
    path = save(model, None, initial_types=types, options={CountVectorizer: {"locale": "C"}})
    found = bench.Explainer(path, method="perturbation")(texts)
    assert_close(found.output, model.decision_function(texts))


@pytest.mark.parametrize("shape", [[None, 3], [1, 3], [7, 2, 3], ["batch", 3, 4, 4]], ids=str)
def test_a_network_is_a_function_of_arrays(shape, save):
    rows = DRAW.normal(size=(20, *shape[1:]))
    weights = DRAW.normal(size=(rows[0].size, 4))
    path, logits = save(linear(shape, weights)), rows[:5].reshape(5, -1) @ weights
    assert_close(explained(path, rows).output, logits.max(1))
    assert_close(explained(path, rows, output="probability").output, softmax(logits, 1).max(1))


def test_a_softmax_of_two_is_explained_for_the_second(save):
    weights = DRAW.normal(size=(3, 2))
    path = save(linear([None, 3], weights, "Softmax"))
    assert_close(explained(path).output, softmax(X @ weights, 1)[:5, 1])


def test_a_pickle_holds_external_weights(tmp_path):
    weights, path = DRAW.normal(size=(3, 1)), tmp_path / "model.onnx"
    onnx.save(linear([None, 3], weights), path, save_as_external_data=True, size_threshold=0)
    content = pickle.dumps(saved.load(path))
    assert len([file.unlink() for file in tmp_path.iterdir()]) == 2
    assert_close(pickle.loads(content)(X), X @ weights)


def test_a_session_of_a_file_or_of_bytes(save):
    model = linear_model.LogisticRegression().fit(X, LABELS[2])
    path = save(model)
    for source in (path, path.read_bytes()):
        found = explained(onnxruntime.InferenceSession(source), target="no")
        assert_close(found.output, model.predict_proba(X)[:5, 0])


def test_threads_follow_torch(save, monkeypatch):
    model, seen = saved.load(save(linear([None, 3], np.eye(3)))), []
    real = onnxruntime.InferenceSession.run

    def spy(self, *arguments):
        seen.append(self.get_session_options().intra_op_num_threads)
        return real(self, *arguments)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", spy)
    for threads in (2, 1):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        model(X)
    assert seen == [2, 1]


def test_refusals(save, monkeypatch):
    path = save(linear_model.Ridge().fit(X, SCORE))
    with pytest.raises(UsageError, match="takes 3 columns, but the data has 2"):
        explained(path, X[:, :2])
    network = linear([None, 3], np.eye(3))
    network.graph.output.append(helper.make_tensor_value_info("flat", onnx.TensorProto.FLOAT, None))
    with pytest.raises(UsageError, match="has the outputs 'out', 'flat'; wrap"):
        explained(save(network))
    path.write_text("a,b\n1,2\n")
    with pytest.raises(UsageError, match=r"cannot load .* as an ONNX model"):
        explained(path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UsageError, match=r'pip install ".\[onnx\]"'):
        explained(path)
