"""Fair cost: a method's own work alone, on pinned threads, warmed up, and repeated when short."""

import gc
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Literal

import torch

from bench.core import limits, memory
from bench.core.calling import attribute
from bench.core.case import Case
from bench.core.evaluation import Cost
from bench.core.isolation import isolate
from bench.core.models import RowCounter
from bench.core.problem import Attribution
from bench.registry.entries import Bound, Method
from bench.shapley.budgets import COSTLY_KINDS

MAX_CALLS = 5
ENOUGH_SECONDS = 0.05  # calls are repeated until this much has been measured in a cell
ONCE_SECONDS = 0.25  # a quicker call is repeated at least once, since one hiccup would swamp it
GPU_ONCE_SECONDS = 10.0  # on a GPU, where a batch of a new size first loads its kernels
WARM_PASSES = 64
HEAVY_BATCH = 64  # rows; a model that takes fewer in a pass is too slow to warm up on two
CPU_TICK = 1 / 64 if sys.platform == "win32" else 0.0  # seconds between steps of the CPU clock


Timing = Literal["repeated", "set up", "counted"]
"""How a cell is timed. Rounds are small, so there a method is "set up" before it is timed, as in an
explainer. Where passes are "counted" against a limit, it is also never repeated by the clock."""


def warm_up(method: Bound[Method], case: Case, seed: int, timing: Timing = "repeated") -> None:
    """Pay for imports and first calls.

    In rounds it is cut short, unless there is a whole background to set up for.
    """
    problem, in_rounds = case.problem, timing != "repeated"
    rows = [0] if in_rounds or problem.batch_rows < HEAVY_BATCH else [0, 1]
    if in_rounds and case.targets is not None:  # a method may set itself up for each target
        targets = case.targets.tolist()
        rows = sorted(map(targets.index, set(targets)))
    few = case.take(torch.tensor(rows[: len(problem.inputs)]))
    passes = math.inf
    if in_rounds and not problem.is_sampled:
        passes = 0 if problem.kind in COSTLY_KINDS else WARM_PASSES
    # A method may need more rows than this. Any real fault shows in the measured call.
    with suppress(Exception, limits.OverLimit), limits.within(passes=passes):
        _call(method, few, seed, _Meter(problem.inputs.device))


def measure(
    method: Bound[Method], case: Case, seed: int, cases: int = 1, timing: Timing = "repeated"
) -> tuple[Attribution, Cost]:
    """The first call's answer, rows and memory, and the least time of any call.

    cases: how many the cell has. Their times are added or averaged, so each needs fewer repeats.
    """
    device = case.problem.inputs.device
    first = _Meter(device, watch_memory=True)
    meters = [first]
    gc.freeze()  # or a method would now and then pay for collecting the whole program's garbage
    try:
        answer, rows = _call(method, case, seed, first)
        once = GPU_ONCE_SECONDS if device.type == "cuda" else ONCE_SECONDS
        most = 1 if timing == "counted" else MAX_CALLS
        least = 2 if first.wall < once and timing == "repeated" else 1
        while len(meters) < least or (
            len(meters) < most and sum(meter.wall for meter in meters) < ENOUGH_SECONDS / cases
        ):
            meters.append(_Meter(device))
            _call(method, case, seed, meters[-1])
    finally:
        gc.unfreeze()
    cpu, wall = min(meter.cpu for meter in meters), min(meter.wall for meter in meters)
    return answer, Cost(cpu, wall, rows, first.peak_mb)


def _call(method: Bound[Method], case: Case, seed: int, meter: "_Meter") -> tuple[Attribution, int]:
    counter = RowCounter()
    problem = replace(case.problem, model=isolate(case.problem.model))
    answer = attribute(
        method, problem, targets=case.targets, seed=seed, counter=counter, meter=meter.running
    )
    return answer, counter.rows


@dataclass
class _Meter:
    """Adds up the parts of one call: a method runs once for each target."""

    device: torch.device
    watch_memory: bool = False
    cpu: float = 0.0
    wall: float = 0.0
    peak_mb: float | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        held = memory.reset_peak(self.device) if self.watch_memory else None
        cpu, wall = self._clocks()
        yield
        cpu_after, wall_after = self._clocks()
        cpu, wall = cpu_after - cpu, wall_after - wall
        # The true time is within a tick of the reading, and the wall clock tells where: a call of
        # 3 ms reads as 0 or as 15.6 ms, and counts as 3.
        self.cpu += min(max(wall, cpu - CPU_TICK), cpu + CPU_TICK)
        self.wall += wall
        if held is not None:
            self.peak_mb = max(self.peak_mb or 0.0, (memory.peak(self.device) - held) / 1e6)

    def _clocks(self) -> tuple[float, float]:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        children = math.fsum(os.times()[2:4])
        return time.process_time() + children, time.perf_counter()
