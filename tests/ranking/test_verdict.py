import numpy as np
import pytest

from bench.ranking.columns import Column
from bench.ranking.verdict import composite, decide

WOBBLE = np.array([1, -1] * 5)


def column(label="quality", better="higher", role="quality", **methods):
    values = {name: dict(enumerate(np.zeros(10) + found)) for name, found in methods.items()}
    return Column(label, better, role, "", True, values).score((), (), "random")


def costs(**seconds):
    return column("cpu_seconds", "lower", "cost", **seconds)


def test_a_steady_loss_under_two_percent_is_a_tie_and_the_cheaper_wins():
    verdict = decide(column(ig=1, lift=0.99, random=0), costs(ig=35, lift=1), "random")
    assert verdict.text == "Use lift: tied with ig on quality, 35× cheaper."


def test_a_larger_steady_loss_is_not():
    verdict = decide(column(ig=1, lift=0.97, random=0), costs(ig=35, lift=1), "random")
    assert (verdict.use, verdict.tied) == ("ig", ("ig",))


def test_a_wild_control_does_not_make_everything_a_tie():
    errors = column(better="lower", exact=0, rough=0.5, random=250)
    errors.zeros = 1.0
    assert decide(errors, costs(exact=9, rough=1), "random").use == "exact"


def test_a_tie_for_lack_of_evidence_is_called_one():
    scores = column(ig=1, lift=0.9 + 0.3 * WOBBLE, random=0)
    verdict = decide(scores, costs(ig=35, lift=1), "random")
    assert verdict.use == "lift"
    assert "only a lack of evidence" in verdict.text


def test_a_method_that_might_be_noise_is_not_recommended():
    verdict = decide(column(ig=1, wild=0.5 + WOBBLE, random=0), costs(ig=35, wild=1), "random")
    assert verdict.text == "Use ig: the best on quality."


def test_lower_can_be_better():
    scores = column(better="lower", ig=0.5, lift=0.1, random=9)
    assert decide(scores, costs(ig=1, lift=2), "random").use == "lift"
    assert [scores.entries[name].rank for name in ("lift", "ig", "random")] == [1, 2, 3]


@pytest.mark.parametrize("score", [0.1 + WOBBLE, -1])
def test_nothing_is_recommended_that_does_not_beat_the_control(score):
    verdict = decide(column(ig=score, random=0), costs(ig=1), "random")
    assert verdict.use is None
    assert "separates no method from random" in verdict.text


def test_the_composite_scales_each_metric_and_leaves_out_the_flagged():
    parts = [
        column("up", "higher", "decides", a=5, b=3, random=1),
        column("down", "lower", "decides", a=8, b=2, random=10),
        column("blind", "higher", "decides", a=0.1 + WOBBLE, b=-WOBBLE, random=0),
        column("sparse", "higher", "informs", a=9, b=1, random=0),
    ]
    means = {name: entry.mean for name, entry in composite(parts, "random").entries.items()}
    assert means == pytest.approx({"a": (1 + 0.25) / 2, "b": (0.5 + 1) / 2, "random": 0})


def test_a_method_that_lacks_units_is_shown_but_not_ranked():
    values = {"whole": {0: 1.0, 1: 1.1, 2: 0.9}, "lucky": {0: 9.0, 1: 9.0}}
    scored = Column("quality", "higher", "quality", "", True, values).score((), (), None)
    assert scored.ranked == ["whole"]
    assert scored.entries["lucky"].partial
