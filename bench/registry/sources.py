"""Finding the files that code imports, without running them, and importing them on a worker."""

import dis
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.metadata import distributions
from importlib.util import decode_source, find_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

import psutil

from . import outline


@dataclass(frozen=True)
class Source:
    """A module's file. That is enough to import it on a machine that cannot see `path`."""

    module: str
    path: str
    content: bytes

    @property
    def is_package(self) -> bool:
        return Path(self.path).name == "__init__.py"

    @property
    def package(self) -> str:
        return self.module if self.is_package else self.module.rpartition(".")[0]

    @property
    def root(self) -> Path:
        """The folder from which it is imported."""
        parents = Path(self.path).parents
        return parents[min(self.module.count(".") + self.is_package, len(parents) - 1)]

    @property
    def name(self) -> str:
        """Its path from there, which stays the same when the folder moves."""
        return Path(self.path).relative_to(self.root).as_posix()

    @property
    def statements(self) -> tuple[outline.Statement, ...]:
        if self.path.endswith(".py"):
            return outline.statements(self.content)
        return (outline.Statement(self.content),)


def top(module: str) -> str:
    return module.partition(".")[0]


_received: dict[str, Source] = {}
# By module: its file as read before its import or first after it, and that import's spec.
_read: dict[str, tuple[ModuleSpec | None, Source]] = {}


def find(module: str) -> Source | None:
    """The file that an import of `module` has run, or would run, as it is now."""
    if module in _received:
        return _received[module]
    return _find_ours(module) if top(module) == "bench" else _find(module)


@cache
def _find_ours(module: str) -> Source | None:
    """Read once, since nothing reloads our own modules."""
    return _find(module)


def _find(module: str) -> Source | None:
    spec = _spec(module)
    if spec is None or not spec.has_location or spec.origin is None:
        return None
    earlier_spec, earlier = _read.get(module, (None, None))
    # Each import or reload makes a new spec.
    is_other = earlier_spec is not None and earlier_spec is not spec
    if module not in sys.modules or is_other or (earlier and earlier.path != spec.origin):
        earlier = None
    try:
        source = Source(module, spec.origin, Path(spec.origin).read_bytes())
    except OSError:
        return earlier
    if module not in sys.modules:
        _read[module] = None, source
    else:
        unknown = replace(source, content=b"")
        _read[module] = spec, earlier or (unknown if _edited_unseen(spec) else source)
    return source


def _edited_unseen(spec: ModuleSpec) -> bool:
    """Whether the file has changed both since this process began and since it was compiled."""
    with suppress(OSError):
        edited, compiled = (Path(str(path)).stat().st_mtime for path in (spec.origin, spec.cached))
        return edited > max(compiled, psutil.Process().create_time())
    return False


def as_imported(source: Source) -> Source:
    """The file as this process imported it, which is what goes on running after an edit."""
    spec, earlier = _read.get(source.module, (None, source))
    running = getattr(sys.modules.get(source.module), "__spec__", None)
    return earlier if spec is not None and spec is running else source


def of_file(path: Path) -> Source:
    """The file, under the name by which it is or would be imported."""
    path = path.absolute()
    parts = (path.parent if path.name == "__init__.py" else path.with_suffix("")).parts
    endings = [".".join(parts[start:]) for start in range(len(parts) - 1, 0, -1)]
    # In a checkout, some of our packages lie beside bench/.
    names = [*endings, *(f"bench.{ending}" for ending in endings)]
    for name in [
        name for name in names if name in sys.modules or name.rpartition(".")[0] in sys.modules
    ]:
        if (found := find(name)) and found.path == str(path):
            return found
    for source in _received.values():
        if source.path == str(path):
            return Source(path.stem, source.path, source.content)
    return Source(path.stem.replace(".", "_"), str(path), path.read_bytes())


def _spec(module: str) -> ModuleSpec | None:
    if module in sys.modules:
        return getattr(sys.modules[module], "__spec__", None)
    parent, _, last = module.rpartition(".")
    if not parent:
        return find_spec(module) if module else None
    # Not by find_spec, which would run the packages above it.
    folders = getattr(_spec(parent), "submodule_search_locations", None)
    return PathFinder.find_spec(last, list(folders)) if folders else None


def library(module: str) -> str | None:
    """The version of the library that has `module`; "" for Python's own; otherwise None."""
    if top(module) == "bench" or module in _received:
        return None
    spec = _spec(top(module))
    if spec is None:
        return None
    places = list(spec.submodule_search_locations or ())
    if not places and not spec.has_location:
        return ""
    return _installed(top(module), places[0] if places else str(spec.origin))


@cache
def _installed(package: str, place: str) -> str | None:
    folder = Path(place).parent
    is_site = folder.name in ("site-packages", "dist-packages")
    if not is_site and package in sys.stdlib_module_names:
        homes = (sysconfig.get_path("stdlib"), sys.base_prefix, sys.base_exec_prefix)
        if any(folder.is_relative_to(home) for home in homes):
            return ""
    named = distributions(name=package, path=[str(folder)])
    # Most go by the name that is imported, which saves reading every list of files.
    for candidates in (named, distributions(path=[str(folder)])):
        for found in candidates:
            files = "\n" + (found.read_text("RECORD") or "")
            if f"\n{package}/" in files or f"\n{package}." in files:
                return found.version.partition("+")[0]
    for found in distributions(name=package, path=[str(folder)]) if is_site else ():
        return found.version
    return None


def imports(source: Source, statements: Iterable[outline.Statement]) -> tuple[str, ...]:
    """The modules that these statements of `source` may import, and the packages above them."""
    names = [source.package]
    for statement in statements:
        names += statement.imports
        if statement.imports_any and top(source.module) != "bench":
            names += _modules_near(source)
    return _absolute(tuple(names), source.package)


def imports_in_code(code: CodeType, package: str | None) -> Iterator[str]:
    """The same for a function that has no file, as in a notebook."""
    names: list[str] = []
    for part in nested_code(code):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, taken = steps[index - 2].argval, steps[index - 1].argval
                names += outline.imported("." * level + step.argval, taken or ())
    return absolute(names, package or "")


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def absolute(names: Iterable[str], package: str) -> Iterator[str]:
    for name in names:
        with suppress(ImportError):  # a relative import that leads nowhere
            parts = resolve_name(name, package).split(".") if name else []
            yield from (".".join(parts[:count]) for count in range(1, len(parts) + 1))


@lru_cache(maxsize=4096)
def _absolute(names: tuple[str, ...], package: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(absolute(names, package)))


def _modules_near(source: Source) -> list[str]:
    """Where a computed import cannot be followed, it may be of any file beside or just below."""
    folder = Path(source.path).parent
    paths = [path.relative_to(folder) for path in (*folder.glob("*.py"), *folder.glob("*/*.py"))]
    names = [path.with_suffix("").parts for path in paths if path.name != "__init__.py"]
    dot = "." if source.package else ""
    return [dot + ".".join(parts) for parts in names if all(map(str.isidentifier, parts))]


def users_files(start: Iterable[Source]) -> dict[str, Source]:
    """These modules, and all of the user's that they import, at any depth and at any time."""
    found = {source.module: source for source in start}
    waiting, tried = list(found.values()), set(found)
    while waiting:
        source = waiting.pop()
        for module in set(imports(source, source.statements)) - tried:
            tried.add(module)
            # A plugin's own package counts even where it is installed among the libraries.
            is_users = top(module) == top(source.module) or library(module) is None
            if is_users and top(module) != "bench" and (other := find(module)):
                found[module] = other
                waiting.append(other)
    return found


def users_modules(modules: Iterable[str]) -> dict[str, Source]:
    """`users_files` of those among `modules` that are neither ours nor a library's."""
    names = [name for name in modules if top(name) not in ("bench", "__main__")]
    return users_files(s for name in names if library(name) is None and (s := find(name)))


class _ReceivedLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(_received[self.name].content, self.path, "exec", dont_inherit=True)

    def get_source(self, fullname: str) -> str:
        return decode_source(_received[self.name].content)


class _ReceivedFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if source := _received.get(name):
            return spec_from_file_location(
                name, source.path, loader=_ReceivedLoader(name, source.path)
            )
        if any(module.startswith(f"{name}.") for module in _received):  # has no __init__.py
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        return None


def become_worker() -> None:
    """From now on, imports run what `receive` is given, whatever is on the disk by then."""
    sys.meta_path.insert(0, _ReceivedFinder)


def receive(sent: Iterable[Source]) -> None:
    """Does nothing outside a worker, where the files are the user's own."""
    if _ReceivedFinder in sys.meta_path:
        for source in sent:
            if source.path.endswith(".py"):
                _received.setdefault(source.module, source)
            elif str(source.root) not in sys.path:  # compiled, so it can only be loaded in place
                sys.path.append(str(source.root))
