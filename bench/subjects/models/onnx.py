"""ONNX models, run by onnxruntime: as an estimator, or for a network as a function of arrays."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.errors import UsageError, describe
from bench.subjects.rows import listing

from . import private_names

_CONVERTERS = ("skl2onnx", "OnnxMLTools", "CatBoost")  # of estimators, and not of networks
_LABELS = ("classlabels_strings", "classlabels_ints", "classlabels_int64s")
# These pass on their first input in another form.
_FORMS = ("ZipMap", "Identity", "Cast", "Reshape", "Normalizer")
_LOGITS = "bench_logits"


def of_session(session: Any) -> Any:
    """With its graph, which holds the labels and goes to workers."""
    return load(private_names.graph_of(session), session)


def load(source: Path | bytes, session: Any = None) -> Any:
    """The model in a file, with any weights that lie beside it. `session` may already run it."""
    name = source if isinstance(source, Path) else "the ONNX session"
    try:
        import onnx
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise UsageError(
            f'{name} needs onnx and onnxruntime: pip install ".[onnx]" ({error})'
        ) from error
    try:
        stored = onnx.load(source) if isinstance(source, Path) else onnx.load_from_string(source)
        graph = Graph(stored.SerializeToString(), session)
        return _model_of(stored, graph)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot load {name} as an ONNX model: {describe(error)}") from error


class Graph:
    """Runs a serialised model on as many threads as torch uses, or in the user's own session."""

    def __init__(self, content: bytes, session: Any = None) -> None:
        self.content, self.given = content, session
        self.sessions: dict[tuple[int, int], Any] = {}
        self.keys: list[Any] = []  # of a ZipMap
        self.inputs = {put.name: put.shape for put in self.session().get_inputs()}
        sizes = [shape[0] for shape in self.inputs.values() if shape]
        self.batch = next((size for size in sizes if isinstance(size, int) and size > 0), None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "given": None, "sessions": {}}

    def session(self) -> Any:
        if self.given is not None:
            return self.given
        key = os.getpid(), torch.get_num_threads()  # a forked process has lost a session's threads
        if key not in self.sessions:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = key[1]
            options.log_severity_level = 4  # it would also print the errors that it raises
            self.sessions[key] = onnxruntime.InferenceSession(
                self.content, options, providers=["CPUExecutionProvider"]
            )
        return self.sessions[key]

    def run(self, outputs: list[str], feed: dict[str, np.ndarray]) -> np.ndarray:
        """One output, or several side by side."""
        count = len(next(iter(feed.values())))
        if self.batch in (None, count):
            return self._run(outputs, feed)
        parts = []
        for start in range(0, count, self.batch):
            rows = np.arange(start, start + self.batch).clip(max=count - 1)
            parts.append(self._run(outputs, {name: cells[rows] for name, cells in feed.items()}))
        return np.concatenate(parts)[:count]

    def _run(self, outputs: list[str], feed: dict[str, np.ndarray]) -> np.ndarray:
        found = self.session().run(outputs, feed)
        if isinstance(found[0], list):  # a ZipMap, which has a dict for each row
            return np.array([[row[key] for key in self.keys] for row in found[0]], np.float32)
        return np.column_stack(found) if len(found) > 1 else np.atleast_1d(found[0])


class Network:
    """A function of arrays."""

    def __init__(self, graph: Graph, dtype: np.dtype, output: str) -> None:
        self.graph, self.dtype, self.output = graph, dtype, output

    def __call__(self, rows: Any) -> np.ndarray:
        (name,) = self.graph.inputs
        return self.graph.run([self.output], {name: _typed(np.asarray(rows), self.dtype, name)})


class Method:
    """Outputs of a graph, for a table: all of it in one input, or a column in each."""

    def __init__(self, graph: Graph, types: list[np.dtype], *outputs: str, sign: int = 1) -> None:
        self.graph, self.types, self.outputs, self.sign = graph, types, list(outputs), sign

    def __call__(self, rows: Any) -> np.ndarray:
        inputs, feed = self.graph.inputs, {}
        cells = rows.iloc if hasattr(rows, "iloc") else _as_array(rows)
        for place, (name, shape) in enumerate(inputs.items()):
            values = np.asarray(cells[:, place] if len(inputs) > 1 else cells[:])
            values = _typed(values, self.types[place], name)
            feed[name] = values.reshape(len(values), -1) if len(shape) == 2 else values.ravel()
        found = self.graph.run(self.outputs, feed)
        return -found if self.sign < 0 else found


class OnnxModel:
    """An estimator with those of scikit-learn's methods and attributes that the graph supports.

    column_kinds_: "text" or "number", for each column.
    """

    underscores_ = True  # skl2onnx puts "_" for each space or sign in a column's name

    def __init__(self, **members: Any) -> None:
        vars(self).update(members)


def _as_array(rows: Any) -> np.ndarray:
    if hasattr(rows, "toarray"):
        return np.asarray(rows.toarray())
    return rows if isinstance(rows, np.ndarray) else np.array(rows, object)


def _typed(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Cells in an input's type, unless that would change more than their precision."""
    if dtype.kind == "O":
        cells = values.astype(object)
        if not all(isinstance(cell, str) for cell in set(cells.flat) if cell == cell):  # or NaN
            raise UsageError(
                f"the ONNX input {name!r} takes text; give its column as text, with --as-text"
            )
        return cells
    if dtype.kind != "f" and values.dtype != dtype and (values.astype(np.float64) % 1).any():
        raise ValueError(f"the ONNX input {name!r} takes only whole numbers")
    return values.astype(dtype, copy=False)


def _model_of(stored: Any, graph: Graph) -> Network | OnnxModel:
    from onnx.helper import tensor_dtype_to_np_dtype

    declared = {put.name: put.type.tensor_type.elem_type for put in stored.graph.input}
    types = [tensor_dtype_to_np_dtype(declared[name]) for name in graph.inputs]
    shapes = list(graph.inputs.values())
    if len(shapes) > 1 and any(shape[1:] not in ([], [1]) for shape in shapes):
        raise UsageError(
            f"the ONNX model has the inputs {graph.inputs}; it needs one input, or one for each "
            "column. Wrap its session in a function of the rows"
        )
    outputs = graph.session().get_outputs()
    floats = [put.name for put in outputs if "float" in put.type or "double" in put.type]
    scores = floats[0] if floats else None
    label = next((put.name for put in outputs if put.type.endswith(("int64)", "string)"))), None)
    path = [*_path_to(stored, scores), *_path_to(stored, label)]
    classes, kinds = _classes(stored, path), [node.op_type for node in path]
    is_tabular = stored.producer_name in _CONVERTERS or "Softmax" in kinds or classes is not None
    is_tabular |= any(node.domain == "ai.onnx.ml" for node in stored.graph.node)
    if len(shapes) == 1 and types[0].kind != "O" and (len(shapes[0]) != 2 or not is_tabular):
        if len(floats) > 1:
            raise UsageError(
                f"the ONNX model has the outputs {listing(floats)}; wrap its session in a function "
                "that returns the one to explain"
            )
        return Network(graph, types[0], scores or outputs[0].name)

    members = _columns(graph, types)
    width = next((put.shape[-1] for put in outputs if put.name == scores and put.shape), None)
    if classes is None and {"Softmax", "ArgMax", "ArgMin"} & {*kinds} and isinstance(width, int):
        classes = list(range(width))
    if classes is None:
        return OnnxModel(**members, predict=Method(graph, types, scores or outputs[0].name))
    graph.keys = members["classes_"] = classes
    if scores is None or "ArgMin" in kinds:  # a clusterer's scores are distances
        return OnnxModel(**members, predict=Method(graph, types, str(label)))
    if len(floats) == len(classes) and all(len(put.shape) == 1 for put in outputs):
        # Each class has an output, which skl2onnx slices from a table of them all.
        last = list(_path_to(stored, scores))[-1]
        if last.op_type == "Slice":
            members |= _logits_method(stored, last.input[0], types)
        return OnnxModel(**members, predict_proba=Method(graph, types, *floats))
    if len(classes) == 2 and any(map(_is_plain_svm, path)):
        # The graph puts the score of the class that it predicts under the other one.
        return OnnxModel(**members, decision_function=Method(graph, types, scores, sign=-1))
    if width == 1:  # a linear SVM's score for the second class
        return OnnxModel(**members, decision_function=Method(graph, types, scores))
    members |= _logits_method(stored, scores, types)
    return OnnxModel(**members, predict_proba=Method(graph, types, scores))


def _columns(graph: Graph, types: list[np.dtype]) -> dict[str, Any]:
    names, shape = list(graph.inputs), next(iter(graph.inputs.values()))
    width = len(names) if len(names) > 1 else (shape[1:] or [1])[0]
    if not isinstance(width, int) or (width == 1 and types[0].kind == "O"):
        return {}  # any number of columns, or a list of texts
    kinds = ["text" if dtype.kind == "O" else "number" for dtype in types]
    if len(names) == 1:
        return {"n_features_in_": width, "column_kinds_": kinds * width}
    return {"n_features_in_": width, "column_kinds_": kinds, "feature_names_in_": names}


def _path_to(stored: Any, output: str | None) -> Iterator[Any]:
    """From an output back to the node that computes it."""
    makers = {name: node for node in stored.graph.node for name in node.output}
    while node := makers.get(output):
        yield node
        if node.op_type not in (*_FORMS, "Concat"):
            return
        # Two classes are joined from 1 - p and p.
        output = node.input[-1 if node.op_type == "Concat" else 0]


def _classes(stored: Any, path: list[Any]) -> list[Any] | None:
    """The labels that a classifier's node lists, or that the label is picked from."""
    from onnx import helper, numpy_helper

    constants = {tensor.name: tensor for tensor in stored.graph.initializer}
    for node in path:
        if node.op_type == "ArrayFeatureExtractor" and node.input[0] in constants:
            return list(numpy_helper.to_array(constants[node.input[0]]).ravel().tolist())
        for attribute in node.attribute:
            if attribute.name in _LABELS and (labels := helper.get_attribute_value(attribute)):
                return [label.decode() if isinstance(label, bytes) else label for label in labels]
    return None


def _is_plain_svm(node: Any) -> bool:
    """Whether it is a kernel machine without probabilities."""
    filled = {attribute.name for attribute in node.attribute if attribute.floats}
    return (
        node.op_type == "SVMClassifier" and "support_vectors" in filled and "prob_a" not in filled
    )


def _logits_method(stored: Any, scores: str, types: list[np.dtype]) -> dict[str, Method]:
    """A decision function for what a last sigmoid or softmax takes, as float32 rounds that to 1."""
    from onnx import helper

    node = list(_path_to(stored, scores))[-1]
    logits = node.input[0] if node.op_type in ("Softmax", "Sigmoid") else None
    for attribute in node.attribute:
        if attribute.name == "post_transform" and attribute.s in (b"LOGISTIC", b"SOFTMAX"):
            attribute.s, logits = b"NONE", node.output[-1]
    if logits is None:
        return {}
    stored.graph.node.append(helper.make_node("Identity", [logits], [_LOGITS]))
    stored.graph.output.append(helper.make_empty_tensor_value_info(_LOGITS))
    return {"decision_function": Method(Graph(stored.SerializeToString()), types, _LOGITS)}
