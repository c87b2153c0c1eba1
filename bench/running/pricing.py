"""What a run on a user's model will cost: the price of one pass, times the passes that it takes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from bench.core import coalitions, devices
from bench.core.models import Output, RowCounter
from bench.core.problem import Problem
from bench.core.seeding import content_digest, generator
from bench.core.threads import pinned
from bench.registry.entries import Bound, Method, Metric
from bench.storage import provenance
from bench.storage.cache import cached

from . import yardsticks

PILOT_SECONDS = 0.4
PILOT_ROWS = 4  # explained rows, each in as many coalitions as fill a batch
WAITING = 10  # a pass that takes this many times its processor time waits on something outside
OVERHEAD = 1.08  # of methods and metrics, beside the model's own passes


def price(problem: Problem, threads: int, precision: str | None = None) -> float:
    """Seconds for one model row. It is measured once for a model on a machine, so reruns agree."""
    some = torch.linspace(0, len(problem.inputs) - 1, min(PILOT_ROWS, len(problem.inputs))).long()
    few = problem.take(some.to(problem.inputs.device))
    with pinned(1):
        first = few.take(slice(1))
        answer = first.outputs(first.inputs)
    machine = provenance.machine(threads, devices.used_by(problem))
    identity = type(problem.original).__name__, content_digest([few.inputs, answer.float()])
    key = machine.model_dump(), provenance.versions(), identity, problem.batch_rows, precision
    with devices.arithmetic(precision):
        stored = cached("price", key, lambda: {"seconds": torch.tensor(_timed(few, threads))})
    return float(stored["seconds"])


def _timed(problem: Problem, threads: int) -> float:
    counter = RowCounter()
    problem = replace(problem, model=Output.of(problem.model, None, counter))
    most = max(1, problem.batch_rows // problem.reference.shape[1])
    count, draws, spent = 1, generator("pilot"), 0.0
    prices: dict[int, list[float]] = {}
    with pinned(threads):
        # Small batches first, since one whole batch of a slow model could take minutes.
        while len(prices.get(count, ())) < len(problem.inputs):
            done = prices.setdefault(count, [])
            row = problem.take(slice(len(done), len(done) + 1))
            present = torch.rand(count, problem.features, generator=draws) < 0.5
            counter.rows, start = 0, _clocks(problem)
            coalitions.values(row, present)
            wall, cpu = (now - then for now, then in zip(_clocks(problem), start, strict=True))
            # Processor time where it tells, since a busy moment would otherwise be kept for good.
            works_alone = threads == 1 and not problem.inputs.is_cuda and wall < WAITING * cpu
            seconds = min(wall, cpu) if works_alone else wall
            done.append(seconds / counter.rows)
            spent += seconds
            if count < most and seconds < PILOT_SECONDS / 8:
                count = min(most, 4 * count)
            elif spent > 5 * PILOT_SECONDS:
                break
    return sum(prices[count]) / len(prices[count])


def _clocks(problem: Problem) -> tuple[float, float]:
    if problem.inputs.is_cuda:
        torch.cuda.synchronize(problem.inputs.device)
    return time.perf_counter(), time.process_time()


@dataclass(frozen=True)
class Passes:
    """The forward passes that one row of a problem takes. `players` are those of a few rows."""

    problem: Problem
    players: Sequence[int]

    def of_method(self, method: Bound[Method]) -> float:
        entry, size = method.entry, self.problem.reference.shape[1]
        if entry.passes is not None:
            own = self._mean(method)
        elif entry.control:
            own = 0
        else:
            own = 3 if "gradients" in entry.needs else 1 + sum(self.players) / len(self.players)
            own *= size if entry.takes == "features" else 1
        return own * size if entry.takes != "features" and entry.averages else own

    def of_scoring(self, metrics: Sequence[Bound[Metric]]) -> float:
        """For each method's answer."""
        own = [self._mean(m) for m in metrics if m.entry.passes and not m.entry.shares]
        return sum(own) * self.problem.reference.shape[1]

    def of_preparing(self, metrics: Sequence[Bound[Metric]]) -> float:
        """Before any method: the outputs on the rows and the reference, and what metrics share."""
        shared = {(m.entry.shares, self._mean(m)) for m in metrics if m.entry.shares}
        return 1 + (1 + sum(passes for _, passes in shared)) * self.problem.reference.shape[1]

    def of_yardstick(self, metrics: Sequence[Bound[Metric]]) -> float:
        deciding = [metric for metric in metrics if metric.entry.role == "decides"]
        if not deciding:
            return 0
        own = sum(map(_yardstick_passes, self.players)) / len(self.players)
        return own * self.problem.reference.shape[1] + self.of_scoring(deciding)

    def _mean(self, bound: Bound[Method] | Bound[Metric]) -> float:
        declared = bound.entry.passes
        assert declared is not None
        each = [declared(self.problem, players, **bound.resolved) for players in self.players]
        return sum(each) / len(each)


def _yardstick_passes(players: int) -> int:
    trip = 2 * min(players, yardsticks.MOST_STEPS)
    return trip * max(1, yardsticks.COALITIONS // trip)
