"""What a model did to its input, read from the autograd graph of a pass that ran anyway.

Captum's rules are hooks on modules. Whatever happens outside those modules silently gets the plain
gradient; this finds it, at no cost in model rows.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

import bench
from bench.core.torch_names import saved

# Operations that only move values about.
ROUTING = frozenset(
    {"alias", "as_strided", "cat", "clone", "constant_pad_nd", "copy", "fill", "expand"}
    | {"flip", "gather", "index", "index_select", "masked_fill", "permute", "repeat"}
    | {"reshape_alias", "roll", "select", "slice", "split", "split_with_sizes", "squeeze"}
    | {"stack", "t", "to_copy", "transpose", "unbind", "unfold", "unsafe_split", "unsafe_view"}
    | {"unsqueeze", "view", "where"}
)
_LINEAR = ROUTING | frozenset(
    {"adaptive_avg_pool2d", "adaptive_avg_pool3d", "add", "avg_pool2d", "avg_pool3d", "cumsum"}
    | {"diagonal", "im2col", "index_put", "mean", "neg", "pixel_shuffle", "reflection_pad1d"}
    | {"reflection_pad2d", "replication_pad1d", "replication_pad2d", "rsub", "scatter"}
    | {"scatter_add", "sub", "sum", "tril", "triu", "upsample_bilinear2d", "upsample_linear1d"}
    | {"upsample_nearest1d", "upsample_nearest2d"}
)
_WRITE, _COMPILED = "an in-place write to a view", "compiled code"
# The positions of the two factors among an operation's arguments.
_PRODUCTS = dict.fromkeys(("bmm", "convolution", "dot", "mm", "mul", "mv"), (0, 1))
_PRODUCTS |= dict.fromkeys(("addmm", "addmv", "baddbmm"), (1, 2))


@dataclass(frozen=True)
class Operation:
    """One step on the way from the input to the output.

    node: its node in the autograd graph.
    sources: for each argument, the node that made it if it depends on the input, else None.
    module: the watched module that it ran in, if any.
    shared: its first argument also goes elsewhere.
    """

    name: str
    node: Any
    sources: tuple[Any, ...]
    module: nn.Module | None
    shared: bool

    @property
    def linear(self) -> bool:
        if self.name in _PRODUCTS:
            return any(map(self._is_constant, _PRODUCTS[self.name]))
        if self.name == "div":
            return self._is_constant(1)
        if self.name.endswith(("batch_norm", "batch_norm_legit_no_training")):
            return not saved(self.node, "training")
        return self.name in _LINEAR

    @property
    def opaque(self) -> bool:
        """Whether it hides what ran: a write to a view, or custom or compiled code."""
        return self.name in (_WRITE, _COMPILED) or isinstance(self.node, BackwardCFunction)

    def _is_constant(self, at: int) -> bool:
        """An argument that is a plain number may have no entry in `sources`."""
        return at >= len(self.sources) or self.sources[at] is None


@contextmanager
def watching(
    model: nn.Module,
    modules: Sequence[nn.Module],
    inspect: Callable[[list[Operation], Tensor], None],
    *,
    reusable: bool = False,
) -> Iterator[None]:
    """Call `inspect(operations, output)` after each pass of `model`.

    Skips the models that make Captum's hooks on `modules` fail: those that call one on something
    that has no gradient or, unless `reusable`, twice.
    """
    starts: dict[nn.Module, Any] = {}
    owners: dict[Any, nn.Module] = {}

    def before(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        kind = type(module).__name__
        if module in starts and not reusable:
            raise bench.Skip(f"Captum cannot handle a {kind} module that is used twice")
        if len(arguments) != 1 or not arguments[0].requires_grad:
            raise bench.Skip(f"Captum cannot handle a {kind} whose input has no gradient")
        starts[module] = arguments[0].grad_fn

    def after(module: nn.Module, _: Any, output: Any) -> None:
        if not isinstance(output, Tensor):
            raise bench.Skip(f"Captum cannot handle a {type(module).__name__} with two outputs")
        made = [output.grad_fn]
        while made:
            if (node := made.pop()) not in (None, starts[module]) and node not in owners:
                owners[node] = module
                made += [source for source, _ in node.next_functions]

    def begin(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        rows = arguments[0]
        # DeepLift passes its inputs and baselines as tuples, for a later hook to join.
        starts[model] = _leaf_behind(rows[0] if isinstance(rows, tuple) else rows)
        for module in modules:  # only now, so that these run after Captum's
            this_pass.enter_context(module.register_forward_hook(after))

    def end(_: nn.Module, __: Any, output: Tensor) -> None:
        this_pass.close()
        inspect(_operations(output, starts[model], owners), output)
        starts.clear()
        owners.clear()

    with ExitStack() as hooks, ExitStack() as this_pass:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(before))
        hooks.enter_context(model.register_forward_pre_hook(begin))
        hooks.enter_context(model.register_forward_hook(end))
        yield


def _leaf_behind(rows: Tensor) -> Tensor:
    """The tensor that gradients are taken at, of which the model may be given a copy."""
    node: Any = rows.grad_fn
    while node is not None and node.next_functions:
        node = node.next_functions[0][0]
    return rows if node is None else node.variable


def _operations(output: Tensor, rows: Tensor, owners: dict[Any, nn.Module]) -> list[Operation]:
    """The steps from `rows` to `output`, each after those that it uses."""
    varies: dict[Any, bool] = {None: False}
    order, uses, stack = [], Counter[Any](), [output.grad_fn]
    while stack:
        node = stack.pop()
        if node in varies:
            continue
        assert node is not None
        edges = node.next_functions
        if pending := [source for source, _ in edges if source not in varies]:
            stack += [node, *pending]
        elif any(varies[source] for source, _ in edges):
            varies[node] = True
            order.append((node, edges))
            uses.update(edges)
        else:
            varies[node] = getattr(node, "variable", None) is rows
    return [
        Operation(
            _name(type(node).__name__),
            node,
            tuple(source if varies[source] else None for source, _ in edges),
            owners.get(node),
            varies[edges[0][0]] and uses[edges[0]] > 1,
        )
        for node, edges in order
    ]


@cache
def _name(node_type: str) -> str:
    """MaxPool2DWithIndicesBackward0 → max_pool2d_with_indices."""
    if node_type in ("CopySlices", "CppFunction"):
        return _WRITE if node_type == "CopySlices" else _COMPILED
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\dD)(?=[A-Z])", "_", node_type)
    return re.sub(r"_backward[s\d]*$", "", words.lower())
