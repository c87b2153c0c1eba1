"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import socket
import stat
import uuid
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import psutil

from bench.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd

_NEGATIVE_NUMBER = r"-\d+(\.\d+)?(e[-+]?\d+)?"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def write(path: Path, content: str | bytes) -> None:
    """Replace `path` in one step, making its folder if need be."""
    with _whole(path, os.replace) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def new_file(path: Path) -> AbstractContextManager[BinaryIO]:
    """A file to write in parts. It gets its name at the end, and never takes another file's."""
    if os.path.lexists(path):
        raise _taken(path)
    _remove_abandoned(path.parent)
    return _whole(path, _name_if_free)


@contextmanager
def _whole(path: Path, give_name: Callable[[Path, Path], None]) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{_machine()}-{os.getpid()}-{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                mode = (path if path.is_file() else partial).stat().st_mode
                _set_mode(partial, 0o600)  # it is hidden, so nobody would think to protect it
                yield file
                file.flush()
                os.fsync(file.fileno())
            _set_mode(partial, mode)
            give_name(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error


def _set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # some file systems have no modes
        path.chmod(stat.S_IMODE(mode))


def _machine() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _remove_abandoned(folder: Path) -> None:
    """The unfinished files of this machine's processes that were killed outright."""
    with suppress(OSError):
        for partial in folder.glob(f".{_machine()}-*-*.partial"):
            writer = partial.name.split("-")[1]
            if writer.isdecimal() and not psutil.pid_exists(int(writer)):
                partial.unlink(missing_ok=True)


def _name_if_free(partial: Path, path: Path) -> None:
    try:
        try:
            path.hardlink_to(partial)
        except OSError:
            # Some file systems have no links. Only one process can create the name there too.
            path.touch(exist_ok=False)
            partial.replace(path)
    except FileExistsError:
        raise _taken(path) from None


def _taken(path: Path) -> UsageError:
    return UsageError(f"{path} exists, and is never overwritten; choose another --out")


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=1, default=str, ensure_ascii=False) + "\n")


def csv_text(frame: "pd.DataFrame") -> str:
    return str(guarded(frame).to_csv(index=False, lineterminator="\n"))


def guarded(frame: "pd.DataFrame", mixed: Collection[str] = ()) -> "pd.DataFrame":
    """For CSV in which text stays text: what a spreadsheet would run gets a leading apostrophe.

    mixed: columns of text that also hold numbers. A negative number there is left as it is.
    """

    def guard(value: Any) -> Any:
        risky = isinstance(value, str) and value.startswith(_FORMULA_STARTS)
        return f"'{value}" if risky else value

    safe = frame.copy()
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind in "biuf":
            continue
        cells = frame.iloc[:, index]
        if dtype.name not in ("str", "string"):
            safe.isetitem(index, cells.map(guard))
            continue
        risky = cells.str.startswith(_FORMULA_STARTS, na=False)
        if cells.name in mixed:
            risky &= ~cells.str.fullmatch(_NEGATIVE_NUMBER, na=False)
        if risky.any():
            safe.isetitem(index, cells.mask(risky, "'" + cells))
    return safe.rename(columns=guard)


def refuse_used(folder: Path, *names: str) -> None:
    for name in names:
        if os.path.lexists(folder / name):
            raise UsageError(f"{folder} already holds a run ({name}); choose another --out")


def new_folder(out: Path | None, *holds: str) -> Path:
    """Make `out`, or a new dated folder under runs/. Refuses one that has any of `holds`."""
    try:
        if out is not None:
            refuse_used(out, *holds)
            out.mkdir(parents=True, exist_ok=True)
            return out
        stamp = datetime.now().strftime("%Y-%m-%d-%H%M%S")
        for attempt in count(1):
            folder = Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}")
            folder.parent.mkdir(exist_ok=True)
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            break
    except OSError as error:
        raise UsageError(f"cannot make the folder {out or 'runs'}: {error.strerror}") from error
    return folder
