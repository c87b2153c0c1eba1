from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bench
from bench.registry.entries import METHODS
from bench.registry.options import Option, convert, spell
from bench.registry.specs import parse, resolve, resolve_one


@dataclass(frozen=True)
class Group:
    low: int = 1
    high: int = 5

    def __post_init__(self):
        if self.low > self.high:
            raise bench.UsageError("low is above high")


DEFAULT_GROUP = Group()


@pytest.fixture(autouse=True)
def sample():
    @bench.method("sample")
    def sample(
        problem,
        *,
        steps: bench.Count = 50,
        scale: float = 1.0,
        rule: Literal["a-b", "c"] = "c",
        on: bool = False,
        name: str = "",
        file: Path | None = None,
        bare=2,
        group: Group = DEFAULT_GROUP,
    ):
        return locals()


def test_a_sweep_is_the_product_of_its_lists():
    found = resolve(METHODS, "sample[steps=[1, 2], rule=[a-b,c]] , random")
    assert [bound.label for bound in found] == [
        "sample[steps=1,rule=a-b]",
        "sample[steps=1]",
        "sample[steps=2,rule=a-b]",
        "sample[steps=2]",
        "random",
    ]


def test_one_setting_has_one_label_however_it_is_spelt():
    specs = ["sample", "sample[]", "sample[steps=50]", "sample[scale=1,on=False]"]
    assert [bound.label for bound in resolve(METHODS, specs)] == ["sample"]


def test_values_take_their_annotated_types():
    spec = "sample[scale=2,on=true,name=007,file=a/b.json,bare=0.5,high=9]"
    got = resolve_one(METHODS, spec)(None)
    assert (got["scale"], type(got["scale"])) == (2.0, float)
    assert (got["on"], got["name"], got["file"]) == (True, "007", Path("a/b.json"))
    assert (got["bare"], got["group"]) == (0.5, Group(1, 9))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("sampel", "did you mean 'sample'"),
        ("sample[step=3]", "did you mean 'steps'"),
        ("sample[steps=0]", "greater than or equal to 1"),
        ("sample[steps=true]", "expected a valid integer"),
        ("sample[steps=2.5]", "expected a valid integer"),
        ("sample[scale=nan]", "finite"),
        ("sample[rule=b]", "'a-b' or 'c'"),
        ("sample[bare=x]", "expected a valid integer or a valid number"),
        ("sample[low=6]", "low is above high"),
        ("sample[steps=1,steps=2]", "twice"),
        *[(s, "malformed") for s in ("", "sample[", "sample[steps]", "sample[steps=]", "a,,b")],
        *[(s, "malformed") for s in ("sample[steps=[]]", "sample]", "sample[on=true]x", "a,")],
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(spec, message):
    with pytest.raises(bench.UsageError, match=message):
        resolve(METHODS, spec)


def test_a_runaway_sweep_is_refused():
    many = ",".join(map(str, range(1, 401)))
    with pytest.raises(bench.UsageError, match="160,000 combinations"):
        resolve(METHODS, f"sample[steps=[{many}],scale=[{many}]]")


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("ab1.,[]= '-/true"))
def test_any_text_survives_being_spelt(text):
    ((_, settings),) = parse(f"sample[name={spell(text)}]")
    assert convert(settings["name"][0], Option("", str)) == text
