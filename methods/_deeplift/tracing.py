"""One pass of a model, recorded as calls on values that never change.

Models write to tensors in place, also through views. Before a write, the recorded values in that
memory move to a copy. After it, a view that has not been seen since is read by its positions.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

import bench
from bench.core.problem import Model
from bench.core.torch_names import DispatchMode

from .layers import WholeLayers
from .operations import aten, leaves, mapped, quicker, schema
from .padded import Padded
from .unfusing import FUSED, Unfused, without_fused_kernels
from .values import Value, return_gaps

Layout = tuple[torch.Size, tuple[int, ...], Any]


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


def trace(model: Model, rows: Tensor, rule: str, noise: Sequence[Tensor] = ()) -> Trace:
    """`noise` is another pass's, which a model that draws random numbers then gets again."""
    found = _unpacked(model, rows, rule, noise)
    if not any(schema(call.op).name.startswith(FUSED) for call in found.calls):
        return found
    with without_fused_kernels():
        return _unpacked(model, rows, rule, noise)


def _unpacked(model: Model, rows: Tensor, rule: str, noise: Sequence[Tensor]) -> Trace:
    plain = _recorded(model, rows, rule, noise, nullcontext())
    packings = [call for call in plain.calls if schema(call.op).name == "_pack_padded_sequence"]
    if not any(call.args["lengths"].varies for call in packings):
        return plain
    padded = _recorded(model, rows, rule, plain.noise, Padded())
    right = plain.output.tensor
    allowed = torch.finfo(right.dtype).eps ** 0.5 * right.abs().max()
    if not (padded.output.tensor - right).abs().max() <= allowed:
        raise bench.Skip(
            "cannot follow what the model does with its packed sequences; "
            "give pad_packed_sequence a total_length, or use shapley-gp"
        )
    return padded


def _recorded(
    model: Model,
    rows: Tensor,
    rule: str,
    noise: Sequence[Tensor],
    mode: AbstractContextManager[Any],
) -> Trace:
    recorder = _Recorder(noise)
    with torch.no_grad():
        private = rows.clone(memory_format=torch.contiguous_format)
        start = recorder.keep(private, varies=True)
        layers = WholeLayers(recorder.varies) if rule == "rescale" else nullcontext()
        with Unfused(), layers, mode, recorder:
            result = model(private)
        output = recorder.read(result)
        for storage, memory in list(recorder.memories.items()):
            if memory.outlives:  # such as a buffer, which the next pass writes to again
                memory.evacuate(storage)
        recorder.memories.clear()
    return_gaps()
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

    values: those recorded in it. seen: by id, the tensors whose value is up to date.
    Nothing here keeps the block alive once its values are dropped.
    """

    varies: bool = False
    outlives: bool = False
    flat: Value | None = None
    writes: list[tuple[Layout, Value]] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    seen: dict[int, tuple[ref[Tensor], Value]] = field(default_factory=dict)

    def value_of(self, tensor: Tensor) -> Value | None:
        entry = self.seen.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def evacuate(self, storage: torch.UntypedStorage) -> None:
        copy = None
        for value in self.values:
            if value.held is not None and value.held.untyped_storage() is storage:
                copy = storage.clone() if copy is None else copy
                shape, strides, offset = _layout(value.held)
                value.held = value.held.new_empty(0).set_(copy, offset, shape, strides)
        self.values.clear()
        self.seen.clear()


class _Recorder(DispatchMode):
    def __init__(self, noise: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.memories: WeakKeyDictionary[torch.UntypedStorage, _Memory] = WeakKeyDictionary()
        self.noise: list[Tensor] = []
        self.earlier_noise = iter(noise)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, about = kwargs or {}, schema(op)
        named = about.bind(args, kwargs)
        targets = leaves({name: named[name] for name in about.written}, Tensor)
        if about.blind:
            named["self"] = None
        varies = any(self.varies(tensor) for tensor in leaves(named, Tensor))
        if varies and op.is_view and about.name != "detach":
            # A view of a tensor that is out of date is read when it is used.
            varies = self._memory(args[0]).value_of(args[0]) is not None
        if varies:
            named = mapped(named, Tensor, self.read)
            varies = any(value.varies for value in leaves(named, Value))
        reshapes = torch.Tag.inplace_view in about.tags
        for target in targets:
            self._prepare(target, varies=varies, reshapes=reshapes)

        result = quicker(op)(*args, **kwargs)
        if not varies and torch.Tag.nondeterministic_seeded in about.tags:
            self._repeat_noise(result)
        if "empty" in about.name:  # what happens to lie there would differ between passes
            result.zero_()

        if varies:
            made = list(result) if isinstance(result, tuple | list) else [result]
            made += [target for target in targets if all(target is not other for other in made)]
            outputs = [self.keep(t, varies=True) for t in made if isinstance(t, Tensor)]
            self.calls.append(Call(about.pure, named, outputs))
            if outputs and not targets and (isinstance(result, Tensor) or not op.is_view):
                outputs[0].made_by(op, named)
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
        memory.values.append(value)
        memory.seen[id(tensor)] = ref(tensor), value
        return value

    def read(self, tensor: Tensor) -> Value:
        if tensor.layout is not torch.strided:
            return Value(tensor, False)
        memory = self._memory(tensor)
        if (known := memory.value_of(tensor)) is not None:
            return known
        if not memory.varies:
            return self.keep(tensor, varies=False)
        if memory.writes and memory.writes[-1][0] == _layout(tensor):
            return memory.writes[-1][1]
        size = tensor.untyped_storage().nbytes() // tensor.itemsize
        grid = torch.arange(size, device=tensor.device)
        flat = memory.flat or Value(tensor.new_zeros(len(grid)), False)
        for layout, value in memory.writes:
            flat = self._run(aten.index_put.default, flat, [grid.as_strided(*layout)], value)
        memory.flat, memory.writes = flat, []
        value = self._run(aten.index.Tensor, flat, [grid.as_strided(*_layout(tensor))])
        memory.seen[id(tensor)] = ref(tensor), value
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
        memory, storage = self._memory(target), target.untyped_storage()
        if reshapes:
            memory.seen.pop(id(target), None)
            for value in memory.values:
                if value.held is target:
                    value.held = aten.alias(target)
            return
        if not memory.varies:
            memory.outlives = True
            if varies:
                memory.flat = Value(target.new_empty(0).set_(storage.clone()), False)
                memory.varies = True
        memory.evacuate(storage)

    def varies(self, tensor: Tensor) -> bool:
        if tensor.layout is not torch.strided:
            return False
        memory = self.memories.get(tensor.untyped_storage())
        return memory is not None and memory.varies

    def _memory(self, tensor: Tensor) -> _Memory:
        storage = tensor.untyped_storage()
        if (memory := self.memories.get(storage)) is None:
            memory = self.memories[storage] = _Memory()
        return memory
