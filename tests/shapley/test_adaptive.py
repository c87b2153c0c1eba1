import itertools

import numpy as np
import pytest
import torch

import bench
from bench.shapley import enumeration, gp, optimal_design, process, terms
from bench.shapley.design import draw_pairs

ADAPTIVE = "shapley-gp[adaptive=true]"
PLAYERS = 9
RNG = np.random.default_rng(0)
WEIGHTS, DIRECTION = RNG.uniform(0.01, 0.8, PLAYERS), RNG.normal(size=PLAYERS)
SIGNS = draw_pairs(PLAYERS, 60, RNG) * 2.0 - 1


def enumerated(function):
    """The Shapley values of a function of signs."""
    ones = torch.ones(1, PLAYERS).double()
    game = bench.Problem(lambda signs: torch.from_numpy(function(signs.numpy())), ones, -ones)
    return enumeration.exact(game)[0].numpy()


def normal(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).double()


def error(found, expected):
    return float((found - expected).square().sum() / expected.square().sum())


def test_the_kernels_shapley_values_equal_enumeration():
    pulls = np.sin(np.arange(len(SIGNS)))
    expected = enumerated(lambda signs: process.kernel(signs, SIGNS, WEIGHTS) @ pulls)
    np.testing.assert_allclose(process.kernel_shapley(SIGNS, pulls, WEIGHTS), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda signs: terms.lines(signs, WEIGHTS),
        lambda signs: terms.waves(signs, DIRECTION, WEIGHTS),
        lambda signs: terms.products(signs, np.tri(PLAYERS, dtype=bool)[2::2], WEIGHTS),
    ],
    ids=["lines", "waves", "products"],
)
def test_each_terms_shapley_values_equal_enumeration(make):
    for term, found in enumerate(make(SIGNS).shapley):
        expected = enumerated(lambda signs, term=term: make(signs).columns[:, term])
        np.testing.assert_allclose(found, expected, atol=1e-12)


def test_steps_on_the_weights_raise_the_marginal_likelihood():
    odd = np.tanh(SIGNS[:, :4] @ DIRECTION[:4])

    def likelihood(weights):
        covariance = process.kernel(SIGNS, SIGNS, weights) + SIGNS @ SIGNS.T
        covariance += 1e-9 * np.eye(len(odd))
        spread = np.log(odd @ np.linalg.solve(covariance, odd))
        return -len(odd) * spread - np.linalg.slogdet(covariance)[1]

    steps = [np.full(PLAYERS, 0.3)]
    for _ in range(3):
        lines = terms.lines(SIGNS, np.ones(PLAYERS))
        steps.append(process.Process(SIGNS, odd, steps[-1], lines).better_weights())
    assert all(likelihood(old) < likelihood(new) for old, new in itertools.pairwise(steps))
    assert steps[-1][:4].min() > steps[-1][4:].max()


def boxes(rows):
    """A sum of boxes, as boosted trees are: too many for any estimator to find them all."""
    draws = torch.Generator().manual_seed(3)
    columns = (torch.rand(150, 4, generator=draws) ** 2 * 14).long()
    cuts, heights = torch.randn(150, 4, generator=draws) / 2, torch.randn(150, generator=draws)
    return (rows[:, columns] > cuts - 0.3).all(2).double() @ heights.double()


GAMES = {
    "boxes": boxes,
    "probability": lambda rows: (rows[:, :14] @ normal(14, seed=4) + 1).sigmoid(),
    "network": lambda rows: (rows[:, :14] @ normal(14, 6, seed=5) / 4).tanh() @ normal(6),
}


def exact(model, inputs):
    used = bench.explain(model, inputs[:, :14], "shapley-exact")
    return torch.cat([used, torch.zeros_like(inputs[:, 14:])], 1)


@pytest.mark.filterwarnings("ignore:::shapiq")
@pytest.mark.parametrize("name", GAMES)
def test_it_beats_the_plain_fit_and_shapiq_and_ignores_what_the_model_does(name):
    shapiq = pytest.importorskip("shapiq").approximator
    model, inputs = GAMES[name], normal(5, 24)
    known, found = exact(model, inputs), bench.explain(model, inputs, ADAPTIVE)
    assert 3 * error(found, known) < error(bench.explain(model, inputs, "shapley-gp"), known)
    assert found[:, 14:].abs().sum() < 0.01 * found.abs().sum()

    def by_peer(seed, row):
        # Python 3.11 resolves to a shapiq without OddSHAP, whose best is paired KernelSHAP.
        best = getattr(shapiq, "OddSHAP", shapiq.KernelSHAP)
        peer = best(24, pairing_trick=True, random_state=seed)
        values = peer.approximate(512, lambda present: model(torch.tensor(present) * row).numpy())
        return torch.tensor(values.get_n_order_values(1))

    theirs = torch.stack([by_peer(*numbered) for numbered in enumerate(inputs)])
    assert 3 * error(found, known) < error(theirs, known)


@pytest.mark.parametrize("name", GAMES)
@pytest.mark.parametrize("budget", [50, 80, 512])
def test_a_models_rounding_is_not_magnified(name, budget):
    def rounded(rows):
        return GAMES[name](rows) * (1 + 1e-7 * (1e3 * rows.sum(1)).sin())

    spec, inputs = f"shapley-gp[adaptive=true,budget={budget}]", normal(3, 24)
    assert (
        error(bench.explain(rounded, inputs, spec), bench.explain(GAMES[name], inputs, spec)) < 1e-8
    )


@pytest.mark.parametrize("budget", [72, 300, 1200])
@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
@pytest.mark.parametrize(
    ("model", "shares"),
    [
        (lambda x: 0 * x[:, 0] + 1, []),
        (lambda x: x[:, :3].prod(1), [1 / 3] * 3),
        (lambda x: x[:, :3].sum(1) % 2, [1 / 3] * 3),
        (lambda x: x[:, :5].amax(1), [1 / 5] * 5),
        (lambda x: x[:, 0] * x[:, 1] - 2 * x[:, 2], [1 / 2, 1 / 2, -2]),
    ],
    ids=["constant", "and", "parity", "or", "pairwise"],
)
def test_games_that_make_the_fit_singular(model, shares, unit, budget):
    spec = f"shapley-gp[adaptive=true,budget={budget}]"
    found = bench.explain(lambda x: unit * model(x), torch.ones(1, 20).double(), spec)[0] / unit
    expected = torch.tensor(shares + [0.0] * (20 - len(shares))).double()
    torch.testing.assert_close(found.sum(), expected.sum())
    torch.testing.assert_close(found, expected, rtol=0, atol=0.25 if budget == 72 else 1e-3)


def test_pairs_beyond_the_fit_still_lower_the_error(monkeypatch):
    monkeypatch.setattr(gp, "FITTED_PAIRS", 60)
    model, inputs = GAMES["network"], normal(5, 14)
    known = exact(model, inputs)
    fitted, more = (
        error(bench.explain(model, inputs, f"shapley-gp[adaptive=true,budget={budget}]"), known)
        for budget in (150, 8000)
    )
    assert 10 * more < fitted


@pytest.mark.parametrize(("players", "count"), [(6, 22), (6, 31), (11, 160), (18, 64), (48, 64)])
def test_chosen_pairs_are_distinct_and_start_with_the_single_players(players, count):
    pairs = optimal_design.choose_pairs(players, count, np.random.default_rng(0))
    assert len(torch.cat([pairs, ~pairs]).unique(dim=0)) == 2 * count
    np.testing.assert_array_equal(pairs[: players + 1], np.eye(players + 1, players, -1))


def saturating(rows):
    return (rows[:, :14].abs() @ normal(14, seed=4).abs() / 2).tanh()


@pytest.mark.parametrize("model", [*GAMES.values(), saturating])
def test_chosen_pairs_beat_random_ones_on_a_small_budget(model, monkeypatch):
    inputs, spec = normal(24, 14), "shapley-gp[adaptive=true,budget=128]"
    known = exact(model, inputs)
    chosen = error(bench.explain(model, inputs, spec), known)
    monkeypatch.setattr(optimal_design, "MOST_PAIRS", 0)
    assert 1.2 * chosen < error(bench.explain(model, inputs, spec), known)
