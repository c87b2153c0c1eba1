import itertools

import numpy as np
import pytest
import torch

import bench
from bench.registry.entries import METHODS
from bench.tasks.axioms.commands import check


@pytest.fixture
def report(capsys):
    """The exit status, and each line's verdict and detail by what it tested."""

    def run(method, **options):
        status = check(method, **options)
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
        return status, {line[:30].strip(): line[30:] for line in lines}

    return run


FOR_ANSWERS = {"attention", "attention-gates", "contextcite"}  # the check has no language model


@pytest.mark.parametrize("method", sorted(METHODS.all().keys() - FOR_ANSWERS))
def test_every_built_in_method_keeps_the_contract(method, report):
    status, lines = report(method)
    assert status == 0, lines


def changing(change):
    def method(problem):
        with torch.no_grad():
            change(problem.model.model)
        return problem.inputs

    return method


CALLS = itertools.count(1)
BREACHES = {
    "raises": ("runs", lambda p: 1 / 0),
    "exits": ("runs", lambda p: exit(0)),
    "tables only": ("runs", lambda p: p.inputs @ torch.eye(12)),
    "one baseline only": ("runs", lambda p: p.inputs - p.baseline.view(p.inputs.shape[1:])),
    "flattens": ("right shape, finite", lambda p: p.inputs.flatten(1)),
    "squeezes one row": ("right shape, finite", lambda p: p.inputs.squeeze()),
    "returns nothing": ("right shape, finite", lambda p: None),
    "0 / 0 at the baseline": ("right shape, finite", lambda p: 0 / (p.inputs - p.baseline)),
    "weights": ("model untouched", changing(lambda m: m[0].weight.mul_(2))),
    "buffers": ("model untouched", changing(lambda m: [b.zero_() for b in m.buffers()])),
    "mode": ("model untouched", changing(lambda m: m.train())),
    "hook": ("model untouched", changing(lambda m: m[1].register_forward_hook(print))),
    "layer": ("model untouched", changing(lambda m: m.__setitem__(1, torch.nn.Tanh()))),
    "forward": ("model untouched", changing(lambda m: setattr(m[1], "forward", abs))),
    "unseeded": ("repeatable", lambda p: np.random.default_rng().random(p.inputs.shape)),
    "remembers": ("repeatable", lambda p: p.inputs * next(CALLS)),
    "base value": ("repeatable", lambda p: bench.Attribution(p.inputs, float(next(CALLS)))),
    "batch mean": ("rows independent", lambda p: p.inputs - p.inputs.mean(0)),
    "first baseline": ("rows independent", lambda p: p.inputs - p.baseline[0]),
    "neighbour": ("rows independent", lambda p: p.inputs.roll(1, 0)),
}


@pytest.mark.parametrize("breach", BREACHES)
def test_each_breach_is_caught_under_its_own_clause(breach, report):
    clause, function = BREACHES[breach]
    bench.method("faulty")(function)
    status, lines = report("faulty")
    assert status == 1
    assert [name for name, line in lines.items() if line.startswith("BROKEN")] == [clause]


@pytest.mark.parametrize(
    ("method", "missed"),
    [
        ("shapley-exact", set()),
        ("perturbation", {"completeness"}),
        ("shapley-sampling", {"symmetry"}),
        ("random", {"completeness", "dummy", "symmetry", "linearity"}),
    ],
)
def test_it_tells_which_axioms_are_met(method, missed, report):
    _, lines = report(method)
    off = {name for name, line in lines.items() if line.startswith("off by")}
    assert {name for name in off if not name.startswith("shapley")} == missed
    assert ("shapley: min" in off) == (method != "shapley-exact")


def test_a_method_that_reads_the_weights_is_not_invariant(report):
    bench.method("first-layer")(
        lambda p: p.inputs * (w.sum(0) if (w := next(p.model.parameters())).ndim == 2 else 1)
    )
    assert report("first-layer")[1]["invariance"].startswith("off by")


def test_a_skip_is_no_breach(report):
    @bench.method("tables", returns="sensitivities")
    def tables(problem):
        if problem.inputs.ndim > 2:
            raise bench.Skip("tables only")
        return problem.inputs

    status, lines = report("tables")
    assert status == 0
    assert lines["on images"].split() == ["skipped", "tables", "only"]
    assert "completeness" not in lines


def test_a_method_that_skips_everything_is_not_passed():
    with pytest.raises(bench.UsageError, match=r"skips every problem.*the least is"):
        check("kernelshap[budget=3]")


def test_it_loads_plugins(tmp_path, report):
    path = tmp_path / "mine.py"
    path.write_text("import bench\n@bench.method('mine')\ndef mine(p):\n    return p.inputs\n")
    with pytest.raises(bench.UsageError, match="unknown method"):
        check("mine")
    status, lines = report("mine", plugin=[str(path)])
    assert (status, lines["rows independent"]) == (0, "ok")
