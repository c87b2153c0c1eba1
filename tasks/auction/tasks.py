"""The thesis' two tasks and their options. One trained simulation serves both.

The work is in `cases`, which is imported late so that `simulate` never waits for torch.
"""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

import bench

from .setting import Relaxation, Sample, Setting

_THESIS, _SAMPLE = Setting(), Sample()
_task = partial(
    bench.task,
    metrics=("total_ordering", "top_k_recall", "spearman", "shapley_error", "local_accuracy"),
    extra_metrics=("cosine", "local_accuracy_max"),
    rank_by="total_ordering",
    units="agents",
)


@_task("allocator")
def allocator(
    seed: int,
    *,
    setting: Setting = _THESIS,
    sample: Sample = _SAMPLE,
    ads: bench.Count | Literal["all"] = 4,
) -> Iterator["bench.Case | bench.Skip"]:
    """An auction agent's estimated click rate for each ad, against the ad's true weights."""
    from .cases import Auction

    auction = Auction.of(setting, seed, sample)
    for agent in auction.agents:
        try:
            yield from auction.allocator_cases(agent, None if ads == "all" else ads)
        except bench.Skip as skip:
            yield skip


# With 9 agents, total ordering does not tell IG from noise once five methods are in the run.
@_task("bidder", seeds=4)
def bidder(
    seed: int,
    *,
    setting: Setting = _THESIS,
    sample: Sample = _SAMPLE,
    relaxation: Relaxation = "max",
    target: Literal["mean", "sampled"] = "mean",
    factor: Annotated[float, Field(ge=-100, le=100)] = 0.0,
    reference_rows: Annotated[int, Field(ge=1, le=100_000_000)] = 200_000,
    curves: bool = False,
) -> Iterator["bench.Case | bench.Skip | bench.Figure"]:
    """An auction agent's bid, against a perturbation test of the agent itself."""
    from .cases import Auction
    from .trained import references

    auction = Auction.of(setting, seed, sample)
    drawn = references(auction.config, auction.agents, rows=reference_rows, factor=factor)
    for agent, draws in zip(auction.agents, drawn, strict=True):
        try:
            yield auction.bidder_case(agent, draws, relaxation, sampled=target == "sampled")
        except bench.Skip as skip:
            yield skip
    if curves:
        yield auction.training_figure()
