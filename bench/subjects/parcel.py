"""A model as bytes that a worker can open without the user's files. They are never stored."""

import io
import pickle
from collections.abc import Iterable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from . import exported


class _Packer(cloudpickle.Pickler):
    """Also takes TorchScript and exported programs, through torch's own formats."""

    def reducer_override(self, value: Any) -> Any:
        content = io.BytesIO()
        if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            torch.jit.save(value, content)
            return _open_script, (content.getvalue(),)
        if exported.is_exported(value):
            is_program = isinstance(value, torch.export.ExportedProgram)
            torch.export.save(value if is_program else _export_again(value), content)
            return _open_export, (content.getvalue(), is_program)
        return super().reducer_override(value)


def _export_again(module: torch.fx.GraphModule) -> torch.export.ExportedProgram:
    sizes = enumerate(exported.fixed_sizes(module))
    free = {axis: torch.export.Dim.AUTO for axis, size in sizes if size is None}
    return torch.export.export(module, exported.example_of(module)[:1], dynamic_shapes=(free,))


def _open_script(content: bytes) -> Any:
    return torch.jit.load(io.BytesIO(content))


def _open_export(content: bytes, is_program: bool) -> Any:
    program = torch.export.load(io.BytesIO(content))
    return program if is_program else program.module()


def pack(model: Any, modules: Iterable[ModuleType]) -> bytes:
    """What `modules` define goes by value, and installed libraries by name."""
    content = io.BytesIO()
    with ExitStack() as undo:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        _Packer(content).dump(getattr(model, "_orig_mod", model))
    return content.getvalue()


def unpack(content: bytes) -> Any:
    return pickle.loads(content)
