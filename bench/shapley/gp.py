"""Shapley values of a Gaussian process fitted to the odd part of a game.

With a coalition written as s in {−1, 1}^players, Shapley values depend only on the odd part
o(s) = (v(s) − v(−s)) / 2. The process has a flat prior on the linear terms, and the kernel
k(s, s′) = ½ [Π(1 + ρ sᵢs′ᵢ) − Π(1 − ρ sᵢs′ᵢ)], which weighs an interaction of odd order t by ρ^t.
The interpolant's Shapley values are linear in the observed o, so one matrix serves every row.
"""

import numpy as np
import torch
from torch import Tensor

from bench.core.coalitions import Game, Solver

from . import draws, setups, solvers
from .design import draw_pairs

FITTED_PAIRS = 1024  # the fit is cubic, so it takes this many pairs beyond the single players
_POINTS, _WEIGHTS = map(torch.from_numpy, np.polynomial.legendre.leggauss(12))


def estimator(players: int, budget: int, seed: int, device: torch.device) -> Solver:
    """The solver that evaluates at most `budget` coalitions of each row, which are not all."""
    present, weights = setups.prepared(_design, players, budget // 2, seed, device)

    def shares(game: Game) -> Tensor:
        side, other = game.values(present).double().chunk(2, 1)
        return solvers.adding_up(game, (side - other) @ weights, side[:, 0], other[:, 0])

    return solvers.in_parts(draws.shuffling(shares), budget)


def _design(players: int, count: int, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Both sides of `count` pairs, and the map from their differences to Shapley values."""
    rng = draws.design_generator(seed, players)
    pairs = torch.from_numpy(draw_pairs(players, count, rng))
    weights = pair_weights(pairs, rng).mul_(0.5)
    return torch.cat([pairs, ~pairs]).view(torch.uint8).to(device), weights.to(device)


def pair_weights(pairs: Tensor, rng: np.random.Generator) -> Tensor:
    """(pairs, players): the map from o on these `draw_pairs` to Shapley values."""
    count, players = pairs.shape
    fixed = players + 1
    if count <= fixed + FITTED_PAIRS:
        return _fit(pairs, kernel_shapley(pairs), 2 * torch.eye(players, dtype=torch.float64))
    # Too many to fit. The process is fitted to some, and a stratified mean over all of them
    # estimates what it leaves unexplained, so the error keeps falling as the budget grows.
    others = fixed + torch.from_numpy(rng.permutation(count - fixed)[:FITTED_PAIRS])
    fitted = torch.cat([torch.arange(fixed), others])
    weights = stratified_weights(pairs)
    signs = _signs(pairs[fitted])
    of_kernels = kernel_shapley(pairs[fitted])
    of_linear = 2 * torch.eye(players, dtype=torch.float64)
    for some, their_weights in zip(pairs.split(256), weights.split(256), strict=True):
        their_signs = _signs(some)
        of_kernels.addmm_(kernel(signs, their_signs), their_weights, alpha=-1)
        of_linear.addmm_(their_signs.T, their_weights, alpha=-1)
    return weights.index_add_(0, fitted, _fit(pairs[fitted], of_kernels, of_linear))


def _fit(pairs: Tensor, of_kernels: Tensor, of_linear: Tensor) -> Tensor:
    """W with [[K, S], [Sᵀ, 0]] [W; ·] = [of_kernels; of_linear], by way of K's Cholesky factor."""
    signs = _signs(pairs)
    lower = torch.linalg.cholesky(kernel(signs, signs).T)  # symmetric; this is LAPACK's order
    both = torch.linalg.solve_triangular(lower, torch.cat([signs, of_kernels], 1), upper=False)
    linear, wanted = both.chunk(2, 1)
    excess = torch.linalg.solve(linear.T @ linear, linear.T @ wanted - of_linear)
    return torch.linalg.solve_triangular(lower.T, wanted - linear @ excess, upper=True).contiguous()


def stratified_weights(pairs: Tensor) -> Tensor:
    """The Shapley formula, with the mean over each size taken on the pairs drawn."""
    players = pairs.shape[1]
    sizes = pairs.sum(1, keepdim=True)
    # A pair of two halves covers one size only, so it counts half.
    each = torch.where(2 * sizes == players, 1.0, 2.0).double() / sizes[:, 0].bincount()[sizes]
    return torch.where(pairs, each / sizes, -each / (players - sizes))


def _signs(pairs: Tensor) -> Tensor:
    return pairs.double().mul_(2).sub_(1)


def decay(players: int) -> float:
    """The kernel's ρ. Smooth models do best near 3 / players, and thresholds near 5 / players."""
    return min(4 / players, 0.3)


def kernel(left: Tensor, right: Tensor) -> Tensor:
    """k between two sets of sign vectors. It depends only on how many signs agree."""
    players = left.shape[1]
    rho = decay(players)
    agree = torch.arange(players + 1, dtype=torch.float64)
    product = (1 + rho) ** agree * (1 - rho) ** agree.flip(0)
    table = (product - product.flip(0)) / 2
    agreeing = (left.float() @ right.float().T).add_(players).mul_(0.5).int()
    return table.index_select(0, agreeing.view(-1)).view(agreeing.shape)


def kernel_shapley(pairs: Tensor) -> Tensor:
    """(pairs, players): the Shapley values of k(·, s) for each s.

    They are ρ sᵢ ∫₀¹ Π(1 + ρ t sₗ) + Π(1 − ρ t sₗ) dt over l ≠ i. As ρ · players ≤ 4, the term of
    degree n is below 4ⁿ / n!, and a few Gauss–Legendre nodes integrate it to rounding error.
    """
    players = pairs.shape[1]
    rho = decay(players)
    others = torch.arange(players, dtype=torch.float64)[:, None]  # how many of the l are present
    # The two products are one polynomial on the two halves of [−1, 1].
    step = rho * _POINTS
    table = rho * ((1 + step) ** others * (1 - step) ** others.flip(0)) @ _WEIGHTS
    sizes = pairs.sum(1, keepdim=True)
    return torch.where(pairs, table[sizes - 1], -table[sizes])
