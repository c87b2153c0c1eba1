"""Hashes of the code and the files behind a task, a method or a metric."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from bench.core.seeding import digest
from bench.registry import identity, sources
from bench.registry.entries import Bound, Method, Metric, Task
from bench.storage.provenance import named_files

_NOT_IN_SCORES = ("examples", "export")  # of the modules that cells import


def fingerprint(bound: Bound[Any]) -> dict[str, str]:
    """What merging and resuming compare: the code behind an entry, and the files it is given."""
    entry = bound.entry
    found = {
        f"{name} file": hashlib.sha256(path.read_bytes()).hexdigest()
        for name, path in named_files(bound).items()
    }
    functions = [entry.function]
    if isinstance(entry, Metric) and entry.reference is not None:
        functions.append(entry.reference)
    # A built-in task that holds a user's model has hashed it already, in its own fingerprint.
    parts = identity.of(*functions, state=not entry.builtin)
    if isinstance(entry, Task):
        found |= entry.fingerprint
        # Its outputs are compared too, which shows whether another library made other cases.
        parts = {name: part for name, part in parts.items() if not name.startswith("library ")}
    # What every cell runs is counted once, with the method: two releases give two rows of a table.
    parts = {name: part for name, part in parts.items() if name not in _behind_every_cell()}
    if isinstance(entry, Method):
        parts |= _behind_every_cell()
    ours = {name: parts.pop(name) for name in list(parts) if name.startswith("file bench.")}
    return found | parts | {"the code of attribution-bench": digest(ours)[:16]}


@cache
def _behind_every_cell() -> dict[str, str]:
    here = Path(__file__).parent
    core = identity.of(files=sorted(here.with_name("core").glob("*.py")))
    running, waiting = {}, ["bench.running.cells"]
    while waiting:
        module = waiting.pop()
        package, _, name = module.rpartition(".")
        is_new = package == "bench.running" and name not in _NOT_IN_SCORES and name not in running
        if is_new and (source := sources.find(module)):
            running[name] = source.content.decode().splitlines()
            waiting += sources.imports(source, source.statements)
    return core | {"file bench.running": digest(running)}
