"""A tensor at the inputs and at the baselines, with the operation that made it."""

from itertools import count
from typing import Any

import torch
from torch import Tensor

import bench

from .operations import aten, leaves, mapped, schema
from .values import Value

_serials = count()
# A constant of this size, switched on and off, is a mask. −1e4 is the smallest in common use.
MASK_SIZE = 5e3
_ENDS_A_MASK = frozenset(
    {"mm", "bmm", "convolution", "normalise", "_softmax", "_safe_softmax", "logsumexp", "unmask"}
)


class Pair:
    """A tensor at the inputs (`x`) and at the baselines (`base`). Its `ends` hold the two.

    `name` chooses the rule. `op` is torch's operation, if `args` are its arguments.
    Only differences count, so `x` and `base` may be offset from its result by one constant.
    A pair's `serial` is higher than that of any that it was made from. `masked` says that some
    entries may hold a mask that depends on the input.
    """

    __slots__ = ("args", "ends", "masked", "name", "op", "serial", "sources")

    def __init__(
        self,
        x: Tensor | Value,
        base: Tensor | Value,
        name: str = "input",
        args: dict[str, Any] | None = None,
        op: Any = None,
    ) -> None:
        self.ends = _as_value(x), _as_value(base)
        self.name, self.args, self.op, self.serial = name, args or {}, op, next(_serials)
        self.sources: list[Pair] = leaves(self.args, Pair)
        carried = name not in _ENDS_A_MASK and any(part.masked for part in self.sources)
        self.masked: bool = carried or makes_mask(self)

    @property
    def x(self) -> Tensor:
        return self.ends[0].tensor

    @property
    def base(self) -> Tensor:
        return self.ends[1].tensor

    @property
    def shape(self) -> torch.Size:
        return self.ends[0].shape

    @property
    def is_real(self) -> bool:
        """False for decisions and indices."""
        return self.ends[0].dtype.is_floating_point

    @property
    def is_boolean(self) -> bool:
        return self.ends[0].dtype == torch.bool

    @property
    def dtype(self) -> torch.dtype:
        """The type of its differences and multipliers: decisions and indices count as numbers."""
        return self.ends[0].dtype if self.is_real else torch.float64

    @property
    def delta(self) -> Tensor:
        return self.x.to(self.dtype) - self.base.to(self.dtype)

    def made_by(self, name: str, /, **args: Any) -> "Pair":
        """The same values, under another rule."""
        return Pair(*self.ends, name, args)

    def reshape(self, *shape: int) -> "Pair":
        return Pair(self.x.reshape(shape), self.base.reshape(shape), "view", {"self": self})

    def __add__(self, other: Any) -> "Pair":
        return apply(aten.add.Tensor, self, other)

    def __sub__(self, other: Any) -> "Pair":
        return apply(aten.sub.Tensor, self, other)

    def __mul__(self, other: Any) -> "Pair":
        return apply(aten.mul.Tensor, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Any) -> "Pair":
        return self * -1 + other


def _as_value(end: Tensor | Value) -> Value:
    return end if isinstance(end, Value) else Value(end)


def makes_mask(pair: Pair) -> bool:
    """Whether `pair` is where(decision, −∞, ...), decision · −1e9, log(decision) or the like."""
    if pair.name == "where":
        choices = pair.args["self"], pair.args["other"]
        return isinstance(pair.args["condition"], Pair) and any(map(_is_huge, choices))
    if pair.name == "mul" and len(pair.sources) == 1:
        numbers = [arg for arg in pair.args.values() if getattr(arg, "ndim", 0) == 0]
        return any(map(_is_huge, numbers)) and _is_switch(pair.sources[0])
    return pair.name == "log" and _is_switch(pair.sources[0])


def _is_huge(constant: Any) -> bool:
    if isinstance(constant, Tensor):
        return constant.is_floating_point() and bool((constant.abs() >= MASK_SIZE).any())
    return isinstance(constant, int | float) and abs(constant) >= MASK_SIZE


def _is_switch(pair: Pair) -> bool:
    return all(torch.equal(end, end.sign()) for end in (pair.x, pair.base))


def apply(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply one of torch's operations at both ends. On constants alone, it gives a constant."""
    about = schema(op)
    named = about.bind(args, kwargs)
    if not leaves(named, Pair):
        return op(**named)

    def at(end: int) -> Value:
        given = mapped(named, Pair, lambda pair: pair.ends[end])
        value = Value(op(**mapped(given, Value, lambda operand: operand.tensor)))
        value.made_by(op, given)
        return value

    return Pair(at(0), at(1), about.name, named, op)


def middle(operand: Any) -> Any:
    """The mean over input and baseline; a constant is its own."""
    if not isinstance(operand, Pair):
        return operand
    return torch.add(operand.x.to(operand.dtype), operand.base.to(operand.dtype)).mul_(0.5)


def history(output: Pair) -> list[Pair]:
    """Every pair that `output` depends on, each after its sources."""
    found, pending = {output}, [output]
    while pending:
        new = set(pending.pop().sources) - found
        found |= new
        pending += new
    return sorted(found, key=lambda pair: pair.serial)


def refusal(what: str) -> bench.Skip:
    return bench.Skip(f"has no rule for {what}; shapley-gp needs none")
