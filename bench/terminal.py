"""What the terminal and the operating system need of a command. It imports nothing heavy."""

import atexit
import gc
import io
import os
import re
import shlex
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

STARTED: ContextVar[float] = ContextVar("started")
"""The `time.time()` at which the command began, so that a time limit counts its imports too."""


def set_up() -> None:
    """For the command line, before it prints anything or imports torch."""
    for stream in (sys.stdout, sys.stderr):
        # Windows gives a pipe or a file its old code page, which has no arrows and few letters.
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    if sys.platform == "darwin":  # see `threads.usable`
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    atexit.register(gc.freeze)  # or Python takes torch apart object by object, for 0.3 s


@contextmanager
def quick_imports() -> Iterator[None]:
    """For our own processes: keep the garbage collector away from what is imported in here.

    Imports make many objects and little garbage. Collecting slows them by a quarter, and each later
    full collection would visit them all, and copy their pages in a forked worker.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def command_line(words: Iterable[str]) -> str:
    """The words, quoted for this platform's shell."""
    if sys.platform != "win32":
        return shlex.join(words)
    # cmd knows no single quotes, and PowerShell would read a comma or a bracket as its own.
    return " ".join(word if re.fullmatch(r"[\w.:\\/-]+", word) else _quoted(word) for word in words)


def flags(options: Mapping[str, Any]) -> list[str]:
    """Keywords of `bench.run` as the words of a command."""
    words = []
    for name, value in options.items():
        flag = "--plugin" if name == "plugins" else f"--{name.replace('_', '-')}"
        if name not in ("plugins", "drop", "as_text", "group") and isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        for item in value if isinstance(value, list | tuple) else [value]:
            words += [flag] if item is True else [flag, str(item)]
    return words


def run_command(options: Mapping[str, Any], objects: Sequence[str] = ()) -> str:
    """`run` with these keywords: a command line or, with arguments that are in memory, a call."""
    if not objects:
        return command_line(["python", "-m", "bench", "run", *flags(options)])
    given = [f"{name}={name}" for name in objects] + [f"{k}={v!r}" for k, v in options.items()]
    return f"bench.run({', '.join(given)})"


def _quoted(word: str) -> str:
    """Backslashes are doubled only before a quote, the closing one included."""
    return '"' + re.sub(r'(\\+)("|$)', r"\1\1\2", word).replace('"', '""') + '"'


@contextmanager
def signals_as_ctrl_c() -> Iterator[None]:
    """SIGTERM, and the SIGHUP of a terminal that closes.

    Not one that the program handles or ignores, as under nohup, nor off the main thread.
    """
    in_main = threading.current_thread() is threading.main_thread()
    known = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    taken = [number for number in known if in_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
