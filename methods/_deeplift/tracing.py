"""One pass of a model, recorded as calls on values that never change.

Models write to tensors in place, also through views. Before a write, the recorded values in that
memory move to a copy. After it, a view that has not been seen since is read by its positions.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import bench
from bench.core.problem import Model
from bench.core.torch_names import DispatchMode

from .operations import aten, leaves, mapped, schema
from .padded import Padded
from .unfusing import FUSED, Unfused, without_fused_kernels

Layout = tuple[torch.Size, tuple[int, ...], Any]


@dataclass(eq=False, slots=True)
class Value:
    """A tensor as it was when a call read or made it, and whether it depends on the input."""

    tensor: Tensor
    varies: bool


@dataclass(frozen=True, slots=True)
class Call:
    op: Any
    args: dict[str, Any]
    outputs: list[Value]


@dataclass(frozen=True)
class Trace:
    """The calls that lead from `rows` to `output`, and the random numbers that the pass drew."""

    rows: Value
    calls: list[Call]
    output: Value
    noise: list[Tensor]


def trace(model: Model, rows: Tensor, noise: Sequence[Tensor] = ()) -> Trace:
    """`noise` is another pass's, which a model that draws random numbers then gets again."""
    found = _unpacked(model, rows, noise)
    if not any(schema(call.op).name.startswith(FUSED) for call in found.calls):
        return found
    with without_fused_kernels():
        return _unpacked(model, rows, noise)


def _unpacked(model: Model, rows: Tensor, noise: Sequence[Tensor]) -> Trace:
    plain = _recorded(model, rows, noise, nullcontext())
    packings = [call for call in plain.calls if schema(call.op).name == "_pack_padded_sequence"]
    if not any(call.args["lengths"].varies for call in packings):
        return plain
    padded = _recorded(model, rows, plain.noise, Padded())
    right = plain.output.tensor
    allowed = torch.finfo(right.dtype).eps ** 0.5 * right.abs().max()
    if not (padded.output.tensor - right).abs().max() <= allowed:
        raise bench.Skip(
            "cannot follow what the model does with its packed sequences; "
            "give pad_packed_sequence a total_length, or use shapley-gp"
        )
    return padded


def _recorded(
    model: Model, rows: Tensor, noise: Sequence[Tensor], mode: AbstractContextManager[Any]
) -> Trace:
    recorder = _Recorder(noise)
    with torch.no_grad():
        private = rows.clone(memory_format=torch.contiguous_format)
        start = recorder.keep(private, varies=True)
        with Unfused(), mode, recorder:
            result = model(private)
        output = recorder.read(result)
        for memory in recorder.memories.values():
            if memory.outlives:  # such as a buffer, which the next pass writes to again
                memory.evacuate()
    needed, calls = {output}, []
    for call in reversed(recorder.calls):
        if not needed.isdisjoint(call.outputs):
            calls.append(call)
            needed.update(leaves(call.args, Value))
    return Trace(start, calls[::-1], output, recorder.noise)


def _layout(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


@dataclass(eq=False, slots=True)
class _Memory:
    """One block of memory. It holds `flat`, overwritten by each of `writes` in turn.

    held: recorded values that lie in it. seen: by id, the tensors whose value is up to date.
    """

    storage: torch.UntypedStorage
    varies: bool = False
    outlives: bool = False
    flat: Value | None = None
    writes: list[tuple[Layout, Value]] = field(default_factory=list)
    held: list[Value] = field(default_factory=list)
    seen: dict[int, tuple[Tensor, Value]] = field(default_factory=dict)

    def evacuate(self) -> None:
        if self.held:
            copy = self.storage.clone()
            for value in self.held:
                shape, strides, offset = _layout(value.tensor)
                value.tensor = value.tensor.new_empty(0).set_(copy, offset, shape, strides)
        self.held.clear()
        self.seen.clear()


class _Recorder(DispatchMode):
    def __init__(self, noise: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.memories: dict[int, _Memory] = {}
        self.noise: list[Tensor] = []
        self.earlier_noise = iter(noise)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, about = kwargs or {}, schema(op)
        named = about.bind(args, kwargs)
        targets = leaves({name: named[name] for name in about.written}, Tensor)
        if about.blind:
            named["self"] = None
        varies = any(self._varies(tensor) for tensor in leaves(named, Tensor))
        if varies and op.is_view and about.name != "detach":
            varies = id(args[0]) in self._memory(args[0]).seen  # or else it is read when used
        if varies:
            named = mapped(named, Tensor, self.read)
            varies = any(value.varies for value in leaves(named, Value))
        reshapes = torch.Tag.inplace_view in about.tags
        for target in targets:
            self._prepare(target, varies=varies, reshapes=reshapes)

        result = op(*args, **kwargs)
        if not varies and torch.Tag.nondeterministic_seeded in about.tags:
            self._repeat_noise(result)
        if "empty" in about.name:  # what happens to lie there would differ between passes
            result.zero_()

        if varies:
            made = list(result) if isinstance(result, tuple | list) else [result]
            made += [target for target in targets if all(target is not other for other in made)]
            outputs = [self.keep(t, varies=True) for t in made if isinstance(t, Tensor)]
            self.calls.append(Call(about.pure, named, outputs))
        for target in targets:
            if not reshapes and (memory := self._memory(target)).varies:
                value = memory.seen[id(target)][1] if varies else self.keep(target, varies=False)
                memory.writes.append((_layout(target), value))
        return result

    def _repeat_noise(self, result: Tensor | Sequence[Tensor]) -> None:
        for drawn in [result] if isinstance(result, Tensor) else filter(torch.is_tensor, result):
            earlier = next(self.earlier_noise, None)
            if earlier is not None and earlier.shape == drawn.shape:
                drawn.copy_(earlier)
            self.noise.append(drawn.clone())

    def keep(self, tensor: Tensor, *, varies: bool) -> Value:
        value, memory = Value(tensor, varies), self._memory(tensor)
        if varies and not memory.varies:
            memory.varies = True
            memory.writes.append((_layout(tensor), value))
        memory.held.append(value)
        memory.seen[id(tensor)] = tensor, value
        return value

    def read(self, tensor: Tensor) -> Value:
        if tensor.layout is not torch.strided:
            return Value(tensor, False)
        memory = self._memory(tensor)
        if id(tensor) in memory.seen:
            return memory.seen[id(tensor)][1]
        if not memory.varies:
            return self.keep(tensor, varies=False)
        if memory.writes and memory.writes[-1][0] == _layout(tensor):
            return memory.writes[-1][1]
        grid = torch.arange(memory.storage.nbytes() // tensor.itemsize, device=tensor.device)
        flat = memory.flat or Value(tensor.new_zeros(len(grid)), False)
        for layout, value in memory.writes:
            flat = self._run(aten.index_put.default, flat, [grid.as_strided(*layout)], value)
        memory.flat, memory.writes = flat, []
        value = self._run(aten.index.Tensor, flat, [grid.as_strided(*_layout(tensor))])
        memory.seen[id(tensor)] = tensor, value
        return value

    def _run(self, op: Any, *args: Any) -> Value:
        named = mapped(schema(op).bind(args, {}), Tensor, lambda tensor: Value(tensor, False))
        result = op(**mapped(named, Value, lambda value: value.tensor))
        value = Value(result, any(value.varies for value in leaves(named, Value)))
        if value.varies:
            self.calls.append(Call(op, named, [value]))
        return value

    def _prepare(self, target: Tensor, *, varies: bool, reshapes: bool) -> None:
        """Protect what is recorded from a change to `target`."""
        memory = self._memory(target)
        if reshapes:
            memory.seen.pop(id(target), None)
            for value in memory.held:
                if value.tensor is target:
                    value.tensor = aten.alias(target)
            return
        if not memory.varies:
            memory.outlives = True
            if varies:
                memory.flat = Value(target.new_empty(0).set_(memory.storage.clone()), False)
                memory.varies = True
        memory.evacuate()

    def _varies(self, tensor: Tensor) -> bool:
        if tensor.layout is not torch.strided:
            return False
        memory = self.memories.get(id(tensor.untyped_storage()))
        return memory is not None and memory.varies

    def _memory(self, tensor: Tensor) -> _Memory:
        storage = tensor.untyped_storage()
        if id(storage) not in self.memories:
            self.memories[id(storage)] = _Memory(storage)
        return self.memories[id(storage)]
