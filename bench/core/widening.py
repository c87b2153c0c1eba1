"""Running bfloat16 weights as float32, where the CPU would only emulate them, and far slower."""

from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from .isolation import claim
from .torch_names import cpu_has_bfloat16

# Their modules follow the type of their weights, and ours do too.
_LIBRARIES = {"bench", "peft", "sentence_transformers", "timm", "torch", "transformers"}
_IS_WIDENING: ContextVar[bool] = ContextVar("is_widening", default=False)


def is_emulated(module: nn.Module) -> bool:
    """Whether it has bfloat16 weights on a CPU without instructions for them."""
    halved = any(part.is_cpu and part.dtype == torch.bfloat16 for part in module.parameters())
    return halved and not cpu_has_bfloat16()


def widen(module: nn.Module, method: str | None = None) -> None:
    """Make a private module float32, with any cast that its own code or its `method` makes."""
    for weights in (*module.parameters(), *module.buffers()):
        if weights.dtype == torch.bfloat16:
            weights.data = weights.data.float()
    claim(module)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                node.args = fx.node.map_aggregate(node.args, _wide)
                node.kwargs = fx.node.map_aggregate(node.kwargs, _wide)
            part.recompile()
        elif type(part).__module__.partition(".")[0] not in _LIBRARIES:
            for name in ["forward", method] if method and part is module else ["forward"]:
                if not isinstance(vars(part).get(name), _Widened):
                    vars(part)[name] = _Widened(part, name)


class _Widened:
    """One of a module's methods, in which bfloat16 means float32."""

    def __init__(self, module: nn.Module, name: str) -> None:
        # Under this name, `inspect` finds the method's own signature.
        self.__wrapped__ = vars(module).get(name) or partial(getattr(type(module), name), module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _IS_WIDENING.get():
            return self.__wrapped__(*args, **kwargs)
        token = _IS_WIDENING.set(True)
        try:
            with _Widening():
                return self.__wrapped__(*args, **kwargs)
        finally:
            _IS_WIDENING.reset(token)


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.view:  # which would read the same bits as another type
            args, kwargs = _wide(args), {key: _wide(arg) for key, arg in (kwargs or {}).items()}
        return (Tensor.float if func is Tensor.bfloat16 else func)(*args, **(kwargs or {}))


def _wide(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_wide, value))
    if isinstance(value, Tensor):
        return value.float() if value.dtype == torch.bfloat16 else value
    return torch.float32 if value is torch.bfloat16 else value
