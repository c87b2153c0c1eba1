"""Private names of other libraries stand in one file each, and fail here first when one moves."""

import ast
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from captum.attr import LRP, DeepLift, IntegratedGradients
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.multioutput import MultiOutputRegressor
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, TargetEncoder
from sklearn.tree import DecisionTreeRegressor
from torch import nn

from bench.core import torch_names
from bench.subjects.models import sklearn_names
from bench.subjects.models.fitted import is_a

ROOT = Path(__file__).parents[1]
FOLDERS = ("bench", "methods", "reports", "tasks")
HOMES = ("private_names.py", "torch_names.py", "sklearn_names.py")
MOVED = f"has moved or changed; mend one of {HOMES}"


@pytest.mark.parametrize(
    ("owner", "name", "parameters"),
    [
        (IntegratedGradients, "_attribute", "inputs baselines n_steps step_sizes_and_alphas"),
        (DeepLift, "_can_register_hook", "module"),
        (DeepLift, "_register_hooks", "module"),
        (DeepLift, "_remove_hooks", "extra_hooks_to_remove"),
        (DeepLift, "_backward_hook", "module grad_input grad_output"),
        (LRP, "_get_layers", "model"),
        (LRP, "_compute_output_and_change_weights", "inputs"),
        (LRP, "_restore_state", ""),
        (nn.Conv2d, "_conv_forward", "input weight bias"),
    ],
)
def test_a_private_method_is_still_there(owner, name, parameters):
    found = getattr(owner, name, None)
    assert found, f"{owner.__name__}.{name} {MOVED}"
    assert set(parameters.split()) <= set(inspect.signature(found).parameters), f"{name} {MOVED}"


def test_the_other_private_names_give_what_they_did():
    from bench.methods._captum import private_names

    add = torch.ops.aten.add.Tensor
    assert [a.name for a in torch_names.arguments(add)] == ["self", "other", "alpha"], MOVED
    assert torch_names.name(add) == "aten::add", MOVED
    assert torch_names.overload(add) == "Tensor", MOVED
    product = torch.ones(1, requires_grad=True) * torch.tensor([3.0])
    assert torch_names.saved(product.grad_fn, "other") == 3, MOVED
    assert torch_names.viewed(product[:1]) is product, MOVED
    assert nn.ReLU in private_names.SUPPORTED_NON_LINEAR, MOVED
    assert private_names.quadrature(1) == ([1], [0.5]), MOVED


def test_our_dispatch_mode_is_not_wrapped_for_the_compiler():
    def dispatch(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})

    mode = type("Mode", (torch_names.DispatchMode,), {"__torch_dispatch__": dispatch})
    assert mode.__torch_dispatch__ is dispatch, f"_should_skip_dynamo {MOVED}"


def test_the_private_names_in_a_module_are_still_there():
    layer = nn.BatchNorm1d(2)
    assert {*torch_names.WEIGHT_TABLES, torch_names.HOOK_KIND} <= set(vars(layer)), MOVED
    assert torch_names.uncompiled(torch.compile(layer, backend="eager")) is layer, MOVED
    exported = torch.export.export(layer.eval(), (torch.ones(3, 2),)).module()
    assert hasattr(exported, torch_names.SHAPE_CHECKS), MOVED
    assert hasattr(torch.Tensor, "_lazy_clone"), MOVED


def test_scikit_learns_private_names_give_what_they_did():
    rows, answers = np.array([[0, 1.0], [1, 2], [2, 1], [1, 2]]), np.array([1.0, 2, 3, 6])
    boosted = ensemble.GradientBoostingRegressor(n_estimators=1).fit(rows, answers)
    binned = ensemble.HistGradientBoostingRegressor(max_iter=2, categorical_features=[0])
    binned.fit(rows, answers)
    parts = make_column_transformer((OneHotEncoder(), [1, 0])).fit(rows)
    checks = {
        "boosting_start": ([boosted], lambda found: found == [3]),
        "histogram_start": ([binned], lambda found: found == [3]),
        "histogram_stages": ([binned], lambda found: len(found) == 2),
        "category_encoder": ([binned], lambda found: hasattr(found, "transform")),
        "columns_of_part": ([parts, "onehotencoder"], lambda found: found == [1, 0]),
        "one_hot_widths": ([parts.transformers_[0][1]], lambda found: found == [2, 3]),
    }
    if "categorical_features" in DecisionTreeRegressor().get_params():
        tree = DecisionTreeRegressor(categorical_features=[0]).fit(rows, answers)
        checks["with_category_codes"] = [tree, rows], lambda found: found.shape == rows.shape
    for name, (arguments, holds) in checks.items():
        try:
            assert holds(getattr(sklearn_names, name)(*arguments)), f"{name} {MOVED}"
        except AttributeError as error:
            pytest.fail(f"{error.name} {MOVED}")


def test_scikit_learns_private_classes_and_modules_are_still_there():
    assert is_a(OneHotEncoder(), sklearn_names.ENCODER), MOVED
    wrappers = ensemble.VotingRegressor([]), MultiOutputRegressor(None)
    assert all(map(is_a, wrappers, sklearn_names.ENSEMBLES)), MOVED
    kinds = SimpleImputer, OneHotEncoder, FunctionTransformer, TargetEncoder
    homes = tuple(kind.__module__.removeprefix("sklearn.") for kind in kinds)
    assert homes == sklearn_names.ANY_CELLS, MOVED


def test_the_private_names_of_the_other_libraries_give_what_they_did():
    from onnx.parser import parse_model
    from onnxruntime import InferenceSession
    from statsmodels.api import MNLogit

    from bench.subjects.models import private_names

    rows = np.arange(6.0).reshape(6, 1)
    header = '<ir_version: 8, opset_import: ["": 17]>'
    graph = parse_model(
        header + "g (float[N] x) => (float[N] y) { y = Relu(x) }"
    ).SerializeToString()
    assert private_names.graph_of(InferenceSession(graph)) == graph, MOVED
    assert private_names.multinomial_classes(MNLogit(np.arange(6) % 3, rows)) == ["0", "1", "2"]


def private_names(source):
    """Private modules of other libraries, and private attributes read in any way."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and not node.level:
            if not node.module.startswith("bench") and "._" in node.module:
                yield node.module
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield from re.findall(r"^_[^_].*", node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield from re.findall(r"^'(_[^_].*)'", ast.unparse(node.args[1]))


def own_names(source):
    """The functions, and the attributes of its own objects, that a file defines."""
    return set(re.findall(r"(?:def |self\.)(_\w+)", source))


def test_no_other_file_uses_one():
    example = "from torch._C import a\nop._schema\ngetattr(op, '_name')"
    assert sorted(private_names(example)) == ["_name", "_schema", "torch._C"]
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    sources = {path: path.read_text(encoding="utf-8") for path in paths}
    allowed = {"_exit"}.union(*map(own_names, sources.values()))  # os._exit is public
    for path, source in sources.items():
        if path.name not in HOMES:
            assert set(private_names(source)) - allowed == set(), path
