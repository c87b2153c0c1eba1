"""Whether picks hold on units that they were not made on, and whether `compare` cries wolf."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch

import bench
from bench.ranking.comparing import compare
from bench.ranking.leaderboard import build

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
    """For each split that gives a pick: whether a plain paired test lets it stand on the rest."""
    units, rng = sorted(board.decider.values["random"]), np.random.default_rng(0)
    for _ in range(splits):
        half = {units[i] for i in rng.permutation(len(units))[: len(units) // 2]}
        pick, other = on_units(board, half).verdict.best, on_units(board, set(units) - half).decider
        if pick is None:
            continue
        best = other.ranked[0]
        yield (
            other.equal(best, pick)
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
