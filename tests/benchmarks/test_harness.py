"""What the harness itself costs. These use both cores, so run them on an idle machine."""

import time

import pytest

import bench

SPIN = """
import bench
@bench.method("spin")
def spin(problem, *, tag: int = 0):
    if len(problem.inputs) > 2:
        sum(range(20_000_000))
    return problem.inputs
@bench.method("idle")
def idle(problem, *, tag: int = 0):
    return problem.inputs
@bench.task("tiny", metrics=("total_ordering", "local_accuracy"), rank_by="total_ordering")
def tiny(seed):
    import torch
    problem = bench.Problem(torch.nn.Linear(8, 1), torch.randn(100, 8))
    yield bench.Case("model", problem, {"importance": torch.rand(8)})
"""


@pytest.fixture
def sweep(tmp_path):
    """The wall time and results of a run of that many cells, from start to report."""
    (tmp_path / "spin.py").write_text(SPIN)

    def run(method, cells, jobs):
        spec = f"{method}[tag=[{','.join(map(str, range(cells // 5 - 1)))}]]"
        place = {"plugins": tmp_path / "spin.py", "out": tmp_path / f"{cells}-{jobs}"}
        begun = time.perf_counter()
        results = bench.run("tiny", spec, seeds=5, jobs=jobs, quiet=True, **place)
        seconds = time.perf_counter() - begun
        assert results.cells.status.tolist() == ["ok"] * cells
        return seconds, results

    return run


def test_cost_of_a_cell(benchmark, ratio, sweep, torch_import):
    few, _ = sweep("idle", 500, 1)
    many, _ = benchmark.pedantic(sweep, ("idle", 5000, 1), rounds=1)
    each = many / 5000
    ratio(f"({1000 * each:.1f} ms) torch imports for 1,000", 1000 * each / torch_import, at_most=20)
    ratio("5,000 cells over 500", many / few, at_most=11)


def test_two_workers(benchmark, ratio, sweep):
    alone, first = sweep("spin", 120, 1)
    paired, second = benchmark.pedantic(sweep, ("spin", 120, 2), rounds=1)
    one, two = (
        results.frame.query("metric == 'cpu_seconds' and method != 'random'").value.median()
        for results in (first, second)
    )
    ratio("measured CPU time, two workers over one", two / one, at_least=0.85, at_most=1.15)
    ratio(f"({paired:.1f} s against {alone:.1f} s) times sooner", alone / paired, at_least=1.7)


@pytest.mark.parametrize(("arguments", "imports"), [("--help", 0.3), ("list", 2)])
def test_start_up(benchmark, ratio, start, torch_import, arguments, imports):
    def call():
        assert start("-m", "bench", arguments).communicate()[0]

    benchmark.pedantic(call, rounds=3)
    seconds = benchmark.stats["min"]
    ratio(f"({seconds:.2f} s) torch imports", seconds / torch_import, at_most=imports)


def test_the_main_job(benchmark, ratio, start, tmp_path, torch_import):
    def call():
        begun = time.perf_counter()
        line = "-m bench run --tasks all --methods deeplift,ig"
        process = start(*line.split(), env={"BENCH_CACHE_DIR": str(tmp_path / "cache")})
        process.communicate()
        assert process.returncode == 0
        return time.perf_counter() - begun

    cold, cached = call(), benchmark.pedantic(call, rounds=1)
    ratio(f"({cold:.1f} s) torch imports, cold", cold / torch_import, at_most=25)
    ratio(f"({cached:.1f} s) torch imports, cached", cached / torch_import, at_most=7)
