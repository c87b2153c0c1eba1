"""What is loaded and compiled, in fresh processes."""

KERNEL = """
from bench.shapley.trees.kernels.compiling import compiled

@compiled
def double(number):
    return 2 * number

assert double(2) == 4
print(sum(double.stats.cache_hits.values()))
"""


def test_compiling_is_paid_once_where_only_our_cache_can_be_written(start, tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    # A file in a folder's place stops even the superuser from writing there.
    blocked = tmp_path / "__pycache__"
    blocked.touch()
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))

    def hits(cache):
        process = start("kernel.py", env=nowhere | {"BENCH_CACHE_DIR": str(cache)})
        return process.communicate()[0].strip()

    assert [hits(tmp_path / "cache"), hits(tmp_path / "cache"), hits(blocked)] == ["0", "1", "0"]


def test_other_models_load_no_kernels_and_no_boosters(start):
    program = """
import sys, bench, torch
from bench.shapley import trees
print(trees.suits(bench.Problem(torch.nn.Linear(2, 1), torch.ones(3, 2))))
print({"numba", "xgboost", "lightgbm", "catboost", "sklearn", "scipy"} & set(sys.modules))
"""
    assert start("-c", program).communicate()[0].split() == ["False", "set()"]
