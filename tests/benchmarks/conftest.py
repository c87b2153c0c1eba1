import math
import time

import pytest
from threadpoolctl import threadpool_limits

import bench
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.running.measure import measure, warm_up

RATIOS = []


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


def least_cpu_seconds(*calls, rounds):
    """Each call's least CPU time. They take turns, so that noise falls on all alike."""
    best = [math.inf] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            start = time.process_time()
            call()
            best[index] = min(best[index], time.process_time() - start)
    return best


@pytest.fixture
def ratio(request, benchmark):
    """ratio(what, value, at_least=, at_most=): record a ratio, and hold it to its target."""

    def record(what, value, *, at_least=None, at_most=None):
        target = " ".join(f"{s} {bound}" for s, bound in (("≥", at_least), ("≤", at_most)) if bound)
        benchmark.extra_info[what] = value
        RATIOS.append(f"{request.node.name}: {what} {value:.3g} {target}")
        assert (at_least or -math.inf) <= value <= (at_most or math.inf), f"{what}: {value:.3g}"

    return record


@pytest.fixture
def race(benchmark, ratio):
    """race(ours, other, faster=N or within=N): time both in turns, and check the ratio.

    `faster`: ours is at least N times faster than a peer. `within`: ours takes at most N times a
    floor. With neither, the cost over the floor is only recorded. The first round warms up.
    """

    def run(ours, other, *, faster=None, within=None, rounds=3):
        mine, theirs = least_cpu_seconds(ours, other, rounds=rounds)
        result = benchmark.pedantic(ours, rounds=1)
        seconds = f"({mine:.3g} s against {theirs:.3g} s)"
        if faster:
            ratio(f"{seconds} times faster", theirs / mine, at_least=faster)
        else:
            ratio(f"{seconds} times the floor", mine / theirs, at_most=within)
        return result

    return run


@pytest.fixture
def flat_memory(benchmark, ratio):
    """Check how many more megabytes, beyond its answer, a method needs for the larger problem."""

    def check(spec, few, many):
        method, few, many = resolve_one(METHODS, spec), bench.Case("", few), bench.Case("", many)
        warm_up(method, few, 0)
        answer, cost = benchmark.pedantic(measure, (method, many, 0), rounds=1)
        if cost.peak_memory_mb is None:
            pytest.skip("peak memory cannot be read here")
        # The least of three, since the allocator's fragments add up to 15 MB to any one call.
        before, after = (
            min(measure(method, case, 0)[1].peak_memory_mb for _ in range(3))
            for case in (few, many)
        )
        grown = after - before - answer.values.nbytes / 1e6
        ratio(f"({before:.1f} MB at first) MB more, beyond the answer", grown, at_most=12)

    return check


def pytest_terminal_summary(terminalreporter):
    if RATIOS:
        terminalreporter.section("ratios")
        for line in RATIOS:
            terminalreporter.line(line)
