"""Whether attributions foretell what happens to the output when features are removed.

Sensitivities and masks are scored as they are returned, since those are the numbers that a user
would show. Multiplying a gradient by (input − baseline) first would score another method.

A row costs a fixed number of model rows, however many features it has.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import bench
from bench.core import coalitions, ties
from bench.core.models import Output
from bench.core.seeding import permutations
from bench.registry.options import Share
from bench.shapley.budgets import COSTLY_KINDS

from ._padding import ignoring_padding

Several = Annotated[int, Field(ge=2)]
_HELD = 2**18  # numbers in each table that is held at a time


def _by_steps(problem: bench.Problem, players: int, *, steps: int) -> int:
    return min(steps, players)


def _by_subsets(problem: bench.Problem, players: int, *, subsets: int, share: float) -> int:
    return subsets


def _pairs(problem: bench.Problem, players: int, asked: int | None) -> int:
    if asked or problem.kind not in COSTLY_KINDS:
        return asked or 32
    return 12 if players <= 32 else 16


def _second_pairs(problem: bench.Problem, players: int, asked: int | None) -> int:
    return asked or max(5, _pairs(problem, players, None) // 3)


@bench.metric(
    "faithfulness",
    better="higher",
    per_row=True,
    role="decides",
    takes="features",
    passes=lambda problem, players, pairs: 2 * _pairs(problem, players, pairs),
    shares="halves",
)
@ignoring_padding
def faithfulness(evaluation: bench.Evaluation, *, pairs: Several | None = None) -> Tensor:
    """How well attributions foretell which half of the features gives the higher output.

    It is the correlation of a random half's summed attribution with the output's lead over that of
    the other half. Interactions of two features cancel in that lead. Halves cannot show a
    constant that is added to every attribution, so the score shrinks if the total is out of step.

    pairs: of halves, for each row; by default 12 or 16 on texts and images, and otherwise 32.
    """
    problem = evaluation.problem
    return _on_halves(evaluation, "halves", _pairs(problem, problem.features, pairs))


@bench.metric(
    "second_removal",
    better="higher",
    needs="second",
    per_row=True,
    role="informs",
    takes="features",
    passes=lambda problem, players, pairs: 2 * _second_pairs(problem, players, pairs) + 1,
    shares="second halves",
)
def second_removal(evaluation: bench.Evaluation, *, pairs: Several | None = None) -> Tensor:
    """Faithfulness under a removal that no method saw: blur for grey, or deletion for a mask.

    pairs: by default, a third as many as for faithfulness, and at least 5.
    """

    @ignoring_padding
    def score(part: bench.Evaluation) -> Tensor:
        count = _second_pairs(part.problem, part.problem.features, pairs)
        return _on_halves(part, "second halves", count)

    second = evaluation.case.second
    assert second is not None
    problem = replace(second, model=Output.of(second.model, evaluation.case.targets))
    start = evaluation.shared.once("second start", partial(coalitions.base_values, problem))
    return score(replace(evaluation, problem=problem, baseline_output=start.to(evaluation.output)))


def _on_halves(evaluation: bench.Evaluation, name: str, pairs: int) -> Tensor:
    """(rows,). The outputs do not depend on the method, so they are found once."""
    problem, shared, own = evaluation.problem, evaluation.shared, evaluation.case.problem
    population = own.population if own.is_sampled and name == "halves" else None
    draws, device, scores = shared.generator((name, pairs)), problem.inputs.device, []
    step = max(1, _HELD // (pairs * problem.features))
    if population is not None:
        step = max(1, 16 * _HELD // (pairs * problem.reference[0].numel()))
    for start in range(0, len(problem.inputs), step):
        rows, key = slice(start, start + step), (name, pairs, start)
        attributions = evaluation.attributions[rows].flatten(1)
        half = permutations(draws, len(attributions), pairs, problem.features).to(device)
        half = half < problem.features // 2
        find = partial(_gaps, problem.take(rows), half, population, shared.generator(key))
        claimed = 2 * (half.double() @ _levelled(attributions)[..., None])[..., 0]
        gaps = shared.once(key, find).to(device)
        change = evaluation.output[rows].double() - evaluation.baseline_output[rows]
        in_step = ties.cosine(
            _spread_and_level(claimed, attributions.double().sum(1), problem.features),
            _spread_and_level(gaps, change, problem.features),
        )
        scores.append(ties.pearson(claimed, gaps) * in_step.clamp(min=0))
    return torch.cat(scores)


def _spread_and_level(gaps: Tensor, total: Tensor, features: int) -> Tensor:
    """(rows, 2): the lengths of a row's effects around their mean, and along it."""
    return torch.stack([gaps.std(1), total / features**0.5], 1)


def _gaps(
    problem: bench.Problem, half: Tensor, population: Tensor | None, draws: torch.Generator
) -> Tensor:
    """(rows, pairs): the output with only `half` (rows, pairs, features), less that without it.

    On a population, each pair draws its own rows, so that their errors cancel over the pairs.
    """
    rows, pairs, _ = half.shape
    if population is None:
        kept, others = coalitions.values(problem, torch.cat([half, ~half], 1)).double().chunk(2, 1)
        return kept - others
    each = problem.take(torch.arange(rows, device=half.device).repeat_interleave(pairs))
    shape = rows * pairs, problem.reference.shape[1]
    drawn = population[torch.randint(len(population), shape, generator=draws)]
    present = torch.stack([half, ~half], 2).flatten(0, 1)
    outputs = coalitions.values(replace(each, background=drawn), present).double()
    return (outputs[:, 0] - outputs[:, 1]).view(rows, pairs)


@bench.metric(
    "faithfulness_estimate",
    better="higher",
    per_row=True,
    procedure="perturbation",
    takes="features",
    passes=_by_steps,
)
@ignoring_padding
def faithfulness_estimate(evaluation: bench.Evaluation, *, steps: Several = 256) -> Tensor:
    """Correlation of a feature's attribution with the drop in output when it alone is removed.

    Alvarez-Melis and Jaakkola (2018). With more features than `steps`, they go in that many groups,
    in order of attribution.
    """

    def score(problem: bench.Problem, attributions: Tensor, output: Tensor) -> Tensor:
        edges = _edges(problem, steps)
        group = torch.bucketize(_places(attributions, problem.generator), edges[1:], right=True)
        groups, narrow = torch.arange(len(edges) - 1).to(edges), group.int()
        left = coalitions.drawn_values(
            problem, len(groups), lambda rows, some: narrow[rows, None] != groups[some, None]
        )
        claimed = torch.zeros_like(left, dtype=torch.float64)
        claimed.scatter_add_(1, group, _levelled(attributions))
        # Means, since groups differ in size by one and that alone would make sums correlate.
        return ties.pearson(claimed / edges.diff(), (output - left).double() / edges.diff())

    return _in_parts(evaluation, score)


@bench.metric(
    "faithfulness_correlation",
    better="higher",
    per_row=True,
    role="decides",
    takes="features",
    passes=_by_subsets,
    shares="subsets",
)
@ignoring_padding
def faithfulness_correlation(
    evaluation: bench.Evaluation, *, subsets: Several = 100, share: Share = 0.5
) -> Tensor:
    """Correlation of a random subset's summed attribution with the drop in output without it.

    Bhatt et al. (2020). Each subset holds `share` of the features.
    """
    parts = _without_subsets(evaluation, subsets, share, _levelled)
    return torch.cat([ties.pearson(claimed, drop) for claimed, drop in parts])


@bench.metric(
    "infidelity",
    better="lower",
    needs="contributions",
    per_row=True,
    error=True,
    takes="features",
    passes=_by_subsets,
    shares="subsets",
)
@ignoring_padding
def infidelity(
    evaluation: bench.Evaluation, *, subsets: bench.Count = 100, share: Share = 0.5
) -> Tensor:
    """Mean squared gap between a random subset's summed attribution and the drop without it.

    After Yeh et al. (2019), for contributions. Unlike a correlation, it sees a wrong scale.
    """
    parts = _without_subsets(evaluation, subsets, share, Tensor.double)
    return torch.cat([(claimed - drop).square().mean(1) for claimed, drop in parts])


@bench.metric(
    "deletion",
    better="lower",
    per_row=True,
    role="decides",
    takes="features",
    passes=_by_steps,
)
@ignoring_padding
def deletion(evaluation: bench.Evaluation, *, steps: Several = 64) -> bench.Score:
    """Area under the output as features are removed, the largest attribution first.

    Petsiuk et al. (2018). With more features than `steps`, they go in that many groups.
    """
    return _sweep(evaluation, steps, torch.ge, evaluation.output, evaluation.baseline_output)


@bench.metric(
    "insertion",
    better="higher",
    per_row=True,
    role="decides",
    takes="features",
    passes=_by_steps,
)
@ignoring_padding
def insertion(evaluation: bench.Evaluation, *, steps: Several = 64) -> bench.Score:
    """Area under the output as features join the baseline, the largest attribution first.

    Petsiuk et al. (2018). With more features than `steps`, they come in that many groups.
    """
    return _sweep(evaluation, steps, torch.lt, evaluation.baseline_output, evaluation.output)


def _sweep(
    evaluation: bench.Evaluation,
    steps: int,
    present: Callable[[Tensor, Tensor], Tensor],
    first: Tensor,
    last: Tensor,
) -> bench.Score:
    """`present(place, count)` says whether a feature is there once `count` have had their turn."""
    edges = _edges(evaluation.problem, steps)
    counts = edges[1:-1, None]

    def between(problem: bench.Problem, attributions: Tensor, _: Tensor) -> Tensor:
        place = _places(attributions, problem.generator)
        return coalitions.drawn_values(
            problem, len(counts), lambda rows, some: present(place[rows, None], counts[some])
        )

    curve = torch.cat([first[:, None], _in_parts(evaluation, between), last[:, None]], 1)
    area = torch.trapezoid(curve.double(), edges.double() / evaluation.problem.features)
    return bench.Score(area, curve)


def _in_parts(
    evaluation: bench.Evaluation, score: Callable[[bench.Problem, Tensor, Tensor], Tensor]
) -> Tensor:
    """Join `score(problem, attributions (rows, features), output (rows, 1))` over batches."""
    size = evaluation.problem.batch_rows
    parts = zip(
        evaluation.problem.chunks(),
        evaluation.attributions.flatten(1).split(size),
        evaluation.output[:, None].split(size),
        strict=True,
    )
    return torch.cat([score(*part) for part in parts])


def _edges(problem: bench.Problem, steps: int) -> Tensor:
    """How many features have had their turn before each step, and after the last."""
    steps = min(steps, problem.features)
    return (torch.arange(steps + 1, device=problem.inputs.device) * problem.features // steps).int()


def _places(attributions: Tensor, generator: torch.Generator) -> Tensor:
    """Each feature's turn, 0 for the largest attribution. Ties are broken by lot, row by row."""
    lot = permutations(generator, *attributions.shape).to(attributions.device)
    falling = attributions.gather(1, lot).neg_().double().numpy(force=True).argsort(1)
    order = lot.gather(1, torch.from_numpy(falling).to(lot.device))
    turns = torch.arange(order.shape[1], device=order.device, dtype=torch.int32).expand_as(order)
    return torch.empty_like(turns).scatter_(1, order, turns)


def _levelled(attributions: Tensor) -> Tensor:
    """Shifted so that a constant row is exactly zero, and rounding in its sums cannot correlate."""
    return attributions.double() - attributions[:, :1]


def _without_subsets(
    evaluation: bench.Evaluation, subsets: int, share: float, prepared: Callable[[Tensor], Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For some rows at a time: each subset's summed attribution, and the drop in output without it.

    Both are (rows, subsets). The drops do not depend on the method, so they are found once. Each
    row reads one bank of subsets in a random order of its own, so that rows do not share their
    luck, at a fraction of the cost of drawing them all afresh.
    """
    problem, shared, name = evaluation.problem, evaluation.shared, ("subsets", subsets, share)
    generator, device = shared.generator(name), problem.inputs.device
    # All have one size: were it to vary, any positive constant would correlate with the drops.
    size = max(1, min(int(share * problem.features + 1e-9), problem.features - 1))
    bank = (permutations(generator, subsets, problem.features) < size).to(device)
    step = max(1, _HELD // max(subsets, problem.features))
    for start in range(0, len(problem.inputs), step):
        rows = slice(start, start + step)
        attributions = prepared(evaluation.attributions[rows].flatten(1))
        lot = permutations(generator, *attributions.shape).to(device)
        left = shared.once((name, start), partial(_outputs_without, problem.take(rows), bank, lot))
        in_bank_order = torch.empty_like(attributions).scatter_(1, lot, attributions)
        claimed = [in_bank_order @ part.double().T for part in bank.split(step)]
        yield torch.cat(claimed, 1), evaluation.output[rows, None].double() - left.to(device)


def _outputs_without(problem: bench.Problem, bank: Tensor, lot: Tensor) -> Tensor:
    def kept(rows: slice, some: slice) -> Tensor:
        index = lot[rows, None].expand(-1, len(bank[some]), -1)
        return (~bank[some]).int().expand(len(index), -1, -1).gather(2, index)

    return coalitions.drawn_values(problem, len(bank), kept)
