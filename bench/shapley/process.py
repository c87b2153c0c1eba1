"""A Gaussian process on the odd part of one game, in which each player has a weight of its own.

Coalitions are signs s in {−1, 1}^players. With weights b, the kernel is sinh(Σ bᵢsᵢs′ᵢ), which
weighs an interaction of odd order by the product of its players' tanh bᵢ. Beside it stand explicit
terms with Gaussian priors. Their variances are relative to the kernel's scale, which is fitted too.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, lapack, solve_triangular

Array = NDArray[np.float64]

NODES, NODE_WEIGHTS = np.polynomial.legendre.leggauss(24)
HEAVIEST = 0.8  # one player's weight
HEAVIEST_TOTAL = 10.0  # all of them; beyond it the kernel is no better than noise
_NUGGET = 1e-9  # keeps the factorisation stable where coalitions differ only in light players
_RIDGE = 1e-12  # and that of the terms, where some are nearly alike
_BAND = 128  # rows of the kernel that are made at a time, and only up to the diagonal


@dataclass(frozen=True)
class Terms:
    """Odd functions of a coalition, whose coefficients are fitted.

    columns: (coalitions, terms), their values.
    shapley: (terms, players), their Shapley values.
    variances: (terms,), of each coefficient's prior.
    hurdles: (terms,). A variance is learnt if this is positive, and grows only if the coefficient's
        square is so many times what chance would give.
    """

    columns: Array
    shapley: Array
    variances: Array
    hurdles: Array

    def __add__(self, other: "Terms") -> "Terms":
        return Terms(
            np.hstack([self.columns, other.columns]),
            np.vstack([self.shapley, other.shapley]),
            np.concatenate([self.variances, other.variances]),
            np.concatenate([self.hurdles, other.hurdles]),
        )

    def on(self, coalitions: NDArray[np.intp]) -> "Terms":
        return replace(self, columns=self.columns[coalitions])


def kernel(left: Array, right: Array, weights: Array) -> Array:
    """Between two sets of coalitions."""
    agreement = (left * weights) @ right.T
    return np.sinh(agreement, out=agreement)


def kernel_shapley(signs: Array, coefficients: Array, weights: Array) -> Array:
    """(players,): the Shapley values of Σ coefficient · kernel(·, s), over the coalitions s.

    With ρ = tanh b, exp(Σ bᵢsᵢxᵢ) is Π cosh bᵢ · Π(1 + ρᵢsᵢxᵢ). Player i's value in the odd part of
    the second product is ρᵢsᵢ ∫ Π(1 + tρⱼsⱼ) dt, over the other players j and t in [−1, 1].
    """
    rho = np.tanh(weights)
    scaled = NODES[:, None] * rho
    lengths = np.log((1 - scaled**2) / (1 - rho**2)).sum(1) / 2
    products = np.exp(signs @ np.arctanh(scaled).T + lengths) * coefficients[:, None]
    # Dividing a product by (1 + tρs) is multiplying it by (1 − tρs) / (1 − t²ρ²).
    without = (products.T @ signs - products.sum(0)[:, None] * scaled) / (1 - scaled**2)
    return rho * (NODE_WEIGHTS @ without)


class Process:
    """The process with given weights, fitted to `odd` on the coalitions `signs`.

    It is fitted again whenever terms are added or their variances are learnt. `coefficients` are
    the terms', and `scale` is the factor on all variances.
    """

    def __init__(self, signs: Array, odd: Array, weights: Array, terms: Terms) -> None:
        self.signs, self.weights, self.terms = signs, weights, terms
        self._lower = _factor(signs, weights)
        self._odd = self._whitened(odd)
        self._columns = self._whitened(terms.columns)
        self._gram = self._columns.T @ self._columns
        self._fit()

    def add(self, terms: Terms) -> None:
        self.terms += terms
        self._columns = np.hstack([self._columns, self._whitened(terms.columns)])
        self._gram = self._columns.T @ self._columns
        self._fit()

    def learn_variances(self) -> None:
        """One step of MacKay's fixed point for the marginal likelihood."""
        old, hurdles = self.terms.variances, self.terms.hurdles
        learnt = hurdles > 0
        wanted = self.coefficients**2 / (self.scale * self._freedoms * np.where(learnt, hurdles, 1))
        new = np.where(learnt, wanted.clip(old / 30, old * 30), old)
        self.terms = replace(self.terms, variances=new)
        self._fit()

    def better_weights(self) -> Array:
        """The same step for the weights: each is scaled by what is seen over what is expected."""
        signs, weights = self.signs, self.weights
        slope = np.cosh((signs * weights) @ signs.T)
        pulls = signs * self.kernel_coefficients()[:, None]
        shown = ((slope @ pulls) * pulls).sum(0) / self.scale
        # The lower triangle of the inverse covariance, of the kernel and the terms together.
        precision, _ = lapack.dpotri(self._lower, lower=True)
        spanned = self._unwhitened(self._columns @ self._root.T)
        precision = blas.dsyrk(-1.0, spanned, 1.0, precision, lower=True, overwrite_c=True)
        precision *= slope.T
        expected = (blas.dsymm(1.0, precision, signs, lower=True) * signs).sum(0)
        # One degree of freedom more on both sides, so that little evidence moves a weight little.
        ratio = (shown * weights + 1) / (expected.clip(0) * weights + 1)
        better = (weights * ratio.clip(0.1, 10)).clip(max=HEAVIEST)
        return better * min(1, HEAVIEST_TOTAL / better.sum())

    def kernel_coefficients(self) -> Array:
        return self._unwhitened(self._residual)

    def shapley(self) -> Array:
        """(players,): the Shapley values of the fit."""
        of_kernel = kernel_shapley(self.signs, self.kernel_coefficients(), self.weights)
        return of_kernel + self.coefficients @ self.terms.shapley

    def _fit(self) -> None:
        spread = np.sqrt(self.terms.variances)
        system = self._gram * spread * spread[:, None] + np.eye(len(spread))
        np.fill_diagonal(system, system.diagonal() * (1 + _RIDGE))
        inverse, _ = lapack.dtrtri(np.linalg.cholesky(system), lower=True)
        self._root = inverse * spread  # rootᵀ · root is the coefficients' posterior covariance
        self.coefficients = self._root.T @ (self._root @ (self._columns.T @ self._odd))
        self._residual = self._odd - self._columns @ self.coefficients
        # How far the data, and not the prior, decide each coefficient.
        self._freedoms = (1 - (inverse**2).sum(0)).clip(1e-12)
        left = len(self._odd) - self._freedoms.sum()
        self.scale = max(self._residual @ self._residual / max(left, 1), 1e-100)

    def _whitened(self, values: Array) -> Array:
        return solve_triangular(self._lower, values, lower=True, check_finite=False)

    def _unwhitened(self, values: Array) -> Array:
        return solve_triangular(self._lower, values, lower=True, trans="T", check_finite=False)


def _factor(signs: Array, weights: Array) -> Array:
    """The lower Cholesky factor of the kernel's matrix. Its upper triangle is not to be read."""
    upper = np.zeros((len(signs), len(signs)))
    for start in range(0, len(signs), _BAND):
        band = slice(start, start + _BAND)
        upper[band, start:] = kernel(signs[band], signs[start:], weights)
    np.fill_diagonal(upper, np.sinh(weights.sum()) * (1 + _NUGGET))
    lower, _ = lapack.dpotrf(upper.T, lower=True, overwrite_a=True, clean=False)
    return lower
