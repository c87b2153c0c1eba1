"""Seeing the torch functions that a model calls, whatever its code is like."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.core.torch_names import redispatch

# Written in Python from simpler functions, which a mode is not shown unless it asks.
_COMPOSITE = frozenset({"multi_head_attention_forward", "normalize"})


@dataclass(frozen=True)
class Call:
    """One call of a torch function or a tensor's method."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """The bare name: add for torch.add, Tensor.add_ and aten.add.Tensor alike."""
        return self._full_name.strip("_")

    @property
    def in_place(self) -> bool:
        marked = self._full_name.endswith("_") and not self._full_name.endswith("__")
        return marked or self.name == "setitem" or bool(self.kwargs.get("inplace"))

    @property
    def _full_name(self) -> str:
        return getattr(self.function, "__name__", "").partition(".")[0]

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def with_argument(self, position: int, name: str, value: Any) -> "Call":
        if position < len(self.args):
            return replace(self, args=(*self.args[:position], value, *self.args[position + 1 :]))
        return replace(self, kwargs={**self.kwargs, name: value})

    def tensors(self) -> list[Tensor]:
        """The tensors among the arguments, also inside lists."""
        found: list[Any] = []
        for value in (*self.args, *self.kwargs.values()):
            found += value if isinstance(value, list | tuple) else [value]
        return [value for value in found if isinstance(value, Tensor)]

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Call":
        def changed(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(changed, value))
            return change(value) if isinstance(value, Tensor) else value

        kwargs = {name: changed(value) for name, value in self.kwargs.items()}
        return Call(self.function, changed(self.args), kwargs)


class Watcher(TorchFunctionMode):
    """Within `with`, every call goes through `run`, also those inside nn.MultiheadAttention."""

    def run(self, call: Call) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, tuple(args), kwargs or {})
        if call.name not in _COMPOSITE:
            return self.run(call)
        with self:
            return redispatch(func, types, call.args, call.kwargs)
