"""Sampling a million rows: quick beside reading them whole, and in memory that does not grow."""

import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

from bench.subjects.task import make_task

COLUMNS = 30
PEAK = """import re, sys
from pathlib import Path
from bench.subjects.task import make_task
make_task(lambda x: x.sum(1), sys.argv[1])
print(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])"""


def write(path, rows):
    block = pd.DataFrame(np.random.default_rng(0).normal(size=(10_000, COLUMNS)).round(5))
    block, repeats = block.add_prefix("x"), rows // len(block)
    if path.suffix == ".csv":
        header, _, lines = block.to_csv(index=False).partition("\n")
        path.write_text(header + "\n" + lines * repeats)
    elif path.suffix == ".npy":
        np.save(path, np.tile(block, (repeats, 1)))
    else:
        with duckdb.connect(config={"threads": 1}) as database:
            database.register("block", block)
            database.sql(f"SELECT block.* FROM block, range({repeats})").write_parquet(str(path))
    return path


@pytest.fixture(scope="module", params=["csv", "parquet", "npy"])
def million(request, tmp_path_factory):
    path = write(tmp_path_factory.mktemp("million") / f"rows.{request.param}", 1_000_000)
    yield path
    path.unlink()


def test_time_against_loading_the_whole_file(race, million):
    def parquet(path):
        with duckdb.connect(config={"threads": 1}) as database:
            return database.read_parquet(str(path)).df()

    load = {".csv": pd.read_csv, ".npy": np.load, ".parquet": parquet}[million.suffix]
    race(lambda: make_task(lambda x: x.sum(1), million), lambda: load(million).mean(0), rounds=1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_follow_the_rows(benchmark, ratio, million, tmp_path):
    def peak_mb(path):
        command = [sys.executable, "-c", PEAK, str(path)]
        return int(subprocess.check_output(command, cwd=Path(__file__).parents[2])) / 1024

    if million.suffix == ".parquet":  # DuckDB's buffers fill over the first million rows
        few, many = million, write(tmp_path / million.name, 4_000_000)
    else:
        few, many = write(tmp_path / million.name, 250_000), million
    small, large = peak_mb(few), benchmark.pedantic(peak_mb, (many,), rounds=1)
    ratio(
        f"({large:.0f} MB against {small:.0f} MB) peak for 4× the rows", large / small, at_most=1.2
    )
