"""Finding plugins: the built-in ones, installed ones, and users' files and modules."""

import hashlib
import importlib
import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.errors import UsageError, describe

from . import sources
from .sources import Source

Plugins = dict[str, dict[str, Source]]  # by module: its file and the user's files that it imports

_FILE_PREFIX = "bench_plugin_"
_started: set[str] = set()
_loaded: Plugins = {}
_sources: dict[str, dict[str, Source]] = {}  # the same, of each file as `import_file` last ran it
_folders: list[str] = []  # that `import_file` has put on the path, the latest first


def by_name(address: str) -> Any:
    """The object at "module:name". The core reaches its plugins only this way."""
    module, _, name = address.partition(":")
    return getattr(importlib.import_module(module), name)


def load_builtins(package: str) -> None:
    """Import each public module of `package`, so that it registers what it holds."""
    if package in _started:
        return
    _started.add(package)
    try:
        for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
            if not found.name.startswith("_"):
                importlib.import_module(f"{package}.{found.name}")
    except BaseException:
        _started.discard(package)  # or the next call would find half a registry, and no error
        raise


def loaded() -> Plugins:
    return dict(_loaded)


def load(names: Iterable[str | Path] = ()) -> None:
    """Load the plugins of the entry-point group `bench.plugins`, then these files or modules."""
    for name, files in loaded().items():
        if not Path(files[name].path).exists():  # its folder has moved, and may be loaded again
            del _loaded[name]
    for name in (*_installed(), *map(str, names)):
        try:
            module = import_file(Path(name)) if names_file(name) else _import_module(name)
        except (Exception, SystemExit) as error:
            raise UsageError(f"plugin {name} will not load: {cause(error)}") from error
        _record(module.__name__)


def names_file(name: str) -> bool:
    return name.endswith(".py") or Path(name).name != name


def adopt(modules: Iterable[str]) -> None:
    """Count as plugins the modules that a program imported itself, so that workers get them too."""
    for name in set(modules) - {"__main__"}:
        if name in sys.modules:
            _record(name)


def _record(module: str) -> None:
    source = sources.find(module)
    if source is None:
        return
    files = _sources.get(module) or sources.users_files([source])
    others = [file for name, each in _loaded.items() if name != module for file in each.values()]
    for theirs in others:
        mine = files.get(theirs.module, theirs)
        if mine.path != theirs.path and mine.content != theirs.content:
            raise UsageError(
                f"two plugins import different modules named {mine.module}: {theirs.path} and "
                f"{mine.path}; rename one"
            )
    _loaded[module] = files


def install(plugins: Plugins) -> None:
    """Load in a worker what `loaded()` gave, from the very text that it holds."""
    for files in plugins.values():
        sources.receive(files.values())
    for module in plugins:
        importlib.import_module(module)
    _loaded.update(plugins)


@cache
def _installed() -> tuple[str, ...]:
    return tuple(point.module for point in entry_points(group="bench.plugins"))


def _import_module(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def import_file(path: Path, name: str | None = None) -> ModuleType:
    """Run a Python file under a name that cannot clash, unless it has run as it is now.

    The neighbouring files that it imports are run again too, once one of them has been edited.
    """
    path = path.resolve()
    name = name or f"{_FILE_PREFIX}{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise UsageError(f"{path} is not a Python file")
    _put_on_path(str(path.parent))
    source = Source(name, str(path), path.read_bytes())
    if name in sys.modules and _sources.get(name) == sources.users_files([source]):
        return sys.modules[name]
    _forget_outdated(source)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Not through the loader, whose bytecode cache can miss an edit made within a second.
        exec(compile(source.content, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    _sources[name] = sources.users_files([source])
    return module


def _put_on_path(folder: str) -> None:
    """After the libraries, which a file in it must not hide, but before earlier files' folders."""
    if folder in _folders or folder not in sys.path:
        _folders[:] = dict.fromkeys([folder, *_folders])
        sys.path[:] = [entry for entry in sys.path if entry not in _folders] + _folders
    importlib.invalidate_caches()


def _helpers(source: Source) -> list[Source]:
    return [
        helper
        for helper in sources.users_files([source]).values()
        if helper != source
        and (helper.root.is_relative_to(source.root) or str(helper.root) in _folders)
    ]


def _forget_outdated(source: Source) -> None:
    """Unload the file's helpers if any was edited, or is another folder's of the same name."""
    folder, before = source.root, _sources.get(source.module, {})
    helpers = _helpers(source)

    def outdated(helper: Source) -> bool:
        if sources.as_imported(helper) != helper or before.get(helper.module, helper) != helper:
            return True
        has_its_own = PathFinder.find_spec(sources.top(helper.module), [str(folder)]) is not None
        return helper.root != folder and has_its_own

    if any(map(outdated, helpers)):
        packages = {sources.top(helper.module) for helper in helpers}
        for name in [name for name in sys.modules if sources.top(name) in packages]:
            del sys.modules[name]
        helpers = _helpers(source)  # their names may now lead to this folder's own files
    for helper in helpers:
        # Python would trust its bytecode after an edit of the same length in the same second.
        with suppress(OSError):
            bytecode = Path(importlib.util.cache_from_source(helper.path))
            if bytecode.stat().st_mtime <= Path(helper.path).stat().st_mtime:
                bytecode.unlink()


def neighbours(root: Path) -> list[ModuleType]:
    """The imported modules whose source lies in `root` or its packages, ours aside."""
    found = []
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not file or not file.startswith(str(root)) or sources.top(name) == "bench":
            continue
        home = root.joinpath(*name.split("."))
        if Path(file) in (home.with_suffix(".py"), home / "__init__.py"):
            found.append(module)
    return found


def cause(error: BaseException) -> str:
    """The error, with the last line of the user's own code that it passed through."""
    ours = (str(Path(__file__).parents[1]), "<", sys.prefix, sys.base_prefix)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    where = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
    return describe(error) + where
