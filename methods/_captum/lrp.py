"""Captum's LRP, held to the models on which it is right. Importing this imports Captum.

Captum sends relevance back in place of the gradient, and converts it at the modules that have a
rule. Any other operation would multiply it by a derivative. So each must either only route it, or
be made to pass it on unchanged, or get the model skipped.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import bench
from bench.core.torch_names import saved

from .._shared.autograd import leaf
from .._shared.batches import by_chunks
from .._shared.graph import ROUTING, Operation, watching
from .._shared.steps import checked
from .._shared.watching import Call
from .explainers import explainer
from .private_names import EpsilonRule, Propagation
from .taylor import Domain, TaylorRule

_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_AVERAGES = (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
_ADAPTIVE = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
# The winner takes all, as it does of the gradient.
_MAXIMA = frozenset(
    {"adaptive_max_pool2d", "adaptive_max_pool3d", "amax", "max", "max_pool2d_with_indices"}
    | {"max_pool3d_with_indices"}
)
# With one operand that depends on the input, a unit's relevance stays its own.
_UNIT_BY_UNIT = frozenset(
    {"celu", "clamp", "clamp_max", "clamp_min", "elu", "gelu", "hardsigmoid", "hardswish"}
    | {"hardtanh", "leaky_relu", "log_sigmoid", "log_softmax", "mish", "prelu_kernel", "relu"}
    | {"sigmoid", "silu", "softmax", "softplus", "tanh", "threshold"}
    | {"add", "div", "mul", "native_batch_norm", "cudnn_batch_norm", "neg", "rsub", "sub"}
)
# These are not zero at zero, so the ε rule would divide their relevance by almost nothing.
_OFFSET = frozenset(
    {"add", "hardsigmoid", "log_sigmoid", "log_softmax", "rsub", "sigmoid", "softmax", "softplus"}
    | {"sub"}
)


def relevance(
    problem: bench.Problem, *, epsilon: float, domain: Domain | None, stock: bool
) -> bench.Attribution:
    """The ε rule or, given the inputs' `domain`, deep Taylor decomposition.

    Relevance shares out the whole output, so its base value is 0.
    """
    notes: set[str] = set()

    def explain(part: bench.Problem) -> Tensor:
        return _Pass(epsilon, domain, notes).explain(part, stock=stock)

    values = checked(problem, by_chunks(problem, explain, whole=stock))
    return bench.Attribution(values, 0.0, tuple(sorted(notes)))


class _Sums(TorchFunctionMode):
    """Keeps the two terms of each residual sum, by its node, since autograd does not."""

    def __init__(self) -> None:
        super().__init__()
        self.terms: dict[Any, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        adds = call.name in ("add", "sub") and len(args) == 2
        if not adds or not all(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            return call()
        factor = call.kwargs.get("alpha", 1) * (-1 if call.name == "sub" else 1)
        terms = args[0].detach().clone(), args[1].detach() * factor
        result = call()
        self.terms[result.grad_fn] = terms
        return result


@dataclass
class _Pass:
    """One call of Captum, with rules for what lies between its layers.

    results: each layer's output; under None, the total to share out.
    """

    epsilon: float
    domain: Domain | None
    notes: set[str]
    rules: dict[Any, Any] = field(default_factory=dict)
    results: dict[nn.Module | None, Tensor] = field(default_factory=dict)
    sums: _Sums = field(default_factory=_Sums)

    def explain(self, problem: bench.Problem, *, stock: bool) -> Tensor:
        kinds = _WEIGHTED + _AVERAGES + _ADAPTIVE + (() if self.domain else _NORMS)
        captum = explainer(Propagation, problem, stock=stock)
        with ExitStack() as stack:
            layers = [part for part in captum.model.modules() if type(part) in kinds]
            captum.ruled, captum.stock = layers, stock
            stack.enter_context(watching(captum.model, layers, self.inspect))
            for layer in layers:
                rule = TaylorRule if self.domain and type(layer) in _WEIGHTED else EpsilonRule
                self.rules[layer] = layer.rule = rule(self.epsilon)
                # Captum hooks a layer's input. An alias keeps that from the input's other uses.
                stack.enter_context(layer.register_forward_pre_hook(_alias))
                stack.enter_context(layer.register_forward_hook(self.keep))
                stack.callback(vars(layer).pop, "activations", None)
            with self.sums:
                shares = captum.attribute(leaf(problem.inputs))
        return shares * self.results[None].reshape(-1, *[1] * (shares.ndim - 1))

    def keep(self, layer: nn.Module, _: Any, output: Tensor) -> None:
        self.results[layer] = output.detach()

    def inspect(self, operations: list[Operation], output: Tensor) -> None:
        """Hook each operation outside a layer, so that it hands on relevance, or raise Skip."""
        loose = [s for s in operations if s.module is None and s.name not in ROUTING | _MAXIMA]
        sums = [step for step in loose if step.node in self.sums.terms and all(step.sources)]
        summing = {step.node for step in sums}
        operands = {step.node: _operand(step) for step in loose if step.node not in summing}
        head = [] if self.domain else _offset_head(operations, summing)
        self.results[None] = output.new_ones(1) if head else output.detach()
        made = {step.node: self.results[step.module] for step in operations if step.module}
        for step in head:  # the layers before it get the relevance z · ∂f/∂z
            operands.pop(step.node, None)
            if step.name in _OFFSET and step.node not in summing:
                self.notes.add(f"takes the final {step.name} by its gradient")
            summing.discard(step.node)
            step.node.register_hook(partial(_times, [made.get(node) for node in step.sources]))
        for node, at in operands.items():
            node.register_hook(partial(_unchanged, at))
        for node in summing:
            node.register_hook(partial(_split, self._shares(*self.sums.terms.pop(node))))
        if self.domain:
            self._orient(operations, operands, summing)

    def _shares(self, first: Tensor, second: Tensor) -> list[Tensor]:
        """Each term's share of a sum's relevance: the rule of a layer whose weights are 1."""
        total = first + second
        sign = 1 - 2 * (total < 0).to(total.dtype)
        if not self.domain:
            total += sign * self.epsilon
            return [first / total, second / total]
        first, second = (first * sign).relu_(), (second * sign).relu_()
        return [(term / (first + second)).nan_to_num_(0) for term in (first, second)]

    def _orient(
        self, operations: list[Operation], operands: dict[Any, int], sums: set[Any]
    ) -> None:
        """Tell deep Taylor's layers which read the input, and whose terms count with a minus."""
        weighted = {s.node: self.rules[s.module] for s in operations if type(s.module) in _WEIGHTED}
        hidden, feeding = _after(operations, set(weighted)), _before(operations, set(weighted))
        for step in operations:
            if step.node in sums and step.node not in feeding:
                raise bench.Skip(f"has no rule for {step.name} of two values after the last layer")
            if step.node in operands and _decreasing(step, operands[step.node]):
                rule = weighted.get(step.sources[0])
                if rule is None or step.shared or not step.name.endswith("batch_norm"):
                    raise bench.Skip(f"has no rule for {step.name} that turns a sign round")
                rule.signs = saved(step.node, "weight").detach().sign()
        seen = set()
        for step in operations:
            if (rule := weighted.get(step.node)) is not None and rule not in seen:
                seen.add(rule)
                rule.domain = self.domain if hidden.isdisjoint(step.sources) else None
        if weighted:
            list(weighted.values())[-1].negative = self.results[None] < 0


def _alias(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
    return arguments[0].view_as(arguments[0])


def _after(operations: list[Operation], nodes: set[Any]) -> set[Any]:
    """`nodes`, and all that depend on them."""
    found = set(nodes)
    for step in operations:
        if not found.isdisjoint(step.sources):
            found.add(step.node)
    return found


def _before(operations: list[Operation], nodes: set[Any]) -> set[Any]:
    """`nodes`, and all that they depend on."""
    found = set(nodes)
    for step in reversed(operations):
        if step.node in found:
            found.update(step.sources)
    return found


def _offset_head(operations: list[Operation], sums: set[Any]) -> list[Operation]:
    """What follows the last layers, if it has an offset, as a sigmoid or softmax does."""
    layers = {step.node for step in operations if step.module is not None}
    after, before = _after(operations, layers) - layers - sums, _before(operations, layers)
    offsets = [step for step in operations if step.name in _OFFSET and step.node in after]
    head = [step for step in operations if step.node not in before]
    allowed = {None, *layers, *(step.node for step in head)}
    for step in offsets:
        if step.node in before or not all(allowed.issuperset(s.sources) for s in head):
            raise bench.Skip(f"has no rule for {step.name} between layers: it is not 0 at 0")
    return head if offsets else []


def _operand(step: Operation) -> int:
    """The position of the one operand that an operation hands its relevance to."""
    varying = [at for at, source in enumerate(step.sources) if source is not None]
    if step.name not in _UNIT_BY_UNIT:
        raise bench.Skip(f"has no rule for {step.name} outside a layer that it knows")
    if len(varying) > 1:
        raise bench.Skip(f"has no rule for {step.name} of two values that depend on the input")
    if step.name in ("div", "native_batch_norm", "cudnn_batch_norm") and not step.linear:
        raise bench.Skip(f"has no rule for {step.name} by a value that depends on the input")
    return varying[0]


def _decreasing(step: Operation, at: int) -> bool:
    """Whether any of its result falls as the operand at position `at` rises."""
    if step.name in ("mul", "div") or step.name.endswith("batch_norm"):
        factor = saved(step.node, "weight" if "norm" in step.name else ("other", "self")[at])
        return factor is not None and bool(torch.as_tensor(factor).lt(0).any())
    return step.name in ("neg", "rsub") or (step.name == "sub" and at == 1)


def _unchanged(at: int, gradients: tuple[Any, ...], given: tuple[Tensor, ...]) -> tuple[Any, ...]:
    passed = given[0].sum_to_size(gradients[at].shape).to(gradients[at].dtype)
    return *gradients[:at], passed, *gradients[at + 1 :]


def _split(shares: list[Tensor], gradients: Any, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(
        (given[0] * share).sum_to_size(gradient.shape).to(gradient.dtype)
        for share, gradient in zip(shares, gradients, strict=True)
    )


def _times(factors: list[Tensor | None], gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    return tuple(g if z is None else g * z for g, z in zip(gradients, factors, strict=True))
