"""Groups, references of several rows, and models that know their rows, against brute force."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import bench
from bench.core import batching, coalitions
from bench.core.calling import attribute
from bench.core.models import Output, RowCounter
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one

ROWS, WIDTH = 6, 5


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=bench.generator(seed, shape), dtype=torch.float64)


def masked(rows, mask):
    return (rows * mask @ draw(WIDTH, 3)).tanh()


MASKS = draw(ROWS, WIDTH, seed=1)
TARGETS = torch.tensor([2, 0, 1, 0, 2, 2])
GROUPS = {
    "none": None,
    "shared": torch.tensor([1, 0, 1, 2, 0]),
    "per row": torch.stack([torch.tensor([0, 0, 1, 2, 2]).roll(row) for row in range(ROWS)]),
}
REFERENCES = {
    "baseline": {"baseline": draw(WIDTH)},
    "baselines": {"baseline": draw(ROWS, WIDTH, seed=2)},
    "sample": {"background": draw(4, WIDTH), "averaged": True},
    "samples": {"background": draw(ROWS, 3, WIDTH), "averaged": True},
}


@pytest.fixture(params=itertools.product(GROUPS, REFERENCES, [2, 50]), ids=str)
def problem(request):
    groups, reference, batch = request.param
    model = Output(bench.WithArguments(masked, mask=MASKS), TARGETS)
    more = {"groups": GROUPS[groups], "batch": batch, **REFERENCES[reference]}
    return bench.Problem(model, draw(ROWS, WIDTH), **more)


def worth(problem, row, members):
    groups = torch.arange(WIDTH) if problem.groups is None else problem.groups
    present = torch.isin(groups.expand(ROWS, WIDTH)[row], torch.tensor(members, dtype=int))
    reference = problem.reference.expand(ROWS, -1, -1)[row]
    mixed = torch.where(present, problem.inputs[row], reference)
    return masked(mixed, MASKS[row])[:, TARGETS[row]].mean()


def shapley(problem):
    players, found = range(problem.features), torch.zeros(ROWS, problem.features).double()
    for row, player in itertools.product(range(ROWS), players):
        others = [other for other in players if other != player]
        for size in players:
            for some in itertools.combinations(others, size):
                gain = worth(problem, row, [*some, player]) - worth(problem, row, some)
                found[row, player] += gain / (len(players) * math.comb(len(others), size))
    return found


def explain(spec, problem, **more):
    return attribute(resolve_one(METHODS, spec), problem, **more)


def test_exact_shapley_values_are_those_of_the_features(problem):
    from bench.shapley import enumeration

    torch.testing.assert_close(enumeration.exact(problem), shapley(problem))
    empty = torch.stack([worth(problem, row, []) for row in range(ROWS)])
    torch.testing.assert_close(coalitions.base_values(problem), empty)


@pytest.mark.parametrize("takes", ["numbers", "rows"])
def test_a_method_of_numbers_is_averaged_over_the_reference_and_summed(problem, takes):
    @bench.method("slope", takes=takes)
    def slope(problem):
        assert problem.groups is None
        assert not problem.averaged
        order = torch.arange(len(problem.inputs))
        order = order.flip(0) if takes == "numbers" else order  # it may hand over any rows
        x = problem.inputs[order].requires_grad_()
        (gradient,) = torch.autograd.grad(problem.model(x).sum(), x)
        return gradient[order] * (problem.inputs - problem.baseline)

    x = problem.inputs.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(masked(x, MASKS)[range(ROWS), TARGETS].sum(), x)
    each = gradient * (problem.inputs - problem.reference.mean(1))
    groups = torch.arange(WIDTH) if problem.groups is None else problem.groups
    expected = torch.stack([(each * (groups == at)).sum(1) for at in range(problem.features)], 1)
    torch.testing.assert_close(explain("slope", problem).values, expected)


def test_model_rows_count_the_references_rows():
    counter = RowCounter()
    problem = bench.Problem(lambda x: x.sum(1), draw(ROWS, WIDTH), **REFERENCES["sample"])
    explain("perturbation", problem, counter=counter)
    assert counter.rows == ROWS * (WIDTH + 1) * 4


@pytest.mark.parametrize("spec", ["spy", "perturbation[factor=0.5]"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"codes": ("colour",)}, "categories in 'colour'"),
        ({"baseline": torch.full((WIDTH,), torch.nan)}, "missing"),
    ],
)
def test_codes_and_missing_cells_never_reach_what_reads_quantities(spec, change, reason):
    bench.method("spy")(lambda problem: pytest.fail("it was called"))
    problem = replace(bench.Problem(lambda x: x.nansum(1), draw(ROWS, WIDTH)), **change)
    with pytest.raises(bench.Skip, match=reason):
        explain(spec, problem)


def test_a_missing_cell_plays_only_against_a_filled_one():
    nan = torch.nan
    background = [[nan, 1, nan, 2], [nan, 1, 3, 2]]
    problem = bench.Problem(sum, [[nan, nan, nan, 2]], background=background, averaged=True)
    assert coalitions.players(problem).tolist() == [[False, True, True, False]]


def test_rows_cannot_be_parted_from_their_targets(problem):
    with pytest.raises(bench.UsageError, match=r"problem\.take"):
        problem.model(problem.inputs[:4])


def test_whole_numbers_are_never_rounded():
    seconds = torch.tensor([[1_700_000_001, 1_700_000_002]])
    assert bench.Problem(sum, seconds).inputs.long().equal(seconds)
    with pytest.raises(bench.UsageError, match="too large"):
        bench.Problem(sum, seconds * 10**9)


def test_the_batch_follows_what_a_pass_holds():
    def batch(hidden, **more):
        model = nn.Sequential(nn.Linear(8, hidden), nn.ReLU(), nn.Linear(hidden, 1))
        return batching.fitted(bench.Problem(model, torch.ones(3, 8), **more)).batch_rows

    assert batch(16) == 8192
    assert batch(2**17) == pytest.approx(batching.PASS_BYTES / (2 * 4 * 2**17), rel=0.02)
    assert batch(2**17, batch=999) == 999


def test_the_batch_shrinks_when_memory_runs_out():
    def small(rows):
        if len(rows) > 10:
            torch.empty(2**60)
        return rows.sum(1)

    inputs = draw(40, WIDTH)
    torch.testing.assert_close(explain("perturbation", bench.Problem(small, inputs)).values, inputs)
