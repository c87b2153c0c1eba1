"""The import rules. Plugins import the core and themselves, and the core imports no plugin.

Inside the core, a room imports only those before it in `ROOMS`.
"""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

import bench

ROOT = Path(__file__).parents[1]
PLUGINS = ("methods", "tasks", "reports")
ROOMS = (
    *("errors", "terminal", "core", "coalitions", "registry", "storage", "subjects", "shapley"),
    *("metrics", "ranking", "workers", "running", "explaining", "api", "cli"),
    *("__init__", "__main__"),
)
# `results.explainer()` is public, and makes an Explainer.
ALLOWED = {"bench/ranking/results.py": ["bench.explaining.picked"]}


def imports(source, package):
    """Each imported name in full, and whether it is written relatively.

    `package` is the installed name of the package that the source is in.
    """
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{base}.{alias.name}", node.level > 0) for alias in node.names)


def breaches(source, package):
    home = [*package.split("."), ""][1]
    found = []
    for name, relative in imports(source, package):
        top, second = [*name.split("."), ""][:2]
        plugin = top == "bench" and second in PLUGINS
        draws = top == "matplotlib" and home != "reports"
        if top in PLUGINS or draws or (plugin and not (relative and second == home)):
            found.append(name)
    return found


def reached_otherwise(source):
    """What it names without an import: `bench.run`, or an address such as "bench.api:run"."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "bench":
            yield f"bench.{node.attr}"
        elif isinstance(node, ast.Constant) and re.fullmatch(r"bench[\w.]+:\w+", str(node.value)):
            yield node.value.partition(":")[0]


def from_later_rooms(source, package, room):
    later = ROOMS[ROOMS.index(room) + 1 :]
    found = []
    for name in [*(name for name, _ in imports(source, package)), *reached_otherwise(source)]:
        top, second = [*name.split("."), ""][:2]
        home = bench._HOME.get(second, second)  # of a public name such as bench.run
        if top == "bench" and home.partition(".")[0] in later:
            found.append(name)
    return found


def sources(*folders):
    """Each file's path from the root, its text, and its package's installed name."""
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert len(paths) > 50
    for path in paths:
        package = ".".join(path.parent.relative_to(ROOT).parts)
        package = package if package.startswith("bench") else f"bench.{package}"
        yield path.relative_to(ROOT), path.read_text(encoding="utf-8"), package


def test_the_core_and_its_plugins_keep_apart():
    for path, source, package in sources("bench", *PLUGINS):
        assert breaches(source, package) == [], path


def test_imports_between_rooms_run_one_way():
    found = {}
    for path, source, package in sources("bench"):
        room = path.with_suffix("").parts[1]
        assert room in ROOMS, f"give bench/{room} its place in ROOMS"
        if names := from_later_rooms(source, package, room):
            found[path.as_posix()] = names
    assert found == ALLOWED


@pytest.mark.parametrize(
    "source",
    [
        "from bench.running.plan import Plan",
        "def f():\n from ..ranking import stats",
        "from .. import api",
        "from bench import Results",
        "import bench\nbench.run()",
        "by_name('bench.running.cells:run_cell')",
    ],
)
def test_a_later_room_is_seen(source):
    assert from_later_rooms(source, "bench.storage", "storage")
    assert not from_later_rooms(source, "bench.storage", "cli")


@pytest.mark.parametrize(
    ("source", "package"),
    [
        ("from . import reports", "bench"),
        ("import bench.tasks.auction", "bench.metrics"),
        ("def f():\n from bench.methods import control", "bench.tasks.auction"),
        ("from ...methods import control", "bench.tasks.auction"),
        ("import tasks.auction", "bench.tasks"),
        ("import matplotlib.pyplot", "bench.tasks.auction"),
    ],
)
def test_a_breach_is_seen(source, package):
    assert breaches(source, package)
