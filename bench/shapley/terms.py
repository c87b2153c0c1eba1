"""What the adaptive estimator fits beside its kernel. All have Shapley values in closed form."""

import numpy as np
from numpy.typing import NDArray

from .process import NODE_WEIGHTS, NODES, Array, Process, Terms

WAVES = 12
_FREQUENCIES = 0.6 * np.pi * np.arange(1, WAVES + 1)
_SEARCHED_PLAYERS = 32  # triples are sought among the heaviest
_TRIPLE_HURDLE = 4.0  # the best of thousands of triples look good by chance


def lines(signs: Array, variances: Array) -> Terms:
    """Each player alone."""
    players = signs.shape[1]
    return Terms(signs, 2 * np.eye(players), variances, np.zeros(players))


def waves(signs: Array, direction: Array, variances: Array) -> Terms:
    """Sines of a weighted sum of the players, for a game that bends such a sum, as a sigmoid does.

    sin(Σ aᵢsᵢ) is the imaginary part of Π(cos aᵢ + i sᵢ sin aᵢ), so its values are integrals as the
    kernel's are.
    """
    angles = _FREQUENCIES[:, None] * direction / max(np.abs(direction).sum(), 1e-100)
    sines = 1j * np.sin(angles)[:, None]
    factors = np.cos(angles)[:, None] + NODES[:, None] * sines
    shapley = NODE_WEIGHTS @ (factors.prod(2, keepdims=True) / factors * sines).imag
    return Terms(np.sin(signs @ angles.T), shapley, variances, np.ones(WAVES))


def first_wave_variances(weights: Array) -> Array:
    return 0.1 * np.sinh(weights.sum()) / np.arange(1, WAVES + 1) ** 3


def triples(signs: Array, members: NDArray[np.intp], weights: Array) -> Terms:
    """Products of three players, for games such as trees in which few interactions matter.

    members: (terms, 3).
    weights: the kernel's. A triple starts with a few times the variance that it has there.
    """
    shapley = np.zeros((len(members), signs.shape[1]))
    np.put_along_axis(shapley, members, 2 / 3, 1)
    variances = 3 * np.tanh(weights)[members].prod(1)
    first, second, third = (signs[:, players] for players in members.T)
    return Terms(first * second * third, shapley, variances, np.full(len(members), _TRIPLE_HURDLE))


def strongest_triples(process: Process, count: int) -> NDArray[np.intp]:
    """(at most count, 3): the triples that the kernel carries most of, for what it expects."""
    heavy = np.argsort(-process.weights, kind="stable")[:_SEARCHED_PLAYERS]
    signs = process.signs[:, heavy] * np.sqrt(np.tanh(process.weights[heavy]))
    pulls = signs * process.kernel_coefficients()[:, None]
    strengths = np.zeros((len(heavy),) * 3)
    for first in range(len(heavy) - 2):
        later = slice(first + 1, None)
        with_first = (signs[:, later] * pulls[:, first, None]).T @ signs[:, later]
        strengths[first, later, later] = np.triu(np.abs(with_first), 1)
    found = np.flatnonzero(strengths)
    best = found[np.argsort(-strengths.flat[found], kind="stable")[:count]]
    return heavy[np.column_stack(np.unravel_index(best, strengths.shape))]
