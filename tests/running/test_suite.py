import pytest

import bench
from bench.running import suite

TEXT = """# größe
methods = ["exact"]
seeds = 1

[[run]]
tasks = "toy[rows=[20,30]]"

[[run]]
tasks = ["toy[rows=20]"]
methods = ["noisy", "exact"]
seeds = 2
"""


def test_a_suite_runs_each_cell_once(run_toy, tmp_path):
    (tmp_path / "inner.toml").write_text(TEXT, encoding="utf-8")
    (tmp_path / "outer.toml").write_text('include = ["inner.toml"]')
    cells = run_toy(None, None, suite=tmp_path / "outer.toml").cells
    assert cells.groupby("task").size().to_dict() == {"toy[rows=20]": 6, "toy[rows=30]": 2}


def test_a_suite_saved_on_windows_is_the_same(tmp_path):
    (tmp_path / "a.toml").write_text(TEXT, encoding="utf-8")
    windows = TEXT.replace("seeds", "Seeds")
    (tmp_path / "B.TOML").write_text(windows, encoding="utf-8-sig", newline="\r\n")
    assert suite.load(tmp_path / "B.TOML") == suite.load(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'tasks = "toy"\nmethod = "ig"', "did you mean 'methods'"),
        (b'methods = "ig"', "'tasks' is missing"),
        (b"tasks = [1]", "list of strings"),
        (b'tasks = "toy"\nseeds = true', "'seeds' must be"),
        (b'[run]\ntasks = "toy"', r"\[\[run\]\]"),
        (b"tasks = toy", "not valid TOML.*line 1"),
        (b'include = "s.toml"', "includes itself"),
        ('tasks = "toy"'.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_suite_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "s.toml").write_bytes(content)
    with pytest.raises(bench.UsageError, match=message):
        suite.load(tmp_path / "s.toml")
