"""Finding the model that "FILE.py:NAME", "hf:NAME" or a saved file names."""

import copy
import inspect
import logging
import os
import pickle
import sys
import zipfile
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from bench.core.isolation import isolate
from bench.core.seeding import seeded
from bench.core.torch_names import uncompiled
from bench.errors import UsageError, describe, unknown
from bench.registry import plugins
from bench.subjects.options import Options, is_path

from . import exported, hub, networks, parcel, saved
from .estimators import is_estimator, wrapped

_FORMS = (
    "give FILE.py:NAME, hf:NAME, a .pt2 file from torch.export, or an estimator's or a booster's "
    f"file ({', '.join(saved.SUFFIXES)})"
)


@dataclass(frozen=True)
class Loaded:
    """A model, and where it came from.

    modules: the user's own, whose classes and functions must travel with the model.
    files: what defines it. address: what loads it again from any folder, if it came from a file.
    options: what it brings, such as its tokenizer. is_private: nobody else can change it.
    """

    model: Any
    name: str
    modules: tuple[ModuleType, ...] = ()
    files: tuple[Path, ...] = ()
    address: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    is_private: bool = False

    def completed(self, options: Options) -> Options:
        """The user's options, with what the model brings, such as a tokenizer if none is given."""
        missing = {k: v for k, v in self.options.items() if getattr(options, k) is None}
        return replace(options, **missing) if missing else options

    def notes(self, options: Options) -> list[str]:
        if options.device is None and networks.is_on_mps(self.model):
            return ["the model is on mps, which lacks float64, so a copy on the CPU is explained"]
        return []

    def empty(self) -> "Loaded":
        """Its name alone, for a recipe that travels beside the packed model."""
        return Loaded(None, self.name)

    def frozen(self) -> "Loaded":
        """With a copy of the model that no later training reaches, if it can be copied."""
        if self.address is not None or exported.is_exported(self.model):
            return replace(self, is_private=True)
        owner = getattr(self.model, "__self__", self.model)
        with suppress(Exception):  # then each call checks that the model has not changed
            if isinstance(owner, nn.Module):
                copied = isolate(uncompiled(owner))
            elif is_estimator(owner):
                copied = _copied(owner)
            elif type(owner).__module__.startswith("transformers.pipelines"):
                copied = copy.copy(owner)
                copied.model = isolate(owner.model)
            else:
                return self
            model = copied if owner is self.model else getattr(copied, self.model.__name__)
            return replace(self, model=model, is_private=True)
        return self

    def packed(self) -> "Packed":
        """For another process: by value or, if it cannot be pickled, as its address."""
        try:
            return Packed(self.name, parcel.pack(self.model, self.modules), None, self.is_private)
        except Exception as error:
            if self.address is None:
                raise UsageError(
                    f"the model cannot be sent to a worker or pickled ({describe(error)}); build "
                    "it in a file, and give FILE.py:NAME"
                ) from error
            return Packed(self.name, b"", self.address)


@dataclass(frozen=True)
class Packed:
    """A model as a parcel or, if it has an `address`, as that."""

    name: str
    content: bytes = field(repr=False)
    address: str | None
    is_private: bool = False

    def opened(self) -> Loaded:
        if self.address is not None:
            return load(self.address)
        return Loaded(parcel.unpack(self.content), self.name, is_private=self.is_private)


def _copied(estimator: Any) -> Any:
    """By pickle where that works, since LightGBM's deep copy forgets its best iteration."""
    try:
        return pickle.loads(pickle.dumps(estimator, pickle.HIGHEST_PROTOCOL))
    except (pickle.PicklingError, AttributeError, TypeError):
        return copy.deepcopy(estimator)


def load(model: Any) -> Loaded:
    if not isinstance(model, str | os.PathLike):
        if _is_factory(model):
            model = _made(model, getattr(model, "__name__", "the model's function"))
        name = getattr(model, "__name__", "") or type(model).__name__
        return Loaded(
            wrapped(model), "model" if name == "<lambda>" else name, _local_modules(model)
        )
    text = os.fspath(model)
    if text.startswith(hub.PREFIX):
        name = text.removeprefix(hub.PREFIX)
        found = hub.load(name)
        address = hub.PREFIX + (str(Path(name).absolute()) if Path(name).is_dir() else name)
        extras: dict[str, Any] = {found.takes: found.preparer}
        return Loaded(found.model, Path(name).name, address=address, options=extras)
    if text.lower().endswith(tuple(saved.SUFFIXES)):
        return _from_saved(Path(text))
    if text.lower().endswith(".pt2"):
        return _from_export(Path(text))
    file, colon, name = text.rpartition(":")
    if colon and file.endswith(".py") and name:
        return _from_source(Path(file), name)
    if text.rstrip(":").endswith(".py"):
        raise UsageError(f"say which name in the file is the model, as {text.rstrip(':')}:NAME")
    raise UsageError(
        f"cannot load the model {text}: {_FORMS}. For saved weights, write a "
        "function in FILE.py that loads and returns the model"
    )


def _from_saved(path: Path) -> Loaded:
    # A pickle may name classes and functions of the user's own modules.
    beside = [str(Path.cwd()), str(path.resolve().parent)]
    sys.path += [folder for folder in beside if folder not in sys.path]
    model = _run(lambda: saved.load(path), f"loading {path.name}")
    return Loaded(model, path.stem, _local_modules(model), (path,), str(path.absolute()))


def _from_export(path: Path) -> Loaded:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is not a file that torch.export.save wrote")
    log = logging.getLogger("torch.export")
    was_disabled, log.disabled = log.disabled, True  # it logs a traceback before it raises
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:
        raise UsageError(f"torch.export cannot load {path}: {describe(error)}") from error
    finally:
        log.disabled = was_disabled
    return Loaded(program, path.stem, files=(path,), address=str(path.absolute()))


def _from_source(path: Path, name: str) -> Loaded:
    path = path.resolve()
    before = set(sys.modules)
    module = _made(lambda: plugins.import_file(path), path.name)
    try:
        if name not in vars(module):
            raise unknown(f"name in {path.name},", name, _candidates(module))
        model = vars(module)[name]
        if isinstance(model, type):
            raise UsageError(
                f"{name} is a class, so it has no trained weights; name a trained model, or a "
                "function that returns one"
            )
        if _is_factory(model):
            model = _made(model, f"{name}()")
    finally:
        # Forgotten, so that an edited file is run afresh by the next call in this process.
        if module.__name__ not in before:
            del sys.modules[module.__name__]
    others = plugins.neighbours(path.parent)
    label = path.stem if name in ("model", "load", "build", "make") else name
    extras = {key: vars(module)[key] for key in ("processor", "tokenizer") if key in vars(module)}
    return Loaded(wrapped(model), label, tuple(others), (path,), f"{path}:{name}", extras)


def _candidates(module: ModuleType) -> list[str]:
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, nn.Module)
        or is_estimator(value)
        or (inspect.isfunction(value) and value.__module__ == module.__name__)
    ]


def _is_factory(model: Any) -> bool:
    """Whether it is a function of no arguments, rather than one of rows."""
    if isinstance(model, nn.Module | type) or is_estimator(model):
        return False
    try:
        signature = inspect.signature(model)
        signature.bind()
    except (TypeError, ValueError):
        return False
    return all(p.kind is not p.VAR_POSITIONAL for p in signature.parameters.values())


def _made(code: Any, what: str) -> Any:
    """Run the user's script: seeded, so that it trains alike each time, and off standard output."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        with seeded(0), redirect_stdout(sys.stderr):
            return _run(code, what)
    finally:
        sys.argv = arguments


def _run(code: Any, what: str) -> Any:
    try:
        return code()
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{what} failed: {plugins.cause(error)}") from error


def given(model: Any) -> Loaded:
    """As `load`, for an explainer: a function is the model, whatever its signature."""
    return load(model) if is_path(model) else Loaded(wrapped(model), "model")


def _local_modules(model: Any) -> tuple[ModuleType, ...]:
    """The imported modules that lie beside the script, the working folder or the model's class."""
    roots = {Path.cwd(), Path(sys.path[0]).resolve()}
    home = sys.modules.get(getattr(model, "__module__", None) or "")
    if home is not None and (file := getattr(home, "__file__", None)):
        depth = home.__name__.count(".")
        if Path(file).name == "__init__.py":
            depth += 1
        roots.update(Path(file).parents[depth : depth + 1])
    installed = (sys.prefix, sys.base_prefix)
    return tuple(
        module
        for root in roots
        if not str(root).startswith(installed) and not root.name.endswith("-packages")
        for module in plugins.neighbours(root)
    )
