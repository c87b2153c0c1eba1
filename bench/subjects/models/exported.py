"""Programs from torch.export as ordinary modules: in eval mode, and taking any number of rows."""

import copy
import sys
import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from bench.core import torch_names, widening
from bench.errors import UsageError

# Exporting in train mode writes these arguments into the graph, where `eval()` cannot reach them.
_AT_EVAL = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}
_RESHAPES = ("aten::view", "aten::reshape", "aten::_unsafe_view")


def is_exported(model: Any) -> bool:
    """Whether it is an exported program, or the module of one."""
    from_program = isinstance(model, fx.GraphModule) and hasattr(model, "range_constraints")
    return from_program or isinstance(model, torch.export.ExportedProgram)


def example_of(module: fx.GraphModule) -> tuple[Tensor, range]:
    """An input of the shape that the program was traced with, and the batch sizes that it takes."""
    inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    if len(inputs) != 1 or not isinstance(inputs[0], Tensor) or inputs[0].ndim < 2:
        raise UsageError("an exported model must take one tensor, of shape (rows, features, ...)")
    traced: Any = inputs[0]
    shape = [size if isinstance(size, int) else size.node.hint or 2 for size in traced.shape]
    sizes = range(shape[0], shape[0] + 1)
    if not isinstance(traced.shape[0], int):
        ranges: Any = module.range_constraints
        if (bounds := ranges.get(traced.shape[0].node.expr)) is not None:
            sizes = range(max(1, int(bounds.lower)), int(min(bounds.upper, sys.maxsize - 1)) + 1)
    values = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return values.to(traced.device, traced.dtype), sizes


def fixed_sizes(module: fx.GraphModule) -> list[int | None]:
    """The input's shape, with None for each axis that may vary."""
    (node,) = module.graph.find_nodes(op="placeholder")
    return [size if isinstance(size, int) else None for size in node.meta["val"].shape]


class InPieces(nn.Module):
    """Gives `model` only batches whose size is in `sizes`, padding the last with its own rows."""

    def __init__(self, model: nn.Module, sizes: range) -> None:
        super().__init__()
        self.model = model
        self.sizes = sizes

    def forward(self, rows: Tensor) -> Any:
        results = []
        for piece in rows.split(self.sizes[-1]):
            size = max(len(piece), self.sizes[0])
            padded = piece[torch.arange(size, device=rows.device) % len(piece)]
            results.append(first_tensor(self.model(padded)).reshape(size, -1)[: len(piece)])
        return torch.cat(results)


def first_tensor(result: Any) -> Any:
    """The output itself, out of a container that holds nothing else or that names its logits."""
    if isinstance(result, dict) and (len(result) == 1 or "logits" in result):
        return result.get("logits", next(iter(result.values())))
    if isinstance(result, tuple | list) and len(result) == 1 and isinstance(result[0], Tensor):
        return result[0]
    return getattr(result, "logits", result)


def as_module(model: Any, rows: Tensor) -> tuple[nn.Module, nn.Module, Tensor, list[int | None]]:
    """The quickest private module that answers as the program does on some of the user's `rows`.

    Also the program's own, an example of its input, and a row's shape with None for a free axis.
    """
    original = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    example, sizes = example_of(original)
    if example.dtype == torch.bfloat16 and widening.is_emulated(original):
        example = example.float()
    module, row = _plain(original), fixed_sizes(original)[1:]
    if sizes.stop == sys.maxsize:
        return module, module, example, row
    pieces = InPieces(module, sizes)
    # A pass for each row of a program traced on one is hundreds of times slower than one batch.
    # Most graphs hold the batch size only in their reshapes; the outputs say whether this one does.
    free = _any_batch(_plain(original), len(example))
    count = 7 if len(example) == 5 else 5
    some = rows[torch.arange(count, device=rows.device) % len(rows)].to(example)
    if len(rows) == 1 and some.is_floating_point():  # copies of one row would hide any mixing
        some = some * torch.linspace(1, 0.5, count).to(some).view(-1, *[1] * (some.ndim - 1))
    with torch.no_grad(), suppress(RuntimeError, AssertionError, IndexError, AttributeError):
        whole, expected = first_tensor(free(some.clone())).reshape(count, -1), pieces(some)
        varies = not expected.equal(expected[:1].expand_as(expected))
        if varies and torch.allclose(whole, expected, rtol=1e-4, atol=1e-6):
            return free, pieces, example, row
    return pieces, pieces, example, row


def _plain(original: fx.GraphModule) -> fx.GraphModule:
    """A copy in eval mode, without the checks of the input's shape."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own classes
        module = copy.deepcopy(original)
    graph = fx.Graph()
    result = graph.graph_copy(module.graph, {})
    graph.output(result[0] if isinstance(result, tuple | list) and len(result) == 1 else result)
    for node in list(graph.nodes):
        node.meta = {"shape": tuple(getattr(node.meta.get("val"), "shape", ()))}
        if not all(isinstance(size, int) for size in node.meta["shape"]):
            node.meta = {"shape": ()}
        if node.op == "call_module" and node.target == torch_names.SHAPE_CHECKS:
            graph.erase_node(node)
        elif node.target is torch.ops.aten.view.default:
            # A view may hold only for the memory layout of the kernel that it was traced with.
            node.target = torch.ops.aten.reshape.default
        elif torch_names.name(node.target):
            _to_eval(node)
    plain = fx.GraphModule(module, graph).requires_grad_(False).eval()
    if widening.is_emulated(plain):
        widening.widen(plain)
    return plain


def _to_eval(node: fx.Node) -> None:
    names = [argument.name for argument in torch_names.arguments(node.target)]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    if "norm" in torch_names.name(node.target) and given.get("running_mean") is None:
        return  # it keeps no statistics, so it uses the input's in either mode
    for name in _AT_EVAL.keys() & given.keys():
        if name in node.kwargs:
            node.update_kwarg(name, _AT_EVAL[name])
        else:
            node.update_arg(names.index(name), _AT_EVAL[name])


def _any_batch(module: fx.GraphModule, batch: int) -> fx.GraphModule:
    for node in module.graph.nodes:
        name, shape = torch_names.name(node.target), node.meta["shape"]
        if name in _RESHAPES and shape and shape[0] % batch == 0:
            node.update_arg(1, [-1, *shape[1:]])
    module.recompile()
    return module
