"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import uuid
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def write(path: Path, content: str | bytes) -> None:
    """Replace `path` in one step, making its folder if need be."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=1, default=str, ensure_ascii=False) + "\n")


def csv_text(frame: "pd.DataFrame") -> str:
    """CSV in which text stays text: what a spreadsheet would run gets a leading apostrophe."""

    def guard(value: Any) -> Any:
        risky = isinstance(value, str) and value.startswith(_FORMULA_STARTS)
        return f"'{value}" if risky else value

    safe = frame.copy()
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biuf":
            safe.isetitem(index, frame.iloc[:, index].map(guard))
    return str(safe.rename(columns=guard).to_csv(index=False, lineterminator="\n"))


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
