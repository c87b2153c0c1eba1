"""Progress on standard error: a bar on a terminal, plain lines in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

LOG_INTERVAL = 2.0  # seconds between plain lines, at least
LOG_SILENCE = 10.0  # and at most
BAR_INTERVAL = 1.0  # seconds between two counts of the model's rows


class Advance(Protocol):
    def __call__(self, steps: int = 1, note: str = "") -> None: ...


@contextmanager
def progress(
    title: str,
    total: int,
    *,
    done: int = 0,
    quiet: bool = False,
    rows: Callable[[], int] = lambda: 0,
) -> Iterator[Advance]:
    """Yields `advance(steps=1, note="")`.

    done: steps that were finished before, by an earlier run.
    rows: counts the model rows evaluated so far, which move the display within a long step.
    """
    if quiet:
        yield lambda steps=1, note="": None
    else:
        with (_bar if sys.stderr.isatty() else _lines)(title, total, done, rows) as advance:
            yield advance


@contextmanager
def _every(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    """On a thread of its own, since the caller's may be running a cell."""
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _counted(rows: int) -> str:
    return f", {rows:,} model rows" if rows else ""


@contextmanager
def _bar(title: str, total: int, done: int, rows: Callable[[], int]) -> Iterator[Advance]:
    from rich import progress as rich
    from rich.console import Console
    from rich.table import Column

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(bar_width=24),
        rich.MofNCompleteColumn(),
        rich.TimeRemainingColumn(),
        rich.TextColumn(
            "left{task.fields[rows]}  {task.fields[note]}",
            markup=False,
            table_column=Column(no_wrap=True, ratio=1),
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
        task = bar.add_task(title, total=total, completed=done, note="", rows="")
        with _every(BAR_INTERVAL, lambda: bar.update(task, rows=_counted(rows()))):
            yield lambda steps=1, note="": bar.update(task, advance=steps, note=note)


@contextmanager
def _lines(title: str, total: int, before: int, rows: Callable[[], int]) -> Iterator[Advance]:
    start, log = time.monotonic(), sys.stderr  # a cell in this process redirects sys.stderr
    done, shown = before, start - LOG_INTERVAL

    def show(ending: str) -> None:
        nonlocal shown
        shown = time.monotonic()
        log.write(f"{title} {done}/{total}, {shown - start:.0f} s{ending}".rstrip() + "\n")
        log.flush()

    def advance(steps: int = 1, note: str = "") -> None:
        nonlocal done
        done += steps
        now = time.monotonic()
        if done >= total or now - shown >= LOG_INTERVAL:
            left = (now - start) * (total - done) / max(done - before, 1)
            show(f", about {left:.0f} s left  {note}")

    def break_silence() -> None:
        if time.monotonic() - shown >= LOG_SILENCE:
            show(_counted(rows()))

    with _every(LOG_SILENCE / 10, break_silence):
        yield advance
