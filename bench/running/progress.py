"""Progress on standard error: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

LOG_INTERVAL = 2.0  # seconds between plain lines


class Advance(Protocol):
    def __call__(self, steps: int = 1, note: str = "") -> None: ...


@contextmanager
def progress(title: str, total: int, *, done: int = 0, quiet: bool = False) -> Iterator[Advance]:
    """Yields `advance(steps=1, note="")`. `done` steps were finished before, by an earlier run."""
    if quiet:
        yield lambda steps=1, note="": None
    elif sys.stderr.isatty():
        with _bar(title, total, done) as advance:
            yield advance
    else:
        yield _lines(title, total, done)


@contextmanager
def _bar(title: str, total: int, done: int) -> Iterator[Advance]:
    from rich import progress as rich
    from rich.console import Console
    from rich.table import Column

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(bar_width=24),
        rich.MofNCompleteColumn(),
        rich.TimeRemainingColumn(),
        rich.TextColumn(
            "left  {task.fields[note]}", markup=False, table_column=Column(no_wrap=True, ratio=1)
        ),
    )
    with rich.Progress(
        *columns,
        console=Console(file=sys.stderr),
        transient=True,
        expand=True,
        redirect_stdout=False,
        redirect_stderr=False,
        refresh_per_second=4,
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task(title, total=total, completed=done, note="")
        yield lambda steps=1, note="": bar.update(task, advance=steps, note=note)


def _lines(title: str, total: int, before: int) -> Advance:
    start = time.monotonic()
    done, shown = before, start - LOG_INTERVAL

    def advance(steps: int = 1, note: str = "") -> None:
        nonlocal done, shown
        done += steps
        now = time.monotonic()
        if done >= total or now - shown >= LOG_INTERVAL:
            shown = now
            left = (now - start) * (total - done) / max(done - before, 1)
            line = f"{title} {done}/{total}, {now - start:.0f} s, about {left:.0f} s left  {note}"
            print(line.rstrip(), file=sys.stderr, flush=True)

    return advance
