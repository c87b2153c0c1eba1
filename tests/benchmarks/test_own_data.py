"""Sampling a million rows: quick beside reading them whole, and in memory that does not grow."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bench.subjects.files.opening import open_file
from bench.subjects.files.sample import draw
from bench.subjects.files.source import Reading

COLUMNS = 30
PEAK = """import re, sys
from pathlib import Path
from bench.subjects.files import opening, sample, source
with opening.open_file(Path(sys.argv[1]), source.Reading()) as rows:
    sample.draw(rows, lambda features: 10_000)
print(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])"""


def write(path, rows):
    """Fractions; in a table, also integers, text and missing cells."""
    generator = np.random.default_rng(0)
    block = pd.DataFrame(generator.normal(size=(10_000, COLUMNS)).round(5)).add_prefix("x")
    repeats = rows // len(block)
    if path.suffix == ".npy":
        np.save(path, np.tile(block, (repeats, 1)))
        return path
    block.iloc[::50, :3] = np.nan
    for name in block.columns[3:8]:
        block[name] = generator.integers(1000, size=len(block))
    for name in block.columns[8:13]:
        block[name] = generator.choice(["own", "rent", "with parents"], len(block))
    if path.suffix == ".csv":
        header, _, lines = block.to_csv(index=False).partition("\n")
        path.write_text(header + "\n" + lines * repeats)
    else:
        pd.concat([block] * repeats, ignore_index=True).to_parquet(path)
    return path


@pytest.fixture(scope="module", params=["csv", "parquet", "npy"])
def million(request, tmp_path_factory):
    path = write(tmp_path_factory.mktemp("million") / f"rows.{request.param}", 1_000_000)
    yield path
    path.unlink()


def test_time_against_loading_the_whole_file(race, million):
    def sample():
        with open_file(million, Reading()) as source:
            return draw(source, lambda features: 10_000)

    def load():
        if million.suffix == ".npy":
            return np.load(million).mean(0)
        read = pd.read_csv if million.suffix == ".csv" else pd.read_parquet
        return read(million).mean(numeric_only=True)

    race(sample, load, within=4 if million.suffix == ".npy" else 2.5, rounds=2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_follow_the_rows(benchmark, ratio, million, tmp_path):
    def peak_mb(path):
        command = [sys.executable, "-c", PEAK, str(path)]
        return int(subprocess.check_output(command, cwd=Path(__file__).parents[2])) / 1024

    small = peak_mb(write(tmp_path / million.name, 250_000))
    large = benchmark.pedantic(peak_mb, (million,), rounds=1)
    ratio(
        f"({large:.0f} MB against {small:.0f} MB) peak for 4× the rows", large / small, at_most=1.2
    )
