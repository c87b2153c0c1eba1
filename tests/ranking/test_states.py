"""Settled, tied and open, on made-up scores of rows, and how often they are wrong."""

import numpy as np
import pytest

from bench.ranking.leaderboard import build
from bench.ranking.sources import TaskResults
from bench.reports import wording
from bench.storage.records import (
    CaseInfo,
    CellRecord,
    Machine,
    MethodInfo,
    MetricInfo,
    RowCounts,
    TaskInfo,
    TaskRecord,
)

TRIALS = 300
ALLOWED = 0.05 + 2 * (0.05 * 0.95 / TRIALS) ** 0.5  # with the sampling error
# Each has a mean of 0 and a deviation of 1.
SHAPES = {
    "normal": lambda draw, size: draw.normal(size=size),
    "exponential": lambda draw, size: draw.exponential(size=size) - 1,
    "log-normal": lambda draw, size: (draw.lognormal(size=size) - np.e**0.5) / 2.161,
}
METRICS = {
    "faithfulness": MetricInfo(
        name="faithfulness", better="higher", role="decides", procedure=None
    ),
    "model_rows": MetricInfo(name="model_rows", better="lower", role="cost", procedure=None),
    "cpu_seconds": MetricInfo(name="cpu_seconds", better="lower", role="cost", procedure=None),
}


def board_of(scores, most=None, *, in_rounds=True, costs=None, tops=None):
    """`scores` are each method's faithfulness on the first rows. The control scores 0 on all."""
    rows = max(map(len, scores.values()))
    scores, most = {"random": np.zeros(rows)} | scores, most or rows

    def cell(name, own):
        values = [(f"{row:04}", "faithfulness", value) for row, value in enumerate(own.tolist())]
        cost = len(own) * (costs or {}).get(name, 1)
        values += [("rows", "model_rows", cost), ("rows", "cpu_seconds", cost / 1000)]
        top = {"rows": [(tops or {}).get(name, [0])] * len(own)} if tops else {}
        return CellRecord.model_construct(
            **{"task": "made-up", "method": name, "seed": 0, "values": values, "top": top},
            **{"machine": Machine(processor="any", threads=1), "zero_rows": {str(len(own)): []}},
        )

    # A case for each number of rows that a method has.
    cases = {str(n): CaseInfo(unit="rows", rows=n, digest="") for n in map(len, scores.values())}
    about = {"metrics": [*METRICS], "shown": [], "rank_by": None, "units": "rows"}
    counts = RowCounts(given=most, most=most, in_rounds=in_rounds)
    return build(
        TaskResults(
            "made-up",
            TaskInfo(name="made-up", shared_units=True, rows=counts, **about),
            {n: MethodInfo(name=n, spec=n, procedure=None, control=n == "random") for n in scores},
            METRICS,
            {name: {0: cell(name, own)} for name, own in scores.items()},
            {0: TaskRecord(task="made-up", seed=0, cases=cases)},
        )
    )


def final_verdict(scores, looks):
    """As a run would end: at the first look at which the verdict is not open."""
    for rows in looks:
        seen = {name: own[:rows] for name, own in scores.items()}
        verdict = board_of(seen, looks[-1], in_rounds=len(looks) > 1).verdict
        if verdict.state != "open":
            break
    return verdict


@pytest.mark.parametrize(
    ("shape", "methods", "looks"),
    [
        ("normal", 2, [20, 40, 54, 58, 60]),  # the last rounds shrink as a limit nears
        ("normal", 5, [20, 40]),
        ("exponential", 2, [20]),
        ("log-normal", 2, [20]),
        ("log-normal", 2, [20, 40, 80]),
    ],
)
def test_equal_methods_are_seldom_settled(shape, methods, looks):
    draw, states = np.random.default_rng(0), []
    for _ in range(TRIALS):
        scores = {"steady": np.full(looks[-1], 0.8)}
        for number in range(1, methods):
            scores[f"m{number}"] = 0.8 - 0.1 * SHAPES[shape](draw, looks[-1])
        states.append(final_verdict(scores, looks).state)
    assert states.count("settled") / TRIALS <= ALLOWED


@pytest.mark.parametrize("shape", SHAPES)
def test_a_loss_just_past_the_margin_is_seldom_a_tie(shape):
    draw, looks, states = np.random.default_rng(1), [20, 40, 80], []
    for _ in range(TRIALS):
        loss = 0.0101 + 0.01 * SHAPES[shape](draw, 80)
        states.append(final_verdict({"a": np.full(80, 0.8), "b": 0.8 - loss}, looks).state)
    assert states.count("tied") / TRIALS <= ALLOWED


@pytest.mark.parametrize(("rivals", "looks"), [(1, [40]), (1, [20, 40]), (4, [20, 40])])
def test_a_lead_of_one_deviation_on_40_rows_is_settled_nine_times_in_ten(rivals, looks):
    draw, picks = np.random.default_rng(2), []
    for _ in range(100):
        scores = {f"m{n}": 0.7 + 0.1 * draw.normal(size=40) for n in range(rivals)}
        verdict = final_verdict(scores | {"best": np.full(40, 0.8)}, looks)
        picks.append((verdict.state, verdict.best))
    assert picks.count(("settled", "best")) >= 90


def test_winning_on_every_row_counts_however_uneven_the_rows():
    wins = np.array([1e-3] * 23 + [0.9])
    assert board_of({"exact": wins}, in_rounds=False).verdict.state == "settled"
    assert board_of({"exact": wins[-5:]}, in_rounds=False).verdict.use is None
    wins[0] = -1e-3
    assert board_of({"exact": wins}, in_rounds=False).verdict.use is None


WOBBLE = np.array([1, -1] * 10)


def test_a_tie_names_the_cheapest_and_shares_rank_1_even_if_the_gap_is_significant():
    scores = {"dear": 0.9 + 0 * WOBBLE, "cheap": 0.897 + WOBBLE / 1e4, "poor": 0.5 + WOBBLE / 10}
    board = board_of(scores, costs={"dear": 54})
    verdict = board.verdict
    assert (verdict.state, verdict.use, verdict.tied) == ("tied", "cheap", ("cheap", "dear"))
    assert verdict.headline.endswith("it is the cheapest of 2 equally good methods.")
    assert [board.rank(name) for name in board.rows] == [1, 1, 3, 4]
    assert verdict.is_firm


def test_other_top_reasons_are_no_tie():
    scores = {"dear": 0.9 + 0 * WOBBLE, "cheap": 0.897 + WOBBLE / 1e4}
    verdict = board_of(scores, costs={"dear": 54}, tops={"cheap": [1]}).verdict
    assert (verdict.state, verdict.use, verdict.tied) == ("settled", "dear", ("dear",))


@pytest.mark.parametrize("other", [0.9 + WOBBLE / 20, np.full(8, 0.9)])
def test_lack_of_evidence_is_never_a_tie(other):
    verdict = board_of({"a": np.full(len(other), 0.9), "b": other}, most=100).verdict
    assert (verdict.state, len(verdict.tied), verdict.is_firm) == ("open", 1, False)


def test_a_tie_is_open_while_a_third_method_may_be_better():
    scores = {"a": 0.9 + 0 * WOBBLE, "b": 0.9 + 0 * WOBBLE, "wild": 0.85 + WOBBLE / 3}
    verdict = board_of(scores).verdict
    assert (verdict.state, verdict.tied, verdict.in_doubt) == ("open", ("a", "b"), ("wild",))


def test_a_method_that_stopped_is_judged_on_its_own_rows():
    easy_first = np.repeat([0.95, 0.5], 20)
    scores = {"best": easy_first, "stopped": easy_first[:20] - 0.1 + WOBBLE / 100}
    board = board_of(scores | {"lucky": easy_first[:4] + 0.01 * WOBBLE[:4] + 0.001})
    assert board.decider.entries["stopped"].mean > board.decider.entries["best"].mean
    assert board.rows == ["best", "lucky", "stopped", "random"]
    assert board.difference("stopped")[0] == pytest.approx(-0.1)
    assert "having lost: stopped. Stopped early to keep the limit: lucky." in board.verdict.text


def test_a_much_cheaper_method_that_is_in_doubt_is_named_with_its_cost():
    scores = {"dear": 0.9 + 0 * WOBBLE, "cheap": 0.82 + WOBBLE / 5}
    verdict = board_of(scores, costs={"dear": 19}).verdict
    assert (verdict.state, verdict.in_doubt, verdict.cheaper) == ("open", ("cheap",), None)
    assert "Cheaper, though it may lose more: cheap takes 1 s against 19 s" in verdict.text


def test_an_open_verdict_says_so_even_where_the_leader_is_poor():
    verdict = board_of({"a": 0.3 + 0 * WOBBLE, "b": 0.29 + WOBBLE / 5}).verdict
    assert verdict.headline.startswith("Not settled: a leads so far")
    assert verdict.headline.endswith("with a poor score.")


def test_a_difference_on_too_few_rows_is_given_as_unknown():
    board = board_of({"best": 0.9 + 0 * WOBBLE, "few": 0.6 + WOBBLE[:3] / 3}, most=100)
    assert wording.from_best(board, "few") == "unknown"


def test_a_task_on_which_only_the_control_ran_has_no_rank_1():
    board = board_of({"random": WOBBLE / 10})
    assert (board.rank("random"), board.verdict.use) == (None, None)
