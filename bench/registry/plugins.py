"""Finding plugins: the built-in ones, installed ones, and users' files and modules."""

import hashlib
import importlib
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.errors import UsageError, describe

_FILE_PREFIX = "bench_plugin_"
_started: set[str] = set()
_sources: dict[str, bytes] = {}


def by_name(address: str) -> Any:
    """The object at "module:name". The core reaches its plugins only this way."""
    module, _, name = address.partition(":")
    return getattr(importlib.import_module(module), name)


def parameters(address: str) -> list[str]:
    return list(inspect.signature(by_name(address)).parameters)


def load_builtins(package: str) -> None:
    """Import each public module of `package`, so that it registers what it holds."""
    if package in _started:
        return
    _started.add(package)
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if not found.name.startswith("_"):
            importlib.import_module(f"{package}.{found.name}")


@dataclass(frozen=True)
class Plugin:
    """A loaded plugin, with the source of it and of the neighbouring files that it imported.

    That is enough to load it on a machine that cannot see `root`, and to tell when it changes.
    """

    module: str
    root: str
    file: str
    sources: dict[str, bytes]

    @property
    def fingerprints(self) -> dict[str, str]:
        return {
            f"plugin {Path(self.root, name)}": hashlib.sha256(source).hexdigest()
            for name, source in self.sources.items()
        }


_loaded: dict[str, Plugin] = {}


def loaded() -> list[Plugin]:
    return list(_loaded.values())


def load(names: Iterable[str | Path] = ()) -> None:
    """Load the plugins of the entry-point group `bench.plugins`, then these files or modules."""
    for name in (*_installed(), *map(str, names)):
        is_file = names_file(name)
        try:
            module = import_file(Path(name)) if is_file else _import_module(name)
        except (Exception, SystemExit) as error:
            raise UsageError(f"plugin {name} will not load: {cause(error)}") from error
        if module.__file__:
            _loaded[module.__name__] = _describe(module, Path(module.__file__), is_file)


def names_file(name: str) -> bool:
    return name.endswith(".py") or Path(name).name != name


def adopt(modules: Iterable[str]) -> None:
    """Count as plugins the modules that a program imported itself, so that workers get them too."""
    for name in set(modules) - {"__main__", *_loaded}:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and Path(file).is_file():
            is_file = name.startswith(_FILE_PREFIX)
            _loaded[name] = _describe(sys.modules[name], Path(file), is_file)


@cache
def _installed() -> tuple[str, ...]:
    return tuple(point.module for point in entry_points(group="bench.plugins"))


def _import_module(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def import_file(path: Path, name: str | None = None) -> ModuleType:
    """Run a Python file, unless it has run as it is now, under a name that cannot clash."""
    path = path.resolve()
    name = name or f"{_FILE_PREFIX}{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    source = path.read_bytes()
    if name in sys.modules and _sources.get(name) == source:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise UsageError(f"{path} is not a Python file")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Not through the loader, whose bytecode cache can miss an edit made within a second.
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    _sources[name] = source
    return module


def neighbours(root: Path) -> list[ModuleType]:
    """The imported modules whose source lies in `root` or its packages, ours aside."""
    found = []
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not file or not file.startswith(str(root)) or name.partition(".")[0] == "bench":
            continue
        home = root.joinpath(*name.split("."))
        if Path(file) in (home.with_suffix(".py"), home / "__init__.py"):
            found.append(module)
    return found


def _describe(module: ModuleType, file: Path, is_file: bool) -> Plugin:
    depth = 0 if is_file else module.__name__.count(".") + (file.name == "__init__.py")
    root = file.parents[depth]
    others = neighbours(root)
    if root.name in ("site-packages", "dist-packages"):
        package = module.__name__.partition(".")[0]
        others = [other for other in others if other.__name__.partition(".")[0] == package]
    files = {file, *(Path(str(other.__file__)) for other in others)}
    sources = {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(files)}
    return Plugin(module.__name__, str(root), file.relative_to(root).as_posix(), sources)


def install(plugin: Plugin, scratch: Path) -> None:
    """Load a plugin in a worker: in place if the same files are there, otherwise from a copy."""
    if plugin.module in sys.modules:
        return
    root = Path(plugin.root)
    files = plugin.sources.items()
    if not all((root / name).is_file() and (root / name).read_bytes() == s for name, s in files):
        root = scratch / plugin.module
        for name, source in files:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(source)
        sys.path.insert(0, str(root))
    if plugin.module.startswith(_FILE_PREFIX):
        import_file(root / plugin.file, plugin.module)
    else:
        sys.path.append(str(root))
        importlib.import_module(plugin.module)
    _loaded[plugin.module] = plugin


def cause(error: BaseException) -> str:
    """The error, with the last line of the user's own code that it passed through."""
    ours = (str(Path(__file__).parents[1]), "<", sys.prefix, sys.base_prefix)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    where = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
    return describe(error) + where
