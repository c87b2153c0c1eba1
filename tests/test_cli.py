import io
import json
import os

import pandas as pd
import pytest
import torch

import bench
from bench.cli import main


@pytest.fixture
def cli(capsys, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(line):
        status = main(line.replace("TOY", f"--plugin {toy} --tasks toy --jobs 0").split())
        return status, *capsys.readouterr()

    return call


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --tasks biddr", "did you mean 'bidder'"),
        ("run --methods ig[step=3]", "did you mean 'steps'"),
        ("run --methods ig[steps=3", "malformed spec"),
        ("run --metrics cosin", "did you mean 'cosine'"),
        ("run --plugin absent.py", "there is no file"),
        ("run --plugin absent_module", "No module named"),
        ("run --seeds 0", "at least 1"),
        ("run --seeds many", "many"),
        ("run --jobs -1", "--jobs"),
        ("run --timeout 0", "--timeout"),
        ("run --format yaml", "yaml"),
        ("run --method ig", "--method"),
        ("run --suite thesys", "did you mean 'thesis'"),
        ("run --suite thesis --tasks bidder", "does not go with"),
        ("run --model model.py:net", "--model needs --data"),
        ("run --resume nowhere", "holds no run"),
        ("run --resume nowhere --seeds 2", "takes no --seeds"),
        ("run TOY --out plugin/toy.py/run", "cannot make the folder"),
        ("report nowhere", "holds no run"),
        ("report", "at least one"),
        ("rnu", "run"),
        pytest.param(
            "run --device cuda",
            "needs a GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_bad_usage_gets_one_line_and_status_2_before_any_work(cli, tmp_path, line, message):
    status, out, err = cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "runs").exists()


def test_a_used_folder_is_refused_and_left_as_it_was(cli, tmp_path):
    def contents():
        return {p: p.read_bytes() for p in (tmp_path / "out").rglob("*") if p.is_file()}

    assert cli("run TOY --methods exact --out out")[0] == 0
    before = contents()
    status, _, err = cli("run TOY --methods noisy --out out")
    assert (status, contents()) == (2, before)
    assert "already holds a run" in err


def test_a_failed_cell_gives_status_1_and_only_results_reach_standard_output(cli):
    status, out, err = cli("run TOY --methods bad,exact --format json")
    assert status == 1
    assert json.loads(out)[0]["verdict"]["use"] == "exact"
    assert "Running 8/8" in err
    assert "\x1b" not in err
    assert "2 of 6 cells failed" in err


def test_report_prints_what_run_printed(cli):
    _, printed, _ = cli("run TOY --methods exact --out out --format csv")
    assert cli("report out --format csv")[:2] == (0, printed)
    assert pd.read_csv(io.StringIO(printed)).method.tolist() == ["exact", "random", "yardstick"]


def test_list_shows_plugins_with_their_options(cli, toy):
    status, out, _ = cli(f"list --plugin {toy}")
    assert status == 0
    for text in ("Right on a linear model.", "[pause=0.0, tag=0]", "higher is better", "thesis"):
        assert text in out
    assert max(map(len, out.splitlines())) <= 100


def test_the_cache_is_shown_and_cleared(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path))
    bench.cached("my-kind", 1, lambda: {"x": torch.ones(3)})
    assert "my-kind" in cli("cache")[1]
    assert "Cleared 1 entries" in cli("cache clear")[1]
    assert ": 0 entries" in cli("cache show")[1]
    assert (tmp_path / "plugin" / "toy.py").exists()


@pytest.mark.parametrize("arguments", ["--help", "--version", "run --help"])
def test_help_imports_no_heavy_library(start, arguments):
    out, imports = start("-X", "importtime", "-m", "bench", *arguments.split()).communicate()
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert out
    assert "cyclopts" in imported
    assert not imported & {"torch", "shap", "numpy", "pandas"}


def test_a_terminal_gets_a_bar_with_the_time_left(start, toy):
    ours, theirs = pytest.importorskip("pty", reason="Windows has none").openpty()
    line = f"-m bench run --plugin {toy} --tasks toy --methods exact[pause=0.2] --jobs 0"
    start(*line.split(), stderr=theirs, env={"TERM": "xterm", "COLUMNS": "100"})
    os.close(theirs)
    shown = b""
    while b"Report:" not in shown:
        shown += os.read(ours, 4096)
    os.close(ours)
    assert "━".encode() in shown
    assert b"0:00:0" in shown
