import functools
import importlib
import importlib.metadata
import shutil
import sys
import time

import pytest
import torch

from bench.registry import identity, plugins, sources
from bench.registry.entries import METHODS

FILES = {
    "p.py": '''"""Two methods."""
import importlib
import bench
import patches
from top import A
from other_helper import C
from kit import part

B = 1
D = 1
TABLE = {}
TABLE["x"] = 1

def inner():
    return B

@bench.method("one")
def one(problem):
    from late import E
    return A + inner() + E + part.F + TABLE["x"] + importlib.import_module("named").G

@bench.method("two")
def two(problem):
    return C + D + 1

if __name__ == "__main__":
    print(1)
''',
    "top.py": "from deep import A",
    "deep.py": "A = 1",
    "late.py": "E = 1",
    "named.py": "G = 1",
    "patches.py": "H = 1",
    "kit/__init__.py": "I = 1",
    "kit/part.py": "from .sibling import F",
    "kit/sibling.py": "F = 1",
    "kit/unused.py": "J = 1",
    "other_helper.py": "C = 1",
    "unrelated.py": "K = 1",
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in FILES.items():
        (tmp_path / "home" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "home" / name).write_text(text)
    return tmp_path / "home"


def of(folder, function="one"):
    METHODS.entries.clear()
    return identity.of(getattr(plugins.import_file(folder / "p.py"), function))


def edit(path, old="1", new="2"):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "old", "matters"),
    [
        ("p.py", "B = 1", True),
        ("p.py", '"x"] = 1', True),
        ("deep.py", "1", True),
        ("late.py", "1", True),
        ("named.py", "1", True),
        ("patches.py", "1", True),
        ("kit/__init__.py", "1", True),
        ("kit/sibling.py", "1", True),
        ("p.py", "D = 1", False),
        ("p.py", "D + 1", False),
        ("p.py", "print(1)", False),
        ("other_helper.py", "1", False),
        ("kit/unused.py", "1", False),
        ("unrelated.py", "1", False),
    ],
)
def test_an_edit_counts_if_the_function_can_reach_it(home, file, old, matters):
    before = of(home)
    edit(home / file, old, old.replace("1", "2"))
    assert (of(home) != before) == matters


def test_a_new_method_leaves_the_others_in_its_file_alone(home):
    before = of(home)
    more = "import scipy\n@bench.method('three')\ndef three(problem): return scipy\n\nB = 1"
    edit(home / "p.py", "B = 1", more)
    assert of(home) == before
    assert of(home, "three")["library scipy"] == importlib.metadata.version("scipy")


def test_a_moved_folder_with_other_line_ends_is_the_same(home, tmp_path):
    before = of(home)
    moved = shutil.move(home, tmp_path / "moved")
    (moved / "deep.py").write_bytes(b"A = 1\r\n")
    assert of(moved) == before


def test_a_copied_folder_runs_its_own_helpers(home, tmp_path):
    before = of(home)
    copy = shutil.copytree(home, tmp_path / "copy")
    edit(copy / "deep.py")
    assert of(copy) != before
    assert plugins.import_file(copy / "p.py").A == 2


def test_a_computed_import_may_be_of_any_neighbour(home):
    edit(home / "p.py", '"named"', '"na" + "med"')
    before = of(home)
    edit(home / "named.py")
    assert of(home) != before


def test_a_module_edited_since_its_import_is_neither_its_old_self_nor_its_new(home):
    (home / "reloaded.py").write_text("def f(): return 1")
    sys.path.append(str(home))
    module = importlib.import_module("reloaded")
    old = identity.of(module.f)
    edit(home / "reloaded.py", "1", "22")
    between = identity.of(module.f)
    assert (
        len({str(found) for found in (old, between, identity.of(importlib.reload(module).f))}) == 3
    )


def test_also_when_the_edit_came_before_anyone_asked(home, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    (home / "unseen.py").write_text("def f(): return 1")
    sys.path.append(str(home))
    module = importlib.import_module("unseen")
    time.sleep(0.05)
    edit(home / "unseen.py", "1", "22")
    assert identity.of(module.f) != identity.of(importlib.reload(module).f)


NOTEBOOK = """
import functools, threading, torch
SCALE, SIZES, WEIGHTS, LOCK, calls, unused = 1, {"a": [1]}, torch.ones(1), threading.Lock(), 1, 1
class Helper:
    @property
    def value(self): return 1
@functools.cache
def inner(x, shift=1): return x + shift
def f():
    global calls
    calls += 1
    import late
    return SCALE, SIZES, WEIGHTS, LOCK, Helper().value, inner(0)
"""


def in_notebook(text):
    namespace = {"__name__": "__main__"}
    exec(compile(text, "<cell>", "exec"), namespace)
    return identity.of(namespace["f"])


@pytest.mark.parametrize("old", ["= 1, {", "[1]", "ones(1)", "return 1", "shift=1"])
def test_a_notebooks_function_is_its_code_and_the_values_that_it_uses(old):
    assert in_notebook(NOTEBOOK) != in_notebook(NOTEBOOK.replace(old, old.replace("1", "2")))


def test_but_not_its_place_its_own_counter_or_other_values(home):
    sys.path.append(str(home))
    before = in_notebook(NOTEBOOK)
    assert in_notebook("\n\n" + NOTEBOOK.replace("1, 1\n", "5, 5\n")) == before
    edit(home / "late.py")
    assert in_notebook(NOTEBOOK) != before


def test_closures_and_partials_of_one_function_differ():
    def scaled(factor):
        return lambda x: factor * x

    made = [scaled(1), scaled(2), scaled(torch.ones(1)), scaled(torch.zeros(1))]
    made += [functools.partial(scaled, 1), functools.partial(scaled, 2)]
    assert len({str(identity.of(function)) for function in made}) == len(made)
    assert identity.of(scaled(1)) == identity.of(made[0])


def test_libraries_are_told_from_pythons_own_modules_and_from_the_users(home):
    sys.path.append(str(home))
    assert sources.library("sklearn.tree") == importlib.metadata.version("scikit-learn")
    assert [sources.library(name) for name in ("json", "math", "sys", "deep")] == ["", "", "", None]
