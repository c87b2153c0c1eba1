import math
import subprocess
import sys
import time
from functools import partial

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


def cpu_seconds(call):
    """The call's CPU time, and its result."""
    start = time.process_time()
    result = call()
    return time.process_time() - start, result


@pytest.fixture(scope="session")
def torch_import():
    """The CPU seconds in which a new process imports torch: the unit for work that has no peer."""
    command = [sys.executable, "-c", "import time, torch; print(time.process_time())"]
    return min(float(subprocess.check_output(command)) for _ in range(3))


@pytest.fixture
def ratio(request, benchmark):
    """ratio(what, value, at_least=, at_most=): record a ratio, and hold it to its target."""

    def record(what, value, *, at_least=None, at_most=None):
        bounds = {"≥": at_least, "≤": at_most}
        target = " ".join(f"{sign} {bound}" for sign, bound in bounds.items() if bound is not None)
        benchmark.extra_info[what] = value
        RATIOS.append(f"{request.node.name}: {what} {value:.3g} {target}")
        assert at_least is None or value >= at_least, f"{what}: {value:.3g}"
        assert at_most is None or value <= at_most, f"{what}: {value:.3g}"

    return record


@pytest.fixture
def race(benchmark, ratio):
    """race(ours, other, faster=N or within=N): time both in turns, and check the ratio.

    `faster`: ours is at least N times faster than a peer. `within`: ours takes at most N times a
    floor. They take turns, so that noise falls on both alike, and the least time of each counts.
    """

    def run(ours, other, *, faster=None, within=None, rounds=3):
        assert (faster is None) != (within is None), "give a race one target"
        mine = theirs = math.inf
        for number in range(1, rounds + 1):
            # pytest-benchmark takes one call of each test, which is the last of ours.
            call = partial(benchmark.pedantic, ours) if number == rounds else ours
            taken, result = cpu_seconds(call)
            mine, theirs = min(mine, taken), min(theirs, cpu_seconds(other)[0])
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
        before = min(measure(method, few, 0)[1].peak_memory_mb for _ in range(3))
        again = [measure(method, many, 0)[1].peak_memory_mb for _ in range(2)]
        after = min(cost.peak_memory_mb, *again)
        grown = after - before - answer.values.nbytes / 1e6
        ratio(f"({before:.1f} MB at first) MB more, beyond the answer", grown, at_most=12)

    return check


def pytest_terminal_summary(terminalreporter):
    if RATIOS:
        terminalreporter.section("ratios")
        for line in RATIOS:
            terminalreporter.line(line)
