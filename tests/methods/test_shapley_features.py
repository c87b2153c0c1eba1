"""The methods on coalitions with groups, references of several rows, targets, codes and padding."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

import bench
from bench.core.calling import attribute
from bench.core.models import RowCounter
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.shapley import gp, setups

ESTIMATORS = [
    "shapley-gp",
    "shapley-gp[budget=400]",
    "shapley-gp[adaptive=true,budget=400]",
    "shapley-gradient",
    "shapley-sampling",
    "shapley-sampling[epsilon=1]",
    "kernelshap[budget=400]",
    "lime",
]


def run(spec, problem, **more):
    return attribute(resolve_one(METHODS, spec), problem, **more).values


def normal(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).double()


def network(width, outputs=1):
    hidden, out = normal(width, 8, seed=7) / width**0.5, normal(8, outputs, seed=8)
    return lambda rows: ((rows.flatten(1).nan_to_num(0.7) @ hidden + 0.3).tanh() @ out).squeeze(1)


def error(found, expected):
    return float((found - expected).square().sum() / expected.square().sum())


def by_definition(model, row, reference, groups):
    """One row's Shapley values, from the formula."""
    count = int(groups.max()) + 1

    def worth(members):
        return model(torch.where(torch.isin(groups, torch.tensor(members)), row, reference)).mean()

    values = torch.zeros(count).double()
    for player, size in itertools.product(range(count), repeat=2):
        for others in itertools.combinations(set(range(count)) - {player}, size):
            gain = worth([*others, player]) - worth(list(others))
            values[player] += gain / (count * math.comb(count - 1, size))
    return values


@pytest.mark.parametrize(
    ("method", "most"),
    [
        ("shapley-exact", 1e-20),
        ("shapley-gp", 1e-20),
        ("kernelshap", 1e-20),
        ("shapley-sampling[permutations=3000]", 1e-3),
        ("shapley-sampling[epsilon=0.1]", 1e-3),
    ],
)
def test_groups_targets_codes_and_missing_cells_on_a_background(method, most):
    model, groups = network(7, outputs=3), torch.tensor([0, 1, 1, 2, 3, 2, 2])
    inputs, reference, targets = normal(3, 7), normal(5, 7, seed=2), torch.tensor([2, 0, 1])
    inputs[0, 0] = reference[1, 0] = reference[2, 4] = math.nan
    inputs[1, 4] = reference[0, 4]
    problem = bench.Problem(
        model, inputs, background=reference, averaged=True, groups=groups, codes=["a"]
    )
    expected = [
        by_definition(lambda x, t=target: model(x)[:, t], row, reference, groups)
        for row, target in zip(inputs, targets, strict=True)
    ]
    assert error(run(method, problem, targets=targets), torch.stack(expected)) < most


@pytest.mark.parametrize("method", [*ESTIMATORS, "lime[stock=true,budget=120]"])
def test_a_linear_model_on_each_rows_own_reference(method):
    weights, inputs, reference = normal(24, 2), normal(2, 24, seed=2), normal(2, 3, 24, seed=3)
    groups, targets = torch.arange(24) // 2, torch.tensor([1, 0])
    problem = bench.Problem(
        lambda x: x @ weights, inputs, background=reference, averaged=True, groups=groups
    )
    expected = ((inputs - reference.mean(1)) * weights.T[targets]).view(2, 12, 2).sum(2)
    torch.testing.assert_close(run(method, problem, targets=targets), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("method", [*ESTIMATORS, "shapley-gp[budget=40]"])
@pytest.mark.parametrize("size", [1, 4])
def test_a_row_gets_the_same_alone_and_in_any_batch_or_order(method, size):
    inputs, reference = normal(5, 14), normal(size, 14, seed=2)
    inputs[1, :3], inputs[3, 2] = reference[0, :3], reference[0, 2]
    targets = torch.tensor([0, 1, 1, 0, 1])
    problem = bench.Problem(network(14, 2), inputs, background=reference, averaged=True)
    whole = run(method, problem, targets=targets)
    for rows in map(torch.tensor, ([4, 3, 2, 1, 0], [3], [2, 2, 1])):
        part = replace(problem.take(rows), batch=37)
        found = run(method, part, targets=targets[rows])
        torch.testing.assert_close(found, whole[rows], rtol=0, atol=1e-6)


def sentences(lengths, padded):
    """Words of three numbers each, with padding that the model masks out."""
    mask = torch.arange(padded) < torch.tensor(lengths)[:, None]
    words = torch.stack([normal(40, 3, seed=length)[:padded] for length in lengths])
    filler = torch.where(mask[..., None], 0.0, 5.0).double().expand_as(words)
    head = network(3)

    def model(embedded, mask):
        return head((embedded.sin() * mask[..., None]).sum(1) / 3)

    return bench.Problem(
        bench.WithArguments(model, mask=mask),
        torch.where(mask[..., None], words, filler),
        filler,
        groups=torch.where(mask, torch.arange(padded), -1)[..., None],
        kind="text",
    )


@pytest.mark.parametrize("method", ESTIMATORS)
def test_padding_changes_nothing(method):
    alone, padded = run(method, sentences([12], 12)), run(method, sentences([20, 12], 25))
    torch.testing.assert_close(padded[1, :12], alone[0], rtol=0, atol=1e-6)
    assert padded[1, 12:].eq(0).all()


@pytest.mark.parametrize(("words", "budget"), [(10, 64), (40, 112)])
def test_text_gets_the_adaptive_fit_on_a_small_budget(words, budget):
    problem, counter = sentences([words], words), RowCounter()
    found = run("shapley-gp", problem, counter=counter)
    assert counter.rows == budget
    assert found.equal(run(f"shapley-gp[adaptive=true,budget={budget}]", problem))
    assert not found.equal(run("shapley-gp[adaptive=false]", problem))


@pytest.mark.parametrize(("method", "most"), [("shapley-gp", 0.002), ("shapley-gradient", 0.02)])
def test_on_a_background_the_budget_is_kept_and_more_of_it_is_better(method, most):
    model, inputs, reference = network(11), normal(6, 11), normal(20, 11, seed=2)
    problem = bench.Problem(model, inputs, background=reference, averaged=True)
    exact, errors = run("shapley-exact", problem), []
    for budget in (60, 300, 3000):
        counter = RowCounter()
        found = run(f"{method}[budget={budget}]", problem, counter=counter)
        assert budget / 2 < counter.rows / 6 <= budget
        torch.testing.assert_close(found.sum(1), model(inputs) - model(reference).mean())
        errors.append(error(found, exact))
    # By the middle budget, shapley-gradient is down to its bias.
    assert errors[0] > 2 * max(errors[1:])
    assert errors[-1] < most


def test_on_a_background_gp_beats_the_whole_background_for_each_coalition():
    problem = bench.Problem(
        network(12), normal(8, 12), background=normal(16, 12, seed=2), averaged=True
    )
    exact = run("shapley-exact", problem)
    ours, theirs = (
        sum(error(run(f"{name}[budget=2048]", problem, seed=seed), exact) for seed in range(4))
        for name in ("shapley-gp", "kernelshap")
    )
    assert 3 * ours < theirs


@pytest.mark.parametrize(
    ("method", "least"), [("shapley-gp", 47), ("kernelshap", 520), ("lime", 520)]
)
def test_the_least_budget_on_a_background_is_named_and_is_enough(method, least):
    problem = bench.Problem(
        network(12), normal(1, 12), background=normal(20, 12, seed=2), averaged=True
    )
    with pytest.raises(bench.Skip, match=f"20 reference rows; the least is {least}"):
        run(f"{method}[budget={least - 1}]", problem)
    assert run(f"{method}[budget={least}]", problem).isfinite().all()


@pytest.mark.parametrize("method", [*ESTIMATORS, "shapley-exact"])
def test_the_declared_passes_are_near_the_rows_spent(method):
    problem = bench.Problem(
        network(10), normal(1, 10), background=normal(4, 10, seed=2), averaged=True
    )
    counter, bound = RowCounter(), resolve_one(METHODS, method)
    attribute(bound, problem, counter=counter)
    with_gradients = 2.1 if "gradients" in bound.entry.needs else 1
    declared = bound.entry.passes(problem, 10, **bound.resolved)
    assert declared == pytest.approx(with_gradients * counter.rows, rel=0.1)


def test_lime_does_not_read_codes_as_quantities():
    model, inputs, baseline = network(6), normal(3, 6), normal(6, seed=2)
    scale = torch.tensor([1000, 1, 1, 1, 1, 1.0])
    # With few coalitions the draws would show: they follow the row's numbers.
    spec = "lime[budget=100000]"
    small = run(spec, bench.Problem(model, inputs, baseline, codes=["a"]))
    renumbered = bench.Problem(
        lambda x: model(x / scale), inputs * scale, baseline * scale, codes=["a"]
    )
    with_codes = error(run(spec, renumbered), small)
    assert 20 * with_codes < error(run(spec, replace(renumbered, codes=())), small)


def test_lime_equals_captums_with_missing_cells():
    inputs = normal(2, 6)
    inputs[0, 1] = math.nan
    problem = bench.Problem(network(6), inputs, normal(6, seed=2))
    ours, stock = (run(f"lime[budget=64,stock={stock}]", problem) for stock in ("false", "true"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-5)


def test_set_ups_are_kept_only_on_request_and_within_their_bound(monkeypatch):
    fits, pair_weights = [], gp.pair_weights
    monkeypatch.setattr(gp, "pair_weights", lambda *given: fits.append(1) or pair_weights(*given))
    problem = bench.Problem(network(12), normal(1, 12))
    plain = [run("shapley-gp", problem) for _ in range(2)]
    assert len(fits) == 2
    with setups.Setups().in_use():
        assert all(run("shapley-gp", problem).equal(plain[0]) for _ in range(3))
        assert len(fits) == 3
        monkeypatch.setattr(setups, "MOST_BYTES", 1)
        for seed in (1, 0):
            run("shapley-gp", problem, seed=seed)
    assert len(fits) == 5


@pytest.mark.parametrize("features", [1, 2, 5, 14])
@pytest.mark.parametrize("averaged", [False, True])
def test_kernelshap_gives_the_values_of_shaps_own_loop_from_as_many_model_rows(features, averaged):
    inputs, background = normal(5, features), normal(3, features, seed=2)
    inputs[1, 1:3] = 0  # fewer players on a baseline of zeros
    problem = bench.Problem(network(features), inputs, 0.0, background, averaged=averaged)
    ours, theirs = RowCounter(), RowCounter()
    found = run("kernelshap[budget=300]", problem, counter=ours)
    expected = run("kernelshap[budget=300,stock=true]", problem, counter=theirs)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)
    assert ours.rows == theirs.rows
