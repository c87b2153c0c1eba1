"""What a verdict costs and whether it holds, and whether `compare` cries wolf."""

import itertools
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch

import bench
from bench.ranking.comparing import compare
from bench.ranking.faithfulness import composite
from bench.ranking.leaderboard import build
from bench.storage import store

METHODS = "deeplift,deeplift-complete,ig,gradient-x-input,perturbation,shapley-gp,shapley-sampling"
KINDS = ("tanh", "relu", "rules", "products", "forest", "neighbours")


def model_of(kind, rows):
    features = rows.shape[1]
    weights = torch.randn(features) / features**0.5
    if kind in ("tanh", "relu"):
        bend = torch.nn.Tanh if kind == "tanh" else torch.nn.ReLU
        first = torch.nn.Linear(features, 32)
        first.weight.data *= 4
        return torch.nn.Sequential(first, bend(), torch.nn.Linear(32, 1))
    if kind == "rules":
        return lambda x: torch.sigmoid(x @ weights) * (x[:, :2] < 0.5).all(1)
    if kind == "products":
        return lambda x: x @ weights + x[:, :3].prod(1) + x[:, 3:6].amax(1)
    if kind == "neighbours":
        centres, heights = torch.randn(20, features), torch.randn(20)
        return lambda x: (-torch.cdist(x, centres) * 3).softmax(1) @ heights
    from sklearn.ensemble import RandomForestRegressor

    forest = RandomForestRegressor(5, max_depth=6, random_state=0)
    forest.fit(rows, rows @ weights + rows[:, 0] * rows[:, 1])
    return lambda x: torch.from_numpy(forest.predict(x.numpy())).float()


@pytest.fixture
def seeded_models():
    """Registers the task `seeded`."""

    @bench.task("seeded", metrics="local_accuracy", seeds=1, shared_units=True)
    def seeded(seed, *, kind: str = "tanh", features: int = 8):
        torch.manual_seed(features)
        rows = torch.randn(100, features)
        problem = bench.Problem(model_of(kind, rows), rows)
        yield bench.Case(kind, problem, blocks=torch.arange(100) % 20)


def on_units(board, units):
    def cut(record):
        kept = [value for value in record.values if (record.seed, value[0]) in units]
        return record.model_copy(update={"values": kept})

    source = board.source
    cells = {name: {s: cut(c) for s, c in found.items()} for name, found in source.cells.items()}
    return build(
        replace(source, cells=cells, prepared={s: cut(r) for s, r in source.prepared.items()})
    )


def picks_hold(board, splits):
    """For each split that gives a pick: whether a tie or a paired test upholds it on the rest."""
    units, rng = sorted(board.decider.values["random"]), np.random.default_rng(0)
    for _ in range(splits):
        half = {units[i] for i in rng.permutation(len(units))[: len(units) // 2]}
        pick, other = on_units(board, half).verdict.best, on_units(board, set(units) - half).decider
        if pick is None:
            continue
        best = other.ranked[0]
        yield (
            pick in (best, *other.tied)
            or scipy.stats.ttest_rel(*other.scores([best, pick]).T)[1] > 0.05
        )


def test_picks_hold_on_the_other_half_of_a_few_models(seeded_models, tmp_path):
    tasks = "seeded[kind=[tanh,relu,rules,products]]"
    results = bench.run(tasks, METHODS, jobs=0, quiet=True, out=tmp_path / "run")
    held = [holds for board in results.boards for holds in picks_hold(board, 5)]
    assert len(held) == 20
    assert np.mean(held) >= 0.9


def test_picks_hold_on_the_other_half(benchmark, ratio, seeded_models, tmp_path):
    tasks = ["all", f"seeded[kind=[{','.join(KINDS)}],features=[8,24]]"]
    place = {"jobs": 0, "quiet": True, "out": tmp_path / "run"}
    results = benchmark.pedantic(bench.run, (tasks, METHODS), place, rounds=1)
    held = {board.task: list(picks_hold(board, 20)) for board in results.boards}
    every = [holds for found in held.values() for holds in found]
    ratio(f"share of {len(every)} picks on {len(held)} tasks", np.mean(every), at_least=0.9)


@pytest.mark.parametrize(
    ("tasks", "seeds"), [("diabetes,breast-cancer", 1), ("axioms[sets=2,rows=10]", 2)]
)
def test_false_alarms_on_other_seeds(benchmark, ratio, tmp_path, tasks, seeds):
    methods = "deeplift-complete,ig,gradientshap,perturbation,shapley-gp,shapley-sampling,lime"
    metrics = "deletion,insertion,faithfulness_correlation,shapley_error,local_accuracy,infidelity"

    def rerun(number):
        place = {"jobs": 0, "quiet": True, "out": tmp_path / str(number)}
        return bench.run(tasks, methods, metrics, seed=number * seeds, seeds=seeds, **place)

    runs = benchmark.pedantic(lambda: [rerun(number) for number in range(12)], rounds=1)
    alarms = [compare(old, new).failed for old, new in itertools.permutations(runs, 2)]
    ratio(f"share of {len(alarms)} comparisons", np.mean(alarms), at_most=0.05)


def test_the_bidder_separates_the_five_core_methods_from_random(benchmark, ratio, tmp_path):
    methods = ["deeplift", "ig", "deepliftshap", "kernelshap", "perturbation"]
    place = {"quiet": True, "out": tmp_path / "run"}
    results = benchmark.pedantic(bench.run, ("bidder", methods, "total_ordering"), place, rounds=1)
    column = results.boards[0].decider
    # Perturbation is the reference's own procedure, so it has no rank.
    assert column.above_control == set(methods) - {"perturbation"}
    for name in methods:
        t = scipy.stats.ttest_rel(*column.scores([name, "random"]).T).statistic
        ratio(f"paired t of {name} against random", t, at_least=3)


def finalists_rows(results, passes):
    """Those of the best two, and the board, once every method has entered and the limit is kept."""
    (board,) = results.boards
    assert set(results.cells.status) == {"ok"}
    assert store.read_ledger(results.folders[0]).passes <= passes
    print(results)
    return [board.scored_rows(name) for name in board.methods[:2]], board


def test_resnet_on_the_manuals_photos_within_6000_passes(benchmark, tmp_path):
    data = pytest.importorskip("skimage.data")
    from PIL import Image

    photos = [getattr(data, n)() for n in ("astronaut", "camera", "cat", "coffee", "rocket")]
    ends = slice(280), slice(-280, None)
    corners = [Image.fromarray(p[up, side]) for p in photos for up in ends for side in ends]
    own = {"model": "hf:microsoft/resnet-18", "data": corners, "passes": 6000, "jobs": 0}
    results = benchmark.pedantic(bench.run, (), own | {"out": tmp_path / "run"}, rounds=1)
    rows, board = finalists_rows(results, 6000)
    assert (rows, len(board.methods)) == ([20, 20], 8)
    assert {"gradient-x-input", "guided-backprop"} <= board.decider.beaten


def test_distilbert_on_the_example_texts_within_8000_passes(benchmark, ratio, tmp_path):
    model = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = Path(__file__).parents[2] / "examples" / "text" / "reviews.txt"
    own = {"model": model, "data": texts, "passes": 8000, "jobs": 0}
    results = benchmark.pedantic(bench.run, (), own | {"out": tmp_path / "run"}, rounds=1)
    rows, board = finalists_rows(results, 8000)
    assert (rows, len(board.methods)) == ([40, 40], 8)
    ratio("methods in doubt, beside the leader", len(board.verdict.in_doubt), at_most=3)


@pytest.mark.parametrize(
    ("seconds", "jobs", "pause"), [(15, 0, 1e-4), (15, 0, 5e-3), (30, 2, 1e-3)]
)
def test_an_open_run_takes_about_its_time(benchmark, ratio, tmp_path, seconds, jobs, pause):
    def model(rows):
        time.sleep(pause * len(rows))
        return rows.sum(1)

    @bench.method("rough", takes="features")
    def rough(problem, *, stream: int = 0):
        problem.outputs(problem.inputs.repeat(100, 1))
        return problem.inputs + torch.randn(stream + 1, *problem.inputs.shape)[-1]

    rows = torch.randn(1000, 10, generator=bench.generator("time"))
    own = {"model": model, "data": rows, "baseline": "zero", "time": seconds, "jobs": jobs}
    place, start = {"quiet": True, "out": tmp_path / "run"}, time.monotonic()
    results = benchmark.pedantic(bench.run, (None, "rough[stream=[1,2]]"), own | place, rounds=1)
    assert results.boards[0].verdict.state == "open"
    ratio("share of --time", (time.monotonic() - start) / seconds, at_least=0.85, at_most=1.15)


def test_a_scoring_pass_gives_more_evidence_than_under_format_3(benchmark, ratio, tmp_path):
    """That score was a mean of curves and subsets. Here it pays nothing for its yardstick."""
    methods = "perturbation,shapley-gp,shapley-sampling[permutations=2],gradient-x-input,ig"
    folders = (tmp_path / str(number) for number in itertools.count())

    def t_values(column):
        pairs = itertools.combinations(sorted(set(column.entries) - {"random"}), 2)
        return {p: scipy.stats.ttest_rel(*column.scores(list(p)).T).statistic for p in pairs}

    def gains(kind, features, seed):
        torch.manual_seed(features)
        rows = torch.randn(100, features)
        own = {"model": model_of(kind, rows), "data": rows, "rows": 40, "baseline": "mean"}
        how = {"seed": seed, "jobs": 0, "quiet": True, "out": next(folders)}
        metrics = "deletion,insertion,faithfulness_correlation"
        (board,) = bench.run(None, methods, metrics, **own, **how).boards
        parts = [c for c in board.columns if c.role == "decides" and not c.is_faithfulness]
        old, new = t_values(composite(parts, "random")), t_values(board.decider)
        curves = 2 * (features - 1) * len(board.decider.ranked)  # which now take 4 rows of the 40
        saving = (100 + curves) / (64 + curves / 10)
        return [saving * (new[p] / t) ** 2 for p, t in old.items() if abs(t + new[p]) > 6]

    every = itertools.product(KINDS, (8, 24), range(3))
    found = benchmark.pedantic(lambda: [g for one in every for g in gains(*one)], rounds=1)
    ratio(f"median gain over {len(found)} pairs that differ", np.median(found), at_least=3)
