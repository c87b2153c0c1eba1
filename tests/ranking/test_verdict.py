"""The rule, on made-up scores."""

import numpy as np
import pytest
import scipy.stats

WOBBLE = np.array([1, -1] * 5)


def means(board):
    return {name: entry.mean for name, entry in board.decider.entries.items()}


def test_faithfulness_runs_from_chance_to_the_yardstick_and_may_pass_it(board_of):
    board = board_of(
        up={"a": 6, "b": 3, "random": 1, "yardstick": 5},
        down={"a": 0, "b": 2, "random": 10, "yardstick": 2},
        blind={"a": 9, "b": 1, "random": 0, "yardstick": 0.1 + WOBBLE},
    )
    assert means(board) == pytest.approx({"a": 1.25, "b": 0.75, "random": 0, "yardstick": 1})


def test_a_third_method_changes_no_score_and_no_order(board_of):
    up = {"a": 1.0, "b": 0.7, "random": 0, "yardstick": 1}
    down = {"a": -0.1, "b": -0.2, "random": 0, "yardstick": -1}
    alone = board_of(up=up, down=down)
    # Were each metric scaled by its best method, b would lead without c and a with it.
    joined = board_of(up=up | {"c": 0.01}, down=down | {"c": -1})
    assert means(joined) == means(alone) | {"c": pytest.approx(0.505)}
    assert (alone.rows[:2], joined.rows[:3]) == (["a", "b"], ["a", "c", "b"])


def test_the_interval_of_faithfulness_covers_the_truth(board_of):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        size = rng.uniform(1, 3, 10)
        shares = {"a": 0.8, "random": 0, "yardstick": 1}
        board = board_of(up={n: s * size + rng.normal(0, 0.2, 10) for n, s in shares.items()})
        covered.append(abs(means(board)["a"] - 0.8) <= board.decider.entries["a"].half)
    assert 0.91 < np.mean(covered) < 0.99


@pytest.mark.parametrize(
    "scores",
    [{"up": {"a": 0.6, "random": 0, "yardstick": 1}}, {"error": {"a": 0.7, "random": 2}}],
)
def test_a_lone_poor_method_is_called_poor(board_of, scores):
    verdict = board_of(**scores).verdict
    assert (verdict.good, verdict.use) == (False, "a")
    assert verdict.text.startswith("No method in this run is good")


def test_cost_never_makes_a_method_that_is_worse_by_the_margin_the_pick(board_of):
    verdict = board_of(
        quality={"ig": 1, "lift": 0.98, "random": 0}, cpu_seconds={"ig": 35, "lift": 1}
    ).verdict
    assert verdict.text == (
        "Use ig for each row's reasons. It scores 1.00±0.00 on quality, and takes 700 s for 1,000 "
        "rows. Every other ranked method is shown to be worse. Cheaper: lift takes 20 s "
        "against 700 s for 1,000 rows, at a loss of 0.020±0.000 on quality."
    )


def test_a_tie_goes_to_the_fewest_model_rows_and_then_the_name(board_of):
    board = board_of(
        quality={"a": 1 + 1e-8, "b": 1 + 2e-8, "c": 1, "d": 1 + 3e-8, "random": 0},
        local_accuracy={"a": 0.1, "b": 1e-9, "c": 5e-8, "d": 2e-8, "random": 1},
        model_rows={"a": 3, "b": 9, "c": 2, "d": 2},
        cpu_seconds={"a": 1, "b": 1, "c": 2, "d": 1},
    )
    assert (board.rows, board.verdict.use) == (["c", "d", "b", "a", "random"], "c")
    assert [board.rank(name) for name in board.rows] == [1, 1, 1, 1, 5]
    assert board.verdict.state == "tied"
    assert "as good as d, b and a" in board.verdict.text


@pytest.mark.parametrize(
    ("metric", "best", "other", "seconds", "offered"),
    [
        ("quality", 1, 0.96, 1, True),
        ("quality", 1, 0.96, 1.1, False),  # saves under two thirds
        ("quality", 1, 0.94, 1, False),
        ("quality", 1, 0.99 + 0.1 * WOBBLE, 1, False),  # no evidence that the loss is small
        ("error", 0.01, 0.019, 1, True),
        ("error", 0.01, 0.021, 1, False),
        ("error", 2e-15, 0.012, 0.01, False),  # however wild the control
    ],
)
def test_when_a_cheaper_method_is_offered(board_of, metric, best, other, seconds, offered):
    scores = {"best": best, "other": other, "random": 250 if metric == "error" else 0}
    verdict = board_of(**{metric: scores}, cpu_seconds={"best": 3, "other": seconds}).verdict
    assert (verdict.use, verdict.cheaper) == ("best", "other" if offered else None)


@pytest.mark.parametrize("seconds", [0.5, 5])
def test_milliseconds_do_not_choose_between_cheap_methods(board_of, seconds):
    board = board_of(
        quality={"best": 1, "slow": 0.985, "a": 0.98, "b": 0.97, "random": 0},
        cpu_seconds={"best": 100, "slow": 30, "a": seconds, "b": 1},
        model_rows={"best": 512, "slow": 50, "a": 2, "b": 1},
    )
    assert board.verdict.cheaper == "a"


def test_it_says_how_sure_it_is(board_of):
    unsure = board_of(quality={"ig": 1, "lift": 0.9 + 0.3 * WOBBLE, "random": 0}).verdict
    assert (unsure.use, unsure.tied, unsure.in_doubt) == ("ig", ("ig",), ("lift",))
    assert unsure.headline.startswith("Not settled: ig leads")
    assert "It is not shown to be better than lift" in unsure.text
    wild = board_of(quality={"ig": 1, "wild": 1.1 + 3 * WOBBLE, "random": 0}).verdict
    assert "It is not shown to be better than random and ig" in wild.text
    assert not wild.is_firm


@pytest.mark.parametrize("score", [0.1 + WOBBLE, -1])
def test_nothing_is_recommended_where_nothing_beats_the_control(board_of, score):
    verdict = board_of(quality={"ig": score, "random": 0}).verdict
    assert verdict.use is None
    assert "separates no method from random" in verdict.text


@pytest.mark.parametrize("seed", range(20))
def test_words_ranks_and_intervals_agree(board_of, seed):
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=10)
    scores = {
        f"m{i}": shared + rng.uniform(2, 3) + rng.choice([0.02, 0.2, 1]) * rng.normal(size=10)
        for i in range(8)
    }
    board = board_of(quality=scores | {"random": shared})
    best, ranks = board.verdict.best, [board.rank(name) for name in board.rows]
    assert ranks == sorted(ranks)
    assert best == board.rows[0] == max(scores, key=lambda name: scores[name].mean())
    for name in board.methods[1:]:
        difference, half = board.difference(name)
        low, high = scipy.stats.ttest_rel(scores[name], scores[best]).confidence_interval()
        assert difference == pytest.approx((low + high) / 2)
        assert half >= (high - low) / 2 - 1e-12
        assert name not in board.verdict.in_doubt or difference + half >= 0
        assert board.rank(name) > 1 or name in board.verdict.in_doubt
        assert board.rank(name) > 1 or board.verdict.state == "open"


def test_lower_can_be_better(board_of):
    board = board_of(error={"ig": 0.5, "lift": 0.1, "random": 9})
    assert [board.rank(name) for name in ("lift", "ig", "random")] == [1, 2, 3]


def test_a_method_that_lacks_units_is_shown_but_not_ranked(board_of):
    board = board_of(quality={"whole": 1, "lucky": [9] * 9 + [np.nan], "random": 0})
    assert (board.rows, board.rank("lucky")) == (["whole", "random", "lucky"], None)
    assert board.decider.entries["lucky"].partial
