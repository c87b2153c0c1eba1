"""Methods, tasks and metrics as they are registered, and their three registries."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from bench.core.declarations import Returns, Takes
from bench.errors import UsageError, unknown

from .options import REQUIRED, Option, arguments, options_of, spell
from .plugins import load_builtins

if TYPE_CHECKING:
    from bench.core.case import Case, Reference

Passes = Callable[..., float]
"""(problem, a row's number of players, **options) -> what that row costs, in forward passes."""
YARDSTICK = "yardstick"
FAITHFULNESS = "faithfulness"
"""The metric that decides a verdict, unless the task names another."""


def always(*_: Any, **__: Any) -> bool:
    return True


def never(*_: Any, **__: Any) -> bool:
    return False


@dataclass(frozen=True)
class Entry:
    """A function that is registered under a name."""

    name: str
    function: Callable[..., Any]

    @cached_property
    def options(self) -> dict[str, Option]:
        return options_of(self.function)

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").strip().partition("\n")[0]

    @property
    def builtin(self) -> bool:
        return (getattr(self.function, "__module__", None) or "").startswith("bench.")


@dataclass(frozen=True)
class Method(Entry):
    """A registered method. `bench.method` describes the fields."""

    needs: tuple[str, ...] = ()
    returns: Returns = "contributions"
    procedure: str | None = None
    control: bool = False
    default: bool = False
    takes: Takes = "numbers"
    averages: bool = True
    passes: Passes | None = None
    suits: Callable[[Any], bool] = always
    reads_reference: Callable[..., bool] = always
    takes_population: Callable[..., bool] = never
    threaded: bool = False
    interactions: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Task(Entry):
    """A registered task. `bench.task` describes the fields, but for one.

    fingerprint: hashes of what the task depends on beyond its code and options, such as data.
    """

    metrics: tuple[str, ...] = ()
    extra_metrics: tuple[str, ...] = ()
    rank_by: str | None = None
    units: str = "cases"
    seeds: int = 3
    shared_units: bool = False
    methods: tuple[str, ...] = ()
    downloads: bool = False
    fingerprint: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Metric(Entry):
    """A registered metric. `bench.metric` describes the fields."""

    better: Literal["higher", "lower"] = "higher"
    needs: tuple[str, ...] = ()
    per_row: bool = False
    reduce: Literal["mean", "max", "sum"] = "mean"
    procedure: str | None = None
    reference: "Callable[[Case], Reference] | None" = None
    role: Literal["quality", "decides", "informs", "cost"] = "quality"
    error: bool = False
    takes: Takes = "numbers"
    passes: Passes | None = None
    shares: str | None = None

    @property
    def passes_each_method(self) -> bool:
        """Whether it takes passes of its own for each method, as a curve does."""
        return self.passes is not None and self.shares is None


E = TypeVar("E", bound=Entry)


@dataclass(frozen=True)
class Bound(Generic[E]):
    """An entry with values for some of its options. Calling it calls the entry's function."""

    entry: E
    given: Mapping[str, Any] = field(default_factory=dict)

    @property
    def resolved(self) -> dict[str, Any]:
        """Every option's value."""
        return {name: self.given.get(name, o.default) for name, o in self.entry.options.items()}

    @cached_property
    def label(self) -> str:
        """The name, plus any options that differ from the defaults."""
        changed = [
            f"{name}={spell(self.given[name])}"
            for name, option in self.entry.options.items()
            if name in self.given
            and (option.default is REQUIRED or self.given[name] != option.default)
        ]
        return f"{self.entry.name}[{','.join(changed)}]" if changed else self.entry.name

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return arguments(self.entry.function, self.entry.options, self.given)

    def __call__(self, *positional: Any) -> Any:
        return self.entry.function(*positional, **self.arguments)


class Registry(Generic[E]):
    """The entries of one kind, by name. Those of `package` load when any is first asked for."""

    def __init__(self, kind: str, package: str) -> None:
        self.kind = kind
        self.package = package
        self.entries: dict[str, E] = {}

    def add(self, entry: E) -> None:
        name = entry.name
        if not name.strip() or name != name.strip() or set(name) & set("[],\n\r\t"):
            raise UsageError(f"{self.kind} name {name!r} is empty or holds a bracket or comma")
        if name in ("all", YARDSTICK):
            raise UsageError(f"{self.kind} name {name!r} is reserved")
        old = self.entries.get(name) if entry.builtin else self.all().get(name)
        if old is not None and not _redefines(entry, old):
            raise UsageError(
                f"{self.kind} {name!r} is already registered by {_origin(old)}; choose another name"
            )
        self.entries[name] = entry

    def all(self) -> dict[str, E]:
        load_builtins(self.package)
        return self.entries

    def __getitem__(self, name: str) -> E:
        if name not in self.all():
            raise unknown(self.kind, name, self.entries)
        return self.entries[name]


def _origin(entry: Entry) -> str:
    code = getattr(entry.function, "__code__", None)
    return "attribution-bench" if entry.builtin or code is None else code.co_filename


def _redefines(new: Entry, old: Entry) -> bool:
    """Running a notebook's cell again, or reloading a module, replaces what it registered."""
    codes = [getattr(entry.function, "__code__", None) for entry in (new, old)]
    if codes[0] is None or codes[1] is None or new.function.__module__ != old.function.__module__:
        return False
    # Two definitions in one pass over a file share its globals and file name, but not a line.
    same_pass = (
        getattr(new.function, "__globals__", 0) is getattr(old.function, "__globals__", 1)
        and codes[0].co_filename == codes[1].co_filename
        and codes[0].co_firstlineno != codes[1].co_firstlineno
        and not codes[0].co_filename.startswith("<")
    )
    return codes[0].co_qualname == codes[1].co_qualname and not same_pass


METHODS = Registry[Method]("method", "bench.methods")
TASKS = Registry[Task]("task", "bench.tasks")
METRICS = Registry[Metric]("metric", "bench.metrics")
