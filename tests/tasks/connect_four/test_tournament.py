import json

import pandas as pd
import pytest

import bench
from bench.cli import main
from bench.storage import figures
from bench.tasks.connect_four import commands, tournament

PLUGIN = """
import bench

@bench.method("=mine", returns="sensitivities")
def mine(problem):
    return problem.inputs
"""


def play(out, *options):
    return main(["tournament", "--games", "4", "--out", str(out), *options])


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr(figures, "write", lambda *_: None)


def test_a_tournament_writes_its_tables_and_pictures(tmp_path, capsys):
    assert play(tmp_path, "--methods", "input,gradient,random", "--jobs", "0") == 0
    assert "gradient" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "tournament.csv", index_col=["method", "opponent"])
    assert len(table) == 6 and list(table)[:4] == ["wins", "draws", "losses", "score"]
    assert (table.wins + table.draws + table.losses == 4).all()
    assert (table.score == (table.wins + table.draws / 2) / 4).all()
    assert all(table.wins[a, b] == table.losses[b, a] for a, b in table.index)
    standings = pd.read_csv(tmp_path / "standings.csv", index_col="method")
    assert standings.model_rows.to_dict() == {"input": 0, "gradient": 1, "random": 2}
    assert standings.rating["random"] == 0
    curves = pd.read_csv(tmp_path / "curves.csv", index_col=["by", "name", "share"]).score
    assert curves["method", "gradient", 0.5] == table.score["gradient", "input"]
    assert curves["method", "gradient", 1.0] == 0.5
    assert set(curves["agent"].index.get_level_values(0)) == {"fi", "pi-50", "pi-100"}
    pictures = {path.stem for path in tmp_path.glob("*.png")}
    assert pictures == {"tournament", "curves-by-method", "curves-by-agent", "connect-four-boards"}

    before = (tmp_path / "tournament.csv").read_bytes()
    assert play(tmp_path, "--methods", "random") == 2
    assert (tmp_path / "tournament.csv").read_bytes() == before


def test_a_plugin_plays_in_workers_with_the_same_results(tmp_path, monkeypatch, undrawn):
    monkeypatch.setattr(tournament, "PART_OPENINGS", 1)
    (tmp_path / "mine.py").write_text(PLUGIN)
    options = "--plugin", str(tmp_path / "mine.py"), "--methods", "=mine", "--no-curves"
    for jobs in "02":
        assert play(tmp_path / jobs, *options, "--jobs", jobs) == 0
    here, there = ((tmp_path / jobs / "tournament.csv").read_text() for jobs in "02")
    assert here == there and "'=mine,random" in here


def test_a_method_that_drops_out_is_named_and_the_others_play_on(tmp_path, capsys, undrawn):
    @bench.method("fragile")
    def fragile(problem):
        if problem.inputs[0, 2].sum() == 6:
            raise ZeroDivisionError("on the sixth stone")
        return problem.inputs

    options = "--no-curves", "--jobs", "0"
    assert play(tmp_path / "a", "--methods", "shapley-exact,gradient", *options) == 0
    assert "shapley-exact skipped: 41 features" in capsys.readouterr().err
    assert play(tmp_path / "b", "--methods", "fragile,gradient", *options) == 1
    remarks = json.loads((tmp_path / "b" / "tournament.json").read_text())["remarks"]
    assert "fragile failed: ZeroDivisionError: on the sixth stone" in remarks
    skipped, failed = (pd.read_csv(tmp_path / name / "tournament.csv") for name in "ab")
    assert skipped.equals(failed) and set(failed.method) == {"input", "gradient", "random"}


def test_every_published_entrant_can_play():
    labels = commands._labels([commands.ENTRANTS])
    players = [tournament.Player("pi-50", label, 0.5) for label in labels]
    assert len(players) == 12 and tournament.arena.rehearse(players, tournament.Rules()) == {}


@pytest.mark.parametrize(
    "options, cause",
    [
        ("--games 401", "must be even"),
        ("--games 0", "between 4 and 20,000"),
        ("--reveal 50", "share above 0 and below 1"),
        ("--jobs=-1", "--jobs"),
        ("--methods deeplfit", "did you mean 'deeplift'"),
        ("--agent nowhere.safetensors", "no such file"),
    ],
)
def test_bad_options_are_refused_before_any_work(tmp_path, capsys, options, cause):
    assert main(["tournament", "--out", str(tmp_path / "out"), *options.split()]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()
