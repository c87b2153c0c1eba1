"""The model and the data file of the command `explain`, on the same reference as `run` takes."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from loky import cpu_count

from bench.core.threads import pinned
from bench.errors import UsageError
from bench.registry import plugins
from bench.registry.entries import METHODS, Bound, Method
from bench.registry.specs import resolve
from bench.subjects import kinds
from bench.subjects.files.sample import Sample, draw
from bench.subjects.models import loading
from bench.subjects.options import Options
from bench.subjects.subject import Subject

from . import subjects


@dataclass(frozen=True)
class OpenedFile:
    """A model, set up on a sample of a file. notes: what reading that left out or assumed."""

    loaded: loading.Loaded
    path: str
    kind: str
    sample: Sample
    options: Options
    subject: Subject
    notes: list[str]

    def chunks(self) -> Generator[tuple[int, Any], None, None]:
        """The whole file again: some rows, and the position of the first."""
        start = 0
        with kinds.open_data(self.kind, self.path, self.options) as source:
            for chunk in source.chunks():
                yield start, chunk
                start += chunk.shape[0]
        if start != self.sample.total:
            raise UsageError(f"{self.path} changed while it was being read")


def methods(specs: Sequence[str], plugin: Sequence[str]) -> list[Bound[Method]]:
    plugins.load(plugin)
    return resolve(METHODS, specs)


def opened(given: dict[str, Any], named: list[Bound[Method]]) -> OpenedFile:
    """Reads all of the file, so that a cell that cannot be read is refused before any work."""
    model, path = given.pop("model"), given.pop("data")
    if "," in given.get("baseline", "") and not kinds.is_file(given["baseline"]):
        raise UsageError("explain takes one baseline; run compares several")
    loaded = loading.load(model)
    options = loaded.completed(Options.of(given))
    kind = kinds.kind_of(loaded.model, path, options)
    with kinds.open_data(kind, path, options) as source:
        sample = draw(source, kinds.pool_size(options))
    options = kinds.read_references(kind, path, options)
    with pinned(1):  # so that the choice of the reference does not depend on the cores
        only = named[0] if len(named) == 1 else None
        subject = subjects.of_sample(kind, loaded.model, sample, options, only)
    options = replace(options, picks=subject.picks)
    return OpenedFile(loaded, path, kind, sample, options, subject, source.notes)


def cores(jobs: int | None) -> int:
    return int(cpu_count()) if jobs is None else max(1, min(jobs, 1024))


@contextmanager
def failures_named(where: str) -> Iterator[None]:
    """An error in a user's model or method becomes one line, as all of the command's errors are."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"explaining {where} failed: {plugins.cause(error)}") from error
