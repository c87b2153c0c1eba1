"""Models and plugins as bytes that a worker can open without the user's files.

A parcel is a pickle, then the user's modules that it names or may import, then where these start.
Parcels last only as long as their run.
"""

import io
import pickle
import struct
from collections.abc import Iterable
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any, BinaryIO

import cloudpickle
import torch

from bench.core.isolation import claim
from bench.core.torch_names import uncompiled
from bench.registry import sources

from . import exported

_OFFSET = struct.Struct("<Q")


class _Packer(cloudpickle.Pickler):
    """Notes the modules that it meets. Takes TorchScript and exports through torch's formats."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        self._note(value)
        content = io.BytesIO()
        if _is_script(value):
            torch.jit.save(value, content)
            return _open_script, (content.getvalue(),)
        if exported.is_exported(value):
            is_program = isinstance(value, torch.export.ExportedProgram)
            torch.export.save(value if is_program else _export_again(value), content)
            return _open_export, (content.getvalue(), is_program)
        return super().reducer_override(value)

    def _note(self, value: Any) -> None:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type) or callable(value):
            module = getattr(value, "__module__", None)
            self.modules.add(module if isinstance(module, str) else "builtins")
        if isinstance(value, FunctionType) and sources.top(value.__module__ or "") != "bench":
            package = value.__globals__.get("__package__")
            self.modules.update(sources.imports_in_code(value.__code__, package))


def _is_script(value: Any) -> bool:
    """Newer releases of torch have no TorchScript."""
    jit = getattr(torch, "jit", None)
    if jit is None or not hasattr(jit, "save"):
        return False
    return isinstance(value, jit.ScriptModule | jit.ScriptFunction)


def _export_again(module: torch.fx.GraphModule) -> torch.export.ExportedProgram:
    sizes = enumerate(exported.fixed_sizes(module))
    free = {axis: torch.export.Dim.AUTO for axis, size in sizes if size is None}
    return torch.export.export(module, exported.example_of(module)[:1], dynamic_shapes=(free,))


def _open_script(content: bytes) -> Any:
    return torch.jit.load(io.BytesIO(content))


def _open_export(content: bytes, is_program: bool) -> Any:
    program = torch.export.load(io.BytesIO(content))
    return program if is_program else program.module()


def write(value: Any, file: BinaryIO, modules: Iterable[ModuleType] = ()) -> None:
    """What `modules` define goes by value, as it is now. Other modules are imported on arrival."""
    packer = _Packer(file)
    with ExitStack() as undo:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        packer.dump(value)
    start = file.tell()
    pickle.dump(list(sources.users_modules(packer.modules).values()), file)
    file.write(_OFFSET.pack(start))


def read(file: BinaryIO) -> Any:
    file.seek(-_OFFSET.size, io.SEEK_END)
    file.seek(*_OFFSET.unpack(file.read()))
    sources.receive(pickle.load(file))
    file.seek(0)
    return pickle.load(file)


def pack(model: Any, modules: Iterable[ModuleType] = ()) -> bytes:
    content = io.BytesIO()
    write(uncompiled(model), content, modules)
    return content.getvalue()


def unpack(content: bytes) -> Any:
    return claim(read(io.BytesIO(content)))
