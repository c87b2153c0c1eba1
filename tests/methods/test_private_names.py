"""Private names of Captum and torch stand in one file each, and fail here first when one moves."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
from captum.attr import LRP, DeepLift, IntegratedGradients
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

METHODS = Path(__file__).parents[2] / "methods"
HOMES = ("_captum_names.py", "_torch_names.py")
MOVED = "has moved or changed; mend methods/_captum_names.py or methods/_torch_names.py"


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
        (TorchDispatchMode, "_should_skip_dynamo", ""),
        (nn.Conv2d, "_conv_forward", "input weight bias"),
    ],
)
def test_a_private_method_is_still_there(owner, name, parameters):
    found = getattr(owner, name, None)
    assert found, f"{owner.__name__}.{name} {MOVED}"
    assert set(parameters.split()) <= set(inspect.signature(found).parameters), f"{name} {MOVED}"


def test_the_other_private_names_give_what_they_did():
    from bench.methods import _captum_names, _torch_names

    add = torch.ops.aten.add.Tensor
    assert [a.name for a in _torch_names.arguments(add)] == ["self", "other", "alpha"], MOVED
    assert _torch_names.overload(add) == "Tensor", MOVED
    product = torch.ones(1, requires_grad=True) * torch.tensor([3.0])
    assert _torch_names.saved(product.grad_fn, "other") == 3, MOVED
    assert _torch_names.viewed(product[:1]) is product, MOVED
    assert nn.ReLU in _captum_names.SUPPORTED_NON_LINEAR, MOVED
    assert _captum_names.quadrature(1) == ([1], [0.5]), MOVED


def private_names(source):
    """Private modules of Captum and torch, and private attributes of anything but self."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and not node.level:
            if node.module.startswith(("captum", "torch")) and "._" in node.module:
                yield node.module
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield from re.findall(r"^_[^_].*", node.attr)


def test_no_other_file_uses_one():
    assert list(private_names("from torch._C import a\nop._schema")) == ["torch._C", "_schema"]
    for path in METHODS.rglob("*.py"):
        if path.name not in HOMES:
            assert list(private_names(path.read_text(encoding="utf-8"))) == [], path
