import sys

import pytest
import torch

import bench
from bench.registry import plugins
from bench.registry.entries import METHODS
from bench.workers.pools import parallel_map

SOURCE = "import bench\n@bench.method({name!r})\ndef {function}(problem): return {body}\n"


def source(name="mine", function="mine", body="problem.inputs"):
    return SOURCE.format(name=name, function=function, body=body)


def test_two_files_of_one_name_both_load(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "methods.py").write_text(source(name))
        plugins.load([tmp_path / name / "methods.py"] * 2)
    assert {"first", "second"} <= set(METHODS.all())


def test_an_edited_file_is_loaded_anew(tmp_path):
    for factor in (2, 3):
        (tmp_path / "p.py").write_text(source(body=f"{factor} * problem.inputs"))
        plugins.load([tmp_path / "p.py"])
        assert bench.explain(lambda x: x.sum(1), torch.ones(1, 1), "mine").item() == factor


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (source("ig"), "'ig' is already registered by attribution-bench"),
        (source() + source(function="other"), "'mine' is already registered"),
        (source() + source(), "'mine' is already registered"),
        (source("all"), "reserved"),
        (source("a,b"), "bracket or comma"),
        ("import bench\n@bench.method\ndef f(problem): pass", r'@bench.method\("a-name"\)'),
        ("import bench\nbench.method('x', needs='gradient')", "did you mean 'gradients'"),
        ("\n\nimport absent_module", r"No module named 'absent_module' \(p.py, line 3\)"),
        ("def f(:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_broken_plugin_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "p.py").write_text(text)
    with pytest.raises(bench.UsageError, match=message):
        plugins.load([tmp_path / "p.py"])


def test_a_notebook_cell_may_run_again():
    namespace = {"__name__": "__main__"}
    for count, body in enumerate(("problem.inputs", "-problem.inputs")):
        exec(compile("\n" * count + source(body=body), f"cell{count}.py", "exec"), namespace)
    assert bench.explain(lambda x: x.sum(1), torch.ones(1, 1), "mine").item() == -1


def test_an_installed_plugin_is_found_by_its_entry_point(tmp_path, start):
    (tmp_path / "their_plugin.py").write_text(source("theirs"))
    info = tmp_path / "their_plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: their-plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[bench.plugins]\ntheirs = their_plugin\n")
    assert "theirs" in start("-m", "bench", "list", "methods").communicate()[0]


def test_a_plugin_and_its_neighbours_load_where_their_files_are_not(tmp_path, monkeypatch):
    home = tmp_path / "home"
    (home / "bare").mkdir(parents=True)
    (home / "toy_neighbour.py").write_text("FACTOR = 5")
    (home / "bare" / "late.py").write_text("SHIFT = 2")
    body = "FACTOR + __import__('bare.late').late.SHIFT"
    (home / "p.py").write_text(source(body=body) + "from toy_neighbour import FACTOR")
    monkeypatch.setattr(sys, "path", list(sys.path))
    plugins.load([home / "p.py"])
    home.rename(tmp_path / "gone")

    def run_by_name(name):
        return plugins.by_name("bench.registry.entries:METHODS")[name].function(None)

    assert dict(parallel_map(run_by_name, ["mine"], jobs=1)) == {0: 7}
