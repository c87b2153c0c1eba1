"""The identity of code: what merging, resuming and the cache all compare.

It is a hash for each file that a function depends on, and a version for each library. Files are
named from the folder that they are imported from, so that moving the folder changes nothing. A
function from a notebook or the main script has no file that is its alone, so its instructions and
the values that it uses are hashed in place of one.
"""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from bench.core.seeding import content_digest, digest

from . import outline, sources
from .sources import Source, top

# Neither these packages of ours nor these libraries have a part in any number.
_OUR_PLUMBING = {"api", "cli", "errors", "ranking", "registry", "reports", "running", "storage"}
_PLUMBING = {
    *("cloudpickle", "cyclopts", "filelock", "matplotlib", "platformdirs", "psutil", "pydantic"),
    *(
        "pydantic_core",
        "rich",
        "safetensors",
        "tabulate",
        "threadpoolctl",
        "tqdm",
        "typing_extensions",
    ),
}
_CONSTANTS = (bool, int, float, complex, str, range, type(None), type(...))
_CLASS_BOOKKEEPING = {"__firstlineno__", "__slotnames__", "__doc__", "_abc_impl"}


def of(*functions: Any, files: Iterable[Path] = (), state: bool = True) -> dict[str, str]:
    """Hashes by "file NAME" and versions by "library NAME", for `functions` and whole `files`.

    state: also count the objects that the functions hold on to, and not only code and constants.
    """
    tracer = _Tracer(state, {top(f.__module__ or "") for f in functions if inspect.isfunction(f)})
    held = [tracer.describe(function) for function in functions]
    for path in files:
        with _importable(path.absolute().parent):
            tracer.add_file(sources.of_file(path), None)
    parts = {"code and values": digest(held)[:16]} if functions else {}
    return parts | tracer.parts()


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    """A file that is not running now would find its neighbours if it were."""
    added = str(folder) not in sys.path and not (folder / "__init__.py").exists()
    if added:
        sys.path.append(str(folder))
    try:
        yield
    finally:
        if added:
            sys.path.remove(str(folder))


class _Tracer:
    """Follows values to the code behind them. `packages` are followed even if installed."""

    def __init__(self, state: bool, packages: set[str]) -> None:
        self.state = state
        self.packages = packages
        self.files: dict[Source, set[int] | None] = {}  # its functions' first lines; None for all
        self.libraries: dict[str, str] = {}
        self.modules: set[str] = set()
        self.seen: dict[int, tuple[int, Any]] = {}  # the value is kept, so that its id stays taken

    def parts(self) -> dict[str, str]:
        hashes: dict[str, list[str]] = {}
        for source in self.files:
            texts = [statement.text for statement in self._statements(source)]
            # Edited since its import: the old file runs here, and the new one anywhere else.
            if (running := sources.as_imported(source)) != source:
                texts += [running.content, source.content]
            name = source.module if top(source.module) == "bench" else source.name
            content = hashlib.sha256(b"\0".join(texts)).hexdigest()
            hashes.setdefault(f"file {name}", []).append(content[:16])
        found = {name: ",".join(sorted(each)) for name, each in hashes.items()}
        return dict(sorted((found | self.libraries).items()))

    def _statements(self, source: Source) -> tuple[outline.Statement, ...]:
        lines = self.files[source]
        return source.statements if lines is None else outline.needed(source.content, lines)

    def add_file(self, source: Source, line: int | None) -> None:
        lines = self.files.get(source, set())
        if lines is None or line in lines:
            return
        self.files[source] = None if line is None else lines | {line}
        for module in sources.imports(source, self._statements(source)):
            self._add_module(module)

    def _add_module(self, module: str) -> None:
        if module not in self.modules:
            self.modules.add(module)
            if not self._is_fixed(module) and (source := sources.find(module)):
                self.add_file(source, None)

    def _is_fixed(self, module: str) -> bool:
        """Whether it is a library, whose version is then noted, or else has no part in results."""
        package, _, below = module.partition(".")
        if package == "bench":
            return not below or top(below) in _OUR_PLUMBING
        if package in _PLUMBING:
            return True
        installed = None if package == "__main__" else sources.library(module)
        if installed is None or (installed and package in self.packages):
            return False
        if installed:
            self.libraries[f"library {package}"] = installed
        return True

    def describe(self, value: Any) -> Any:
        """JSON-like, and the same in any process. Files are noted on the way."""
        if type(value) in _CONSTANTS:
            return repr(value)
        if type(value) is bytes:
            return hashlib.sha256(value).hexdigest()
        if type(value) is tuple:
            return [self.describe(item) for item in value]
        if id(value) in self.seen:
            return f"as number {self.seen[id(value)][0]}"
        self.seen[id(value)] = len(self.seen), value
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if inspect.ismethod(value):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, property):
            return self.describe((value.fget, value.fset))
        return self._object(value)

    def _module(self, module: ModuleType) -> str:
        for name in sources.absolute([module.__name__], ""):
            self._add_module(name)
        # `import a.b` binds only `a`, and only what has been imported shows that `b` is used.
        if top(module.__name__) != "bench" and not self._is_fixed(module.__name__):
            for name in [name for name in sys.modules if name.startswith(f"{module.__name__}.")]:
                self._add_module(name)
        return module.__name__

    def _function(self, function: FunctionType) -> Any:
        code, module = function.__code__, function.__globals__.get("__name__") or "__main__"
        held = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                if self.state or callable(cell.cell_contents):
                    held.append(self.describe(cell.cell_contents))
        if self._is_fixed(module):
            return module, function.__qualname__, held
        if self.state:
            held.append(self.describe((function.__defaults__, function.__kwdefaults__)))
        source = None if module == "__main__" else sources.find(module)
        if source is not None and source.path == code.co_filename:
            self.add_file(source, code.co_firstlineno)
            return function.__qualname__, held
        for name in sources.imports_in_code(code, function.__globals__.get("__package__")):
            self._add_module(name)
        used = [name for name in _globals_read(code) if name in function.__globals__]
        values = [self.describe(function.__globals__[name]) for name in used]
        return [_instructions(part) for part in sources.nested_code(code)], values, held

    def _class(self, kind: type) -> Any:
        module = str(kind.__module__)
        if self._is_fixed(module) or (module != "__main__" and sources.find(module)):
            self._add_module(module)
            return kind.__qualname__
        members = {
            k: v for k, v in vars(kind).items() if k not in _CLASS_BOOKKEEPING | {"__module__"}
        }
        return kind.__qualname__, self.describe((kind.__bases__, *sorted(members.items())))

    def _object(self, value: Any) -> Any:
        kind = self.describe(type(value))
        if callable(value) or isinstance(value, classmethod):
            # The function inside a cache, a compiler's wrapper or a partial.
            inner = getattr(value, "__wrapped__", None) or getattr(value, "func", None)
            if inner is not None and (hasattr(value, "__wrapped__") or not self.state):
                return kind, self.describe(inner)
        if not self.state:
            return kind
        if isinstance(value, Tensor):
            return str(value.dtype), tuple(value.shape), content_digest([value])
        if isinstance(value, set | frozenset):
            return sorted(digest(self.describe(item)) for item in sorted(value, key=repr))
        if type(value) is list:
            return kind, self.describe(tuple(value))
        if type(value) is dict:
            return kind, self.describe(tuple(value.items()))
        try:
            pickled = value.__reduce_ex__(4)
            parts = [pickled] if isinstance(pickled, str) else pickled
            return kind, self.describe(
                tuple(tuple(p) if isinstance(p, Iterator) else p for p in parts)
            )
        except Exception:  # such as a lock or an open file, which only its type can stand for
            return kind


def _globals_read(code: CodeType) -> list[str]:
    """Without those that it sets itself, such as a count of its calls."""
    steps = [step for part in sources.nested_code(code) for step in dis.get_instructions(part)]
    read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return sorted(read - {step.argval for step in steps if step.opname == "STORE_GLOBAL"})


def _instructions(code: CodeType) -> Any:
    """What the code does, without where it stands."""
    constants = [
        sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)
        for constant in code.co_consts
        if not isinstance(constant, CodeType)
    ]
    return code.co_code.hex(), code.co_names, constants
