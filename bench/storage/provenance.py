"""What every result of a run depends on: our source, the libraries and the machine."""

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
from bench.registry.entries import Bound

from .records import Machine

_RESULT_PACKAGES = ("core", "methods", "metrics", "running", "shapley", "subjects", "tasks")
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
