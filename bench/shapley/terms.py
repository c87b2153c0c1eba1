"""What the adaptive estimator fits beside its kernel. All have Shapley values in closed form."""

import numpy as np
from numpy.typing import NDArray

from .process import NODE_WEIGHTS, NODES, Array, Process, Terms

Members = NDArray[np.bool_]
"""(products, players): who takes part in each product."""

WAVES = 12
SEARCHED = 32  # so many of the heaviest players, and of the strongest products, make new products
_FREQUENCIES = 0.6 * np.pi * np.arange(1, WAVES + 1)
_DIRECTION_STEPS = 5
_DAMPING = 0.1
_PRODUCT_HURDLE = 4.0  # the best of thousands of products look good by chance
_TINY = 1e-100


def lines(signs: Array, variances: Array) -> Terms:
    """Each player alone."""
    players = signs.shape[1]
    return Terms(signs, 2 * np.eye(players), variances, np.zeros(players))


def waves(signs: Array, direction: Array, weights: Array) -> Terms:
    """Sines of a weighted sum of the players, for a game that bends such a sum, as a sigmoid does.

    sin(Σ aᵢsᵢ) is the imaginary part of Π(cos aᵢ + i sᵢ sin aᵢ), so its values are integrals as the
    kernel's are.

    weights: the kernel's. The slowest wave starts with a tenth of its variance.
    """
    angles = _FREQUENCIES[:, None] * _normalised(direction)
    sines = 1j * np.sin(angles)[:, None]
    factors = np.cos(angles)[:, None] + NODES[:, None] * sines
    shapley = NODE_WEIGHTS @ (factors.prod(2, keepdims=True) / factors * sines).imag
    variances = 0.1 * np.sinh(weights.sum()) / np.arange(1, WAVES + 1) ** 3
    return Terms(np.sin(signs @ angles.T), shapley, variances, np.ones(WAVES))


def best_direction(signs: Array, side: Array, other: Array, start: Array) -> Array:
    """The weighted sum of which the game is most nearly a smooth function, by Gauss–Newton steps.

    side, other: the game's values at `signs` and at their complements.
    """
    odd, even = (side - other) / 2, (side + other) / 2 - np.mean([side, other])
    roughness = np.diag(3e-5 * len(signs) * np.arange(1, WAVES + 1) ** 2)
    direction = start
    for _ in range(_DIRECTION_STEPS):
        direction = _normalised(direction)
        angles = (signs @ direction)[:, None] * _FREQUENCIES
        sines, cosines = np.sin(angles), np.cos(angles)
        centred = cosines - cosines.mean(0)
        of_odd = np.linalg.solve(sines.T @ sines + roughness, sines.T @ odd)
        of_even = np.linalg.solve(centred.T @ centred + roughness, centred.T @ even)
        odd_slope, even_slope = cosines @ (of_odd * _FREQUENCIES), -sines @ (of_even * _FREQUENCIES)
        pull = odd_slope * (odd - sines @ of_odd) + even_slope * (even - centred @ of_even)
        curvature = (signs.T * (odd_slope**2 + even_slope**2)) @ signs
        damping = (_DAMPING * curvature[0, 0] + _TINY) * np.eye(len(direction))
        direction = direction + np.linalg.solve(curvature + damping, signs.T @ pull)
    return direction


def _normalised(direction: Array) -> Array:
    """So that the weighted sum runs from −1 to 1."""
    return direction / max(np.abs(direction).sum(), _TINY)


def products(signs: Array, members: Members, weights: Array) -> Terms:
    """Products of an odd number of players, for games such as trees, where few interactions matter.

    weights: the kernel's. A product starts with a few times the variance that it has there.
    """
    shapley = 2 * members / members.sum(1, keepdims=True)
    variances = 3 * np.where(members, np.tanh(weights), 1).prod(1)
    hurdles = np.full(len(members), _PRODUCT_HURDLE)
    return Terms(_multiplied(signs, members), shapley, variances, hurdles)


def strongest_products(process: Process, parents: Members, count: int) -> Members:
    """At most `count` products that the kernel carries most of, for what it expects.

    Each is a pair of heavy players, times another heavy player or one of `parents`.
    """
    signs, roots = process.signs, np.sqrt(np.tanh(process.weights))
    heavy = np.argsort(-roots, kind="stable")[:SEARCHED]
    singles = np.eye(len(roots), dtype=bool)[heavy]
    first, second = np.triu_indices(len(heavy), 1)
    pairs, parents = singles[first] | singles[second], np.vstack([singles, parents])
    pulls = _multiplied(signs, parents).T * process.kernel_coefficients()
    by_player = np.ascontiguousarray(signs[:, heavy].T)
    strengths = np.abs(pulls @ (by_player[first] * by_player[second]).T)
    strengths *= np.where(parents, roots, 1).prod(1)[:, None] * np.where(pairs, roots, 1).prod(1)
    strengths[parents.astype(float) @ pairs.T > 0] = 0
    # A triple turns up three times, once for each of its pairs.
    best = np.argsort(-strengths, axis=None)[: min(3 * count, np.count_nonzero(strengths))]
    parent, pair = np.unravel_index(best, strengths.shape)
    found = parents[parent] | pairs[pair]
    _, places = np.unique(found.view(f"V{len(roots)}"), return_index=True)
    return found[np.sort(places)[:count]]


def _multiplied(signs: Array, members: Members) -> Array:
    """(coalitions, products): the product of the members' signs."""
    negatives = ((1 - signs) / 2 @ members.T).astype(np.int32)
    return 1.0 - 2 * (negatives & 1)
