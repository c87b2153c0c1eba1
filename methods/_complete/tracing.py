"""One pass of a model, recorded as calls on values that never change.

Models write to tensors in place, also through views. Before a write, the recorded values in that
memory move to a copy. After it, a view that has not been seen since is read by its positions.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from bench.core.problem import Model

aten = torch.ops.aten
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
    """The calls that lead from `rows` to `output`, and whether the pass drew random numbers."""

    rows: Value
    calls: list[Call]
    output: Value
    random: bool


def trace(model: Model, rows: Tensor) -> Trace:
    recorder = _Recorder()
    with torch.no_grad():
        private = rows.clone(memory_format=torch.contiguous_format)
        start = recorder.keep(private, varies=True)
        with _unfused(), recorder:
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
    return Trace(start, calls[::-1], output, recorder.random)


def leaves(args: Mapping[str, Any], kind: type) -> list[Any]:
    """The arguments of one type, including those inside lists."""
    found = []
    for arg in args.values():
        if isinstance(arg, kind):
            found.append(arg)
        elif isinstance(arg, list):
            found += [item for item in arg if isinstance(item, kind)]
    return found


def mapped(args: Mapping[str, Any], kind: type, change: Callable[[Any], Any]) -> dict[str, Any]:
    """The arguments, with `change` applied to their `leaves`."""
    result = dict(args)
    for name, arg in args.items():
        if isinstance(arg, kind):
            result[name] = change(arg)
        elif isinstance(arg, list):
            result[name] = [change(item) if isinstance(item, kind) else item for item in arg]
    return result


@dataclass(frozen=True)
class Schema:
    """What torch declares about an operation. `pure` does the same without writing in place."""

    name: str
    positional: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    tags: frozenset[torch.Tag]
    pure: Any

    @property
    def blind(self) -> bool:
        """Whether it takes only the shape of its first argument."""
        name = self.name
        return name.endswith("_like") or name.startswith("new_") or name in ("copy", "fill", "zero")

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.positional, args, strict=False)), **kwargs}


@cache
def schema(op: Any) -> Schema:
    arguments = op._schema.arguments
    written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    name, pure = op.overloadpacket.__name__, op
    if written == ("self",) and (packet := getattr(aten, name.removesuffix("_"), None)):
        overload = op._overloadname
        # pow_.Scalar is pow.Tensor_Scalar, and transpose_ is transpose.int.
        for candidate in (overload, *packet.overloads()):
            found = getattr(packet, candidate, None)
            if found is not None and _signature(found) == _signature(op):
                name, pure = packet.__name__, found
                break
    return Schema(
        name + "(out=)" * ("out" in written),
        tuple(a.name for a in arguments),
        {a.name: a.default_value for a in arguments if a.has_default_value()},
        written,
        frozenset(pure.tags) | frozenset(op.tags),
        pure,
    )


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments]


@contextmanager
def _unfused() -> Iterator[None]:
    """Have attention and recurrent layers run as the simple operations that they consist of."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), _onednn(enabled=False):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


@contextmanager
def _onednn(*, enabled: bool) -> Iterator[None]:
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(enabled)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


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


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.memories: dict[int, _Memory] = {}
        self.random = False
        self.onednn = torch._C._get_mkldnn_enabled()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first call imports the compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, about = kwargs or {}, schema(op)
        self.random |= torch.Tag.nondeterministic_seeded in about.tags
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

        if about.name == "convolution":  # many times slower without oneDNN
            with _onednn(enabled=self.onednn):
                result = op(*args, **kwargs)
        else:
            result = op(*args, **kwargs)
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
