import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bench


@pytest.fixture
def get(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path))

    def build():
        get.builds += 1
        time.sleep(0.02)
        return {"x": torch.arange(100.0)}

    def get(key=0, **options):
        assert bench.cached("entry", key, build, **options)["x"].tolist() == list(range(100))
        return get.builds

    get.builds = 0
    return get


def test_an_entry_is_built_once_for_each_key_and_source(get, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
    assert [get(), get(), get(1), get(1)] == [1, 1, 2, 2]
    assert [get(sources=[tmp_path / name]) for name in "aab"] == [3, 3, 4]


def test_those_who_ask_at_once_wait_for_one_build(get):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: get(), range(8))) == {1}


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-8],
        lambda content: content[:-1] + b"\x01",
        lambda content: content.replace(b"F32", b"I32"),
    ],
)
def test_a_damaged_entry_is_rebuilt(get, tmp_path, damage):
    get()
    (entry,) = tmp_path.glob("entries/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [get(), get()] == [2, 2]


def test_a_failure_is_not_cached(get):
    with pytest.raises(ZeroDivisionError):
        bench.cached("entry", 0, lambda: 1 / 0)
    assert get() == 1
