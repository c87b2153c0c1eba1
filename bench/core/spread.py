"""The error of values that are averaged over a few rows which stand for a population."""

import torch
from torch import Tensor

from .problem import Problem

_COUNTED_ROWS = 4096  # of the population, for the share of a rare value


class Spread:
    """How each row's attributions vary over the rows of a reference that `is_sampled`."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        shape = (2, len(problem.inputs), *problem.feature_shape)
        self.total, self.squares = problem.inputs.new_zeros(shape, dtype=torch.float64)

    def add(self, values: Tensor, rows: slice = slice(None)) -> None:
        """`values` are by feature, for whole copies of these rows, each on one reference row."""
        total = self.total[rows]
        each = values.detach().double().unflatten(0, (-1, len(total)))
        total += each.sum(0)
        self.squares[rows] += each.square().sum(0)

    def errors(self) -> Tensor:
        """The standard errors of the mean, as if the reference were drawn at random."""
        problem, size = self.problem, self.problem.reference.shape[1]
        assert problem.population is not None
        variance = (self.squares - self.total.square() / size).clamp(min=0) / (size - 1)
        unseen = 1 - size / (problem.population_total or len(problem.population))
        # A rare value that the reference lacks may matter as much as the row's largest feature.
        largest = self.squares.amax(1, keepdim=True) / size
        variance = variance * unseen / size + self._lacking().square() * largest
        return variance.sqrt().to(problem.inputs.dtype)

    def _lacking(self) -> Tensor:
        """(rows, features): the population's share of other values, where the reference has one."""
        problem, reference = self.problem, self.problem.reference[0]
        assert problem.population is not None
        constant = (reference == reference[0]).all(0)
        shares = reference.new_zeros(len(constant))
        others = problem.population[:_COUNTED_ROWS, constant] != reference[0, constant]
        shares[constant] = others.to(shares).mean(0)
        return problem.by_feature(shares.expand_as(problem.inputs)).double()
