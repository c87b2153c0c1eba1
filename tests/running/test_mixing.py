"""Results of different code stay apart: in a merge, on resuming and in the cache."""

import shutil
import sys

import pytest
import torch

import bench
from bench.registry import plugins, sources
from bench.registry.entries import METHODS, TASKS, Bound
from bench.running.fingerprints import _behind_every_cell, fingerprint
from bench.running.study import Study
from bench.subjects.options import Options

PLUGIN = """
import torch
import bench
from bench.running.fingerprints import _behind_every_cell, fingerprint
from early import EARLY
FACTOR = 1

@bench.task("line", metrics="local_accuracy", seeds=1)
def line(seed):
    yield bench.Case("f", bench.Problem(lambda x: x.sum(1), torch.ones(4, 2)))

@bench.method("mine")
def mine(problem):
    from late import LATE
    return FACTOR * EARLY * LATE * problem.inputs
"""
EDITS = [("p.py", "FACTOR = 1"), ("early.py", "EARLY = 1"), ("late.py", "LATE = 1")]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "home").mkdir()
    for name, text in {**dict(EDITS), "p.py": PLUGIN}.items():
        (tmp_path / "home" / name).write_text(text)
    return tmp_path / "home"


def edit(path, line):
    path.write_text(path.read_text().replace(line, line.replace("1", "3")))


def run(out, methods="mine", plugin="p.py", jobs=0):
    return bench.run("line", methods, plugins=plugin, out=out, jobs=jobs, quiet=True)


@pytest.mark.parametrize(("file", "line"), EDITS)
def test_an_edit_gives_two_rows_of_one_table(home, monkeypatch, file, line):
    monkeypatch.chdir(home)
    run("a")
    edit(home / file, line)
    run("b")
    board = bench.load("a", "b").leaderboard().set_index("method")
    assert set(board.task) == {"line"}
    assert board.local_accuracy[["mine", "mine (run 2)"]].tolist() == [0, 4]
    assert "random (run 2)" not in board.index


@pytest.mark.parametrize(("file", "line"), EDITS)
def test_a_moved_run_resumes_until_it_is_edited(home, tmp_path, monkeypatch, file, line):
    monkeypatch.chdir(home)
    run("a")
    monkeypatch.chdir(tmp_path)
    monkeypatch.chdir(shutil.move(home, tmp_path / "moved"))
    del METHODS.entries["mine"], TASKS.entries["line"]
    assert bench.resume("a", jobs=0, quiet=True).failed == 0
    edit(tmp_path / "moved" / file, line)
    with pytest.raises(bench.UsageError, match=f"have changed: file {file}, of mine\\."):
        bench.resume("a", jobs=0, quiet=True)


def test_workers_run_the_code_that_was_recorded_whatever_is_edited_meanwhile(home, monkeypatch):
    monkeypatch.chdir(home)
    vandal = "    open('late.py', 'w').write('LATE = 100')\n    yield"
    (home / "p.py").write_text(PLUGIN.replace("    yield", vandal))
    assert run("a", jobs=1).leaderboard().set_index("method").local_accuracy["mine"] == 0


def test_two_plugins_cannot_take_each_others_helper(home, tmp_path):
    other = shutil.copytree(home, tmp_path / "other")
    (other / "p.py").write_text("import early")
    edit(other / "early.py", "EARLY = 1")
    with pytest.raises(bench.UsageError, match="different modules named early"):
        plugins.load([home / "p.py", other / "p.py"])


def fingerprints():
    return {name: fingerprint(Bound(METHODS[name])) for name in ("deeplift", "random")}


def changed(before):
    return {name for name, now in fingerprints().items() if now != before[name]}


@pytest.fixture
def fresh_process():
    yield _behind_every_cell.cache_clear
    _behind_every_cell.cache_clear()


@pytest.mark.parametrize(
    ("library", "expected"),
    [("captum", {"deeplift"}), ("torch", {"deeplift", "random"}), ("shap", set())],
)
def test_another_version_parts_the_methods_that_use_it(
    monkeypatch, fresh_process, library, expected
):
    before, real = fingerprints(), sources.library
    monkeypatch.setattr(
        sources, "library", lambda m: "0.1" if sources.top(m) == library else real(m)
    )
    fresh_process()
    assert changed(before) == expected


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("bench.methods._captum.explainers", {"deeplift"}),
        ("bench.core.problem", {"deeplift", "random"}),
        ("bench.running.metric_calls", {"deeplift", "random"}),
        ("bench.running.progress", set()),
        ("bench.methods.lime", set()),
    ],
)
def test_another_release_parts_the_methods_whose_code_differs(
    monkeypatch, fresh_process, module, expected
):
    before, real = fingerprints(), sources.find(module)
    released = sources.Source(module, real.path, real.content + b"\nprint()")
    monkeypatch.setitem(sources._received, module, released)
    fresh_process()
    assert changed(before) == expected


@pytest.mark.parametrize("listed", ["[__file__]", "[]"])
@pytest.mark.parametrize(("file", "line"), EDITS)
def test_the_cache_is_rebuilt_after_an_edit(home, listed, file, line):
    (home / "p.py").write_text(
        "import torch, bench, early\n"
        "FACTOR = 1\n"
        "def build():\n"
        "    import late\n"
        "    return {'x': torch.tensor(FACTOR * early.EARLY * late.LATE)}\n"
        f"def get(): return bench.cached('edited', 0, build, sources={listed})['x']\n"
    )
    assert plugins.import_file(home / "p.py").get() == 1
    edit(home / file, line)
    assert plugins.import_file(home / "p.py").get() == 3


def test_the_cache_sees_a_file_change_under_a_live_process(tmp_path):
    def get():
        def build():
            return {"x": torch.tensor(int((tmp_path / "n.txt").read_text()))}

        return bench.cached("live", 0, build, sources=[tmp_path / "n.txt"])["x"]

    for number in (1, 2):
        (tmp_path / "n.txt").write_text(str(number))
        assert get() == number


def test_a_models_late_import_is_part_of_its_source(home, monkeypatch):
    monkeypatch.chdir(home)
    (home / "m.py").write_text("def f(x):\n    import late\n    return x.sum(1)")

    def source():
        found = Study.of("m.py:f", torch.eye(2), Options(baseline="zero"))
        return found.tasks(2)[0].entry.fingerprint["model source"]

    before = source()
    edit(home / "early.py", "EARLY = 1")
    assert source() == before
    edit(home / "late.py", "LATE = 1")
    assert source() != before
