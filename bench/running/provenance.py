"""What a result depends on besides its coordinates: code, data, libraries and the machine."""

import hashlib
import platform
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

import bench
from bench.core.seeding import digest
from bench.registry import identity, sources
from bench.registry.entries import Bound, Method, Metric, Task
from bench.storage.records import Machine

_RESULT_PACKAGES = ("core", "methods", "metrics", "running", "shapley", "subjects", "tasks")
_NOT_IN_SCORES = ("examples", "export", "plan", "provenance", "shipping")  # that cells import
LIBRARIES = ("torch", "numpy", "scipy", "captum", "shap", "scikit-learn")


@cache
def versions() -> dict[str, str]:
    found = {"attribution-bench": bench.__version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


@cache
def machine(threads: int, device: str) -> Machine:
    name = _processor() if device == "cpu" else torch.cuda.get_device_name(device)
    return Machine(processor=name, threads=threads, device=device)


def _processor() -> str:
    if sys.platform == "darwin":  # where Python calls every Apple chip "arm"
        with suppress(OSError, subprocess.CalledProcessError):
            asking = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(asking, text=True).strip()
    with suppress(OSError, KeyError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        facts = {k.strip(): v.strip() for k, _, v in (x.partition(":") for x in first.split("\n"))}
        # Virtual machines give many generations one name, so the numbers are needed too.
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()


def named_files(bound: Bound[Any]) -> dict[str, Path]:
    """The options whose values name a file."""
    found = {}
    for name, value in bound.given.items():
        with suppress(OSError):
            if isinstance(value, str | Path) and Path(value).is_file():
                found[name] = Path(value)
    return found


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


@cache
def own_source() -> str:
    """A hash of the code that makes results, which can change while the version stays."""
    paths = sorted(Path(bench.__file__).parent.glob("*.py"))
    for name in _RESULT_PACKAGES:
        paths += sorted(Path(import_module(f"bench.{name}").__path__[0]).rglob("*.py"))
    # As text, so that a checkout with Windows line ends has the same hash.
    return digest([path.read_text(encoding="utf-8") for path in paths])


def changes(before: Mapping[str, Any], now: Mapping[str, Any], *, values: bool) -> list[str]:
    """What differs, in words; with the two values if they mean something to a reader."""
    return [
        f"{key} ({before.get(key, 'absent')} then, {now.get(key, 'absent')} now)" if values else key
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]
