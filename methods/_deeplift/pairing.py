"""Joining the passes on the inputs and on the baselines, which must be the same computation."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

import bench

from .lowering import lowered
from .operations import schema
from .pairs import Pair, refusal
from .tracing import Trace
from .values import Value


def paired(at_inputs: Trace, at_baselines: Trace, rule: str) -> tuple[Pair, Pair]:
    """The model's input and its output, as the two ends of a graph of primitive operations."""
    start = Pair(at_inputs.rows, at_baselines.rows)
    known: dict[tuple[Value, Value], Any] = {(at_inputs.rows, at_baselines.rows): start}

    for one, other in zip_longest(at_inputs.calls, at_baselines.calls):
        name = schema((one or other).op).name
        if one is None or other is None or one.op is not other.op:
            raise _branching(name)
        if [a.shape for a in one.outputs] != [b.shape for b in other.outputs]:
            raise refusal(f"{name.strip('_')} with a shape that depends on the input")
        if any(output.dtype.is_complex for output in one.outputs):
            raise refusal(f"{name.strip('_')}, which gives complex numbers")
        args = {key: _join(known, arg, other.args[key], name) for key, arg in one.args.items()}
        ends = list(zip(one.outputs, other.outputs, strict=True))
        outputs = [Pair(a, b, name, args, one.op) for a, b in ends]
        known.update(zip(ends, lowered(outputs, rule), strict=True))
    end = _join(known, at_inputs.output, at_baselines.output, "the output")
    return start, end if isinstance(end, Pair) else Pair(end, end, "constant")


def _join(known: dict[tuple[Value, Value], Any], one: Any, other: Any, name: str) -> Any:
    """One argument at both ends: a pair, or a constant that must be the same at each."""
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return [_join(known, a, b, name) for a, b in zip(one, other, strict=True)]
    if isinstance(one, Value) and isinstance(other, Value):
        if (one, other) in known:
            return known[one, other]
        if one.varies or other.varies:
            raise _branching(name)
        if _equal(one.tensor, other.tensor):
            return one.tensor
    elif one == other or (one != one and other != other):
        return one
    raise bench.Skip(
        f"cannot follow a value that reaches {name} from outside torch and changes between "
        "passes: a path through NumPy, item() or tolist(), or state that the model keeps"
    )


def _equal(one: Tensor, other: Tensor) -> bool:
    if one is other or (one.layout is torch.strided and one.is_set_to(other)):
        return True
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    one, other = one.to_dense(), other.to_dense()
    return torch.equal(one, other) or torch.allclose(one, other, 0, 0, equal_nan=True)


def _branching(name: str) -> bench.Skip:
    return bench.Skip(
        f"has no rule for Python control flow that depends on the input: at {name}, "
        "the inputs and the baselines take different branches"
    )
