"""Rounds on a user's model: who runs on which rows, the limits, and going on."""

import csv
import itertools
import json
import re
import shlex
import time
from collections import deque
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch

import bench
from bench.cli import main
from bench.core.models import ALL_ROWS
from bench.running import runner
from bench.shapley import reference, setups
from bench.storage import examples, store
from bench.workers import pools
from bench.workers.jobs import Job

WEIGHTS = torch.linspace(-2, 3, 10)
ROWS = torch.randn(300, 10, generator=bench.generator("rounds"))
# Two that are equally good on average and differ from row to row, so the verdict stays open.
RIVALS = "rough[noise=1,stream=[1,2]]"


def linear(rows):
    return rows @ WEIGHTS


@pytest.fixture
def run(tmp_path):
    """bench.run on `linear` from zero, with a method `rough` that takes so many passes a row."""
    numbers = itertools.count()

    @bench.method("rough", takes="features", passes=lambda problem, players, cost, **_: cost)
    def rough(problem, *, noise: float = 0.0, stream: int = 0, cost: int = 1):
        for _ in range(cost):
            problem.outputs(problem.inputs)
        draws = torch.randn(stream + 1, *problem.inputs.shape, generator=problem.generator)
        return problem.inputs * WEIGHTS + noise * draws[-1]

    def run(methods=None, **options):
        usual = {"model": linear, "data": ROWS, "baseline": "zero", "jobs": 0, "quiet": True}
        options = usual | {"out": tmp_path / f"run{next(numbers)}"} | options
        return bench.run(methods=methods, **options)

    return run


def resume(results, **options):
    usual = {"model": linear, "data": ROWS, "jobs": 0, "quiet": True}
    return bench.resume(results.folders[0], **usual | options)


def rows_of(results):
    return results.leaderboard().set_index("method")["rows"].to_dict()


def ledger_of(results):
    return store.read_ledger(results.folders[0])


def test_every_suitable_method_enters_and_a_clear_verdict_ends_at_20_rows(run):
    results = run(model=torch.nn.Linear(10, 1))
    suitable = {"deeplift-complete", "shapley-gp", "perturbation", "ig", "deeplift", "rough"}
    assert rows_of(results) == dict.fromkeys({*suitable, "random"}, 20)
    (board,) = json.loads(results.text("json"))
    assert (board["verdict"]["state"], board["verdict"]["use"]) == ("tied", "deeplift")
    assert "The run used 20 of 300 rows." in board["verdict"]["text"]


def test_a_method_that_has_lost_stops_and_the_rest_go_on(run):
    results = run(f"{RIVALS},rough[noise=9]")
    rows, verdict = rows_of(results), results.boards[0].verdict
    assert (rows.pop("rough[noise=9.0]"), set(rows.values())) == (20, {300})
    assert set(results.cells.status) == {"ok"}
    assert results.boards[0].rank("rough[noise=9.0]") == 3
    assert (verdict.state, len(verdict.in_doubt)) == ("open", 1)
    assert "Stopped early, having lost: rough[noise=9.0]." in verdict.text
    assert "give data of about" in verdict.text


@pytest.mark.parametrize("limit", [3000, 9000])
def test_passes_are_kept_and_used_whatever_the_machine(run, scores, limit):
    def slow(rows):
        time.sleep(0.002)
        return linear(rows)

    before = ALL_ROWS.rows
    quick = run(RIVALS, passes=limit)
    assert 0.9 * limit < ledger_of(quick).passes <= limit
    assert ALL_ROWS.rows - before <= limit + 250  # and the checks at set-up
    slow.__name__ = "linear"
    slowly = run(RIVALS, passes=limit, model=slow)
    assert (scores(slowly), ledger_of(slowly).rounds) == (scores(quick), ledger_of(quick).rounds)


def test_a_limit_may_be_one_of_numpys_numbers(run):
    results = run(RIVALS, passes=np.int64(1000))
    assert 500 < ledger_of(results).passes <= 1000
    assert 1000 < ledger_of(resume(results, passes=np.int64(2000))).passes <= 2000


def test_workers_give_the_same_rounds(run, scores):
    options = {"methods": f"{RIVALS},rough[noise=9,cost=40]", "passes": 6000, "seeds": 2}
    here, there = run(**options), run(**options, jobs=2)
    assert scores(there) == scores(here)
    assert ledger_of(there).passes == ledger_of(here).passes <= 6000


def test_named_rows_run_in_full_whatever_the_limit(run):
    results = run("rough,rough[noise=9]", rows=50, passes=10)
    assert set(rows_of(results).values()) == {50}
    assert results.records["linear", "rough", 0].curves.keys() == {"deletion", "insertion"}
    with pytest.raises(bench.UsageError, match="not a run in rounds"):
        resume(results, passes=100)


def test_the_command_of_an_open_verdict_goes_on_and_keeps_what_was_done(run, tmp_path, capsys):
    (tmp_path / "model.py").write_text("def linear(x):\n    return x.sum(1)\n")
    np.save(tmp_path / "rows.npy", ROWS.numpy() * WEIGHTS.numpy())
    own = {"model": f"{tmp_path}/model.py:linear", "data": tmp_path / "rows.npy"}
    bench.method("sum")(
        lambda problem, *, noise=0.0: problem.inputs + noise * torch.randn_like(problem.inputs)
    )
    first = run("sum[noise=[1,1.1]]", passes=500, **own)
    (folder,) = first.folders
    kept = {path: path.read_bytes() for path in folder.glob("cells/*")}
    verdict = first.boards[0].verdict
    assert verdict.state == "open"
    assert "in roughly" in verdict.reasons[-1]
    assert main([*shlex.split(verdict.command)[3:], "--jobs", "0", "--quiet"]) == 0
    assert bench.load(folder).boards[0].verdict.state != "open"
    assert all(path.read_bytes() == content for path, content in kept.items())


def test_a_run_that_is_stopped_at_any_job_ends_as_if_it_never_was(
    run, scores, monkeypatch, tmp_path
):
    methods = f"{RIVALS},rough[noise=9]"
    whole, run_cell = run(methods, passes=6000), runner.run_cell
    calls = itertools.count(1)

    def stopping(*given, **named):
        if next(calls) % 3 == 0:
            raise KeyboardInterrupt
        return run_cell(*given, **named)

    monkeypatch.setattr(runner, "run_cell", stopping)
    with pytest.raises(KeyboardInterrupt):
        run(methods, passes=6000, out=tmp_path / "stopped")
    for _ in range(30):
        try:
            resumed = resume(bench.load(tmp_path / "stopped"))
            break
        except KeyboardInterrupt:
            continue
    assert next(calls) > 12
    assert scores(resumed) == scores(whole)
    assert ledger_of(resumed).passes == ledger_of(whole).passes


def test_a_method_that_does_not_fit_is_named_and_enters_once_the_limit_allows(run):
    first = run("rough[noise=1],rough[cost=2000]", passes=3000)
    verdict = first.boards[0].verdict
    assert (verdict.state, first.failed, rows_of(first)["rough[cost=2000]"]) == ("open", 0, 0)
    assert "Never ran: rough[cost=2000]." in verdict.text
    later = resume(first, passes=200_000).boards[0].verdict
    assert (later.state, later.use) == ("settled", "rough[cost=2000]")


def test_costly_methods_that_trail_make_room_for_20_rows(run):
    methods = "rough[noise=[0.5,0.6,3],cost=200]"
    results = run(methods, passes=11_500)
    rows = rows_of(results)
    assert min(rows["rough[noise=0.5,cost=200]"], rows["rough[noise=0.6,cost=200]"]) >= 20
    assert 2 <= rows["rough[noise=3.0,cost=200]"] < 20
    assert ledger_of(results).passes <= 11_500


def test_a_method_that_declares_too_few_passes_cannot_take_the_others_share(run):
    @bench.method("greedy", passes=lambda *_: 1)
    def greedy(problem):
        while True:
            problem.outputs(problem.inputs)

    results = run("greedy,rough", passes=20_000)
    assert ledger_of(results).passes <= 20_000
    assert (rows_of(results)["greedy"], results.failed) == (0, 0)
    assert rows_of(results)["rough"] >= 20


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the model moves, by `clock.each` seconds a pass."""

    def model(rows):
        model.now += model.each * len(rows)
        return linear(rows)

    model.now, model.each = time.time(), 0.01
    monkeypatch.setattr(time, "time", lambda: model.now)
    monkeypatch.setattr(time, "perf_counter", lambda: model.now)
    return model


@pytest.mark.parametrize(("each", "limit"), [(0.01, 20), (0.01, 120), (0.3, 300), (0.5, 150)])
def test_an_open_run_uses_its_time_and_no_more(run, clock, each, limit):
    clock.each, began = each, clock.now
    results = run(
        f"{RIVALS},rough[noise=1,cost=30]",
        model=clock,
        data=ROWS[: 300 if each < 0.1 else 30],
        time=limit,
    )
    assert results.boards[0].verdict.state == "open"
    assert 0.85 * limit <= clock.now - began <= 1.15 * limit


def test_a_job_that_waited_for_its_turn_is_killed_at_the_deadline():
    with closing(pools.open_pool(1)) as pool:
        pool.submit(Job(int)).result()  # the worker has started
        deadline = time.time() + 1
        jobs = [Job(partial(time.sleep, seconds), deadline=deadline) for seconds in (0, 600, 600)]
        results = [result for _, result in pools.drain(pool, deque(enumerate(jobs)))]
    assert [result.status for result in results[1:]] == ["timeout", "timeout"]
    assert results[2].reason == "its turn came after the deadline"


def test_a_model_that_was_slow_at_first_gets_its_rows_later(run, clock):
    @bench.method("warms")
    def warms(problem):
        clock.each = 1e-5
        return torch.randn_like(problem.inputs)

    clock.each = 0.05
    results = run(f"warms,{RIVALS}", model=clock)
    assert ledger_of(results).rounds[0].rows < 20
    assert max(rows_of(results).values()) == 300


def test_a_slow_set_up_is_priced_and_paid_in_few_rounds(run, clock):
    @bench.method("trains", takes="features")
    def trains(problem, *, stream: int = 0):
        setups.kept("network", lambda: (setattr(clock, "now", clock.now + 12),))
        noise = torch.randn(stream + 1, *problem.inputs.shape)[-1]
        return (problem.inputs - ROWS.mean(0)) * WEIGHTS + noise

    clock.each = 1e-6
    options = {"model": clock, "baseline": "sample", "metrics": "faithfulness"}
    results = run("trains[stream=[1,2]]", time=60, **options)
    assert [one.stop for one in ledger_of(results).rounds] == [20, 300]
    assert set(rows_of(results).values()) == {300}
    short = run("trains[stream=[1,2]]", time=28, **options).boards[0].verdict
    assert re.search(r"in roughly 2\d s", short.reasons[-1])


def test_the_advice_allows_for_the_time_that_a_stopped_method_took(run, clock):
    @bench.method("ponders", passes=lambda *_: 1)
    def ponders(problem):
        for _ in range(50):
            clock.now += 2
            problem.outputs(problem.inputs[:1])
        return problem.inputs * WEIGHTS

    clock.each = 1e-6
    verdict = run("ponders,rough[noise=1]", model=clock, time=100).boards[0].verdict
    assert "Never ran: ponders." in verdict.text
    assert int(re.search(r"time=(\d+)", verdict.command)[1]) > 200


def test_shapley_values_that_take_too_long_are_given_up_for_the_verdict(run, clock, monkeypatch):
    def slowly(problem, *_):
        while True:
            clock.now += 1
            problem.outputs(problem.inputs)

    monkeypatch.setattr(reference, "_halves", slowly)
    clock.each = 1e-6
    verdict = run("rough", model=clock, baseline=0.01).boards[0].verdict
    assert (verdict.state, verdict.use) == ("settled", "rough")
    assert "The limit left no room to check its top reasons" in verdict.text


def test_a_set_up_that_would_take_all_the_time_is_refused_at_once(run, clock):
    began = clock.now
    with pytest.raises(bench.UsageError, match=r"about 384 s, .* --time 120; .* sample:16"):
        run("rough", model=clock, baseline="sample")
    assert clock.now - began < 20
    assert run("rough", model=clock, baseline="sample:16").failed == 0


def test_each_baseline_gets_its_own_methods_and_the_page_says_which_to_use(run):
    results = run(model=lambda x: linear(x).numpy(), baseline="zero,sample", metrics="faithfulness")
    zero, sample = (set(board.methods) for board in results.boards)
    assert sample - zero == {"shapley-surrogate"}
    page = (results.folders[0] / "report.html").read_text("utf-8")
    assert re.search(r"with --baseline sample\. The baseline matters.*: zero changes \d+%", page)


def test_a_failure_in_a_later_round_is_shown_and_retried(run, monkeypatch):
    monkeypatch.setenv("FRAIL", "yes")

    @bench.method("frail")
    def frail(problem):
        import os

        assert len(problem.inputs) <= 20 or "FRAIL" not in os.environ
        return problem.inputs * WEIGHTS + torch.randn_like(problem.inputs)

    first = run(f"frail,{RIVALS}", data=ROWS[:100])
    assert (first.failed, first.boards[0].rank("frail")) == (1, None)
    assert "Skipped or failed: frail." in first.verdicts["linear"]
    monkeypatch.delenv("FRAIL")
    again = resume(first, data=ROWS[:100])
    assert (again.failed, rows_of(again)["frail"]) == (0, 100)


def test_examples_and_saved_attributions_hold_the_rows_of_all_rounds(run):
    results = run(RIVALS, data=ROWS[:70], save_attributions=True, baseline=1.0)
    kept = examples.read(results.example_files["linear", "rough[noise=1.0,stream=1]", 0])
    scores = [kept.about.scores[row.position] for row in kept.about.rows]
    assert kept.about.positions == list(range(70))
    assert scores[::2] == [min(kept.about.scores), max(kept.about.scores)]
    (file,) = results.folders[0].glob("attributions/*stream-1*.csv")
    lines = list(csv.DictReader(file.read_text().splitlines()))
    assert [int(line["row"]) for line in lines] == list(range(70))
    tensors = safetensors.torch.load_file(file.with_suffix(".safetensors"))
    assert sum(len(part) for name, part in tensors.items() if "attributions" in name) == 70


def test_each_row_keeps_its_own_target_in_every_round(run):
    targets = torch.arange(300) % 2
    seen = {}

    @bench.metric("target", better="higher", per_row=True, takes="features")
    def target(evaluation):
        case = evaluation.case
        seen.update(zip(case.row_numbers.tolist(), case.targets.tolist(), strict=True))
        return evaluation.output

    run(RIVALS, model=lambda x: torch.stack([linear(x), 2 * linear(x)], 1), target=targets)
    assert seen == dict(enumerate(targets.tolist()))


def test_a_limit_that_ends_before_any_round_says_how_to_go_on(run):
    verdict = run("rough", passes=5).boards[0].verdict
    assert verdict.headline == "No verdict: no method has run."
    assert verdict.command.startswith("bench.resume(") and "passes=" in verdict.command
    with pytest.raises(bench.UsageError, match="time or passes"):
        run("rough", passes=5, time=5)
    with pytest.raises(bench.UsageError, match="number of seconds above 0, not inf"):
        run("rough", time=float("inf"))
