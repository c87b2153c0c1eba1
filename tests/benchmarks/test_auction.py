import time
import tracemalloc
from collections import deque

import numpy as np
import pytest

from bench.tasks.auction.setting import Setting
from bench.tasks.auction.simulator import iterations
from bench.tasks.auction.tasks import allocator, bidder

# AuctionGym's own CPU seconds on its example configs, measured once on one thread of a like
# machine. It takes a quarter of an hour over them, too long to time in the same run. So the
# target lies well below the ratios, and is all that the docs claim.
TIMES_FASTER = 500
AUCTIONGYM = {
    "FP_DR_TS": (Setting(dim=5, iterations=12), 435.3),
    "FP_IPS_TS": (Setting(dim=5, iterations=8, bidder="ppo"), 347.9),
    "FP_DM_Oracle": (
        Setting(dim=5, iterations=6, agents=6, allocator="oracle", bidder="value-search"),
        112.1,
    ),
}


def simulation(setting):
    config = setting.simulation(0)
    return lambda: deque(iterations(config), maxlen=0)


def cpu_seconds(benchmark, call):
    start = time.process_time()
    benchmark.pedantic(call, rounds=3)
    return (time.process_time() - start) / 3


@pytest.mark.parametrize("name", AUCTIONGYM)
def test_simulation_against_auctiongym(benchmark, ratio, name):
    setting, theirs = AUCTIONGYM[name]
    ours = cpu_seconds(benchmark, simulation(setting))
    ratio(f"({ours:.3g} s against {theirs} s) times faster", theirs / ours, at_least=TIMES_FASTER)


@pytest.mark.parametrize(
    "kind", ["empirical", "value-policy", "reinforce", "reinforce-offpolicy", "trpo"]
)
def test_other_bidders_against_the_doubly_robust(race, kind):
    other, robust = Setting(dim=5, iterations=12, bidder=kind), Setting(dim=5, iterations=12)
    race(simulation(other), simulation(robust), within=1.5, rounds=2)


def test_ten_times_the_rounds(race, ratio):
    small, large = (simulation(Setting(dim=5, iterations=6, rounds=n)) for n in (10**4, 10**5))
    race(large, small, within=12, rounds=2)
    peaks = []
    for call in (small, large):
        tracemalloc.start()
        call()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    ratio("times the memory", peaks[1] / peaks[0], at_most=11)


@pytest.mark.parametrize("task", [allocator, bidder])
def test_cases_from_a_warm_cache(benchmark, ratio, torch_import, task):
    list(task(0))
    seconds = cpu_seconds(benchmark, lambda: list(task(0)))
    ratio(f"({seconds:.2g} s) torch imports", seconds / torch_import, at_most=0.1)


@pytest.mark.parametrize(
    ("dim", "ads"), [(5, 12), (10, 12), (20, 12), (40, 12), (50, 12), (40, 30)]
)
def test_training_is_stable_over_five_seeds(benchmark, ratio, dim, ads):
    def late_utility():
        configs = map(Setting(dim=dim, catalogue=ads).simulation, range(5))
        late = (done for config in configs for done in iterations(config) if done.index >= 40)
        utility = [[score["net_utility"] for score in done.scores] for done in late]
        return np.reshape(utility, (5, 10, 3))

    utility = benchmark.pedantic(late_utility, rounds=1)
    ratio("least net utility in the last ten iterations", utility.min(), at_least=1)
    ratio("widest swing of one agent's", (utility.max(1) / utility.min(1)).max(), at_most=3)
