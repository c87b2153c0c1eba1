"""Writes results.md from stored runs: python docs/results.py OFFLINE_DIR PRETRAINED_DIR"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import bench
from bench.ranking.columns import Column
from bench.ranking.leaderboard import Board
from bench.reports import wording

NONE = "–"
INTRODUCTION = """# The leaderboard

[Findings](findings.md) says what to pick. Each cell has the deciding score with its 95% interval,
**bold** at [rank 1](leaderboards.md), and in brackets the CPU seconds for 1,000 rows. A dash means
that the method does not apply, and \\* that it is the reference's own procedure. This page is
generated, and each run's `report.html` has every metric:

```text
python -m bench run --tasks all --methods all --out all
python -m bench run --suite pretrained --out pretrained
python docs/results.py all pretrained
```
"""


def matrix(boards: list[Board], cell: Callable[[Board, str], str]) -> str:
    """A Markdown table of methods by tasks. A method with no cell is left out."""
    methods = sorted({method for board in boards for method in board.costs.amounts})
    rows = [[f"`{method}`", *(cell(board, method) for board in boards)] for method in methods]
    lines = [
        ["method", *(f"`{board.task}`" for board in boards)],
        ["---", *["--:"] * len(boards)],
        *(row for row in rows if set(row[1:]) != {NONE}),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def deciding_score(board: Board, method: str) -> str:
    if board.decider is None or method not in board.decider.entries:
        return NONE
    score = _escaped(wording.score(board.decider, board.decider.entries[method]))
    shown = f"**{score}**" if board.rank(method) == 1 else score
    return f"{shown} ({board.costs.of(method).removesuffix(' s')})"


def shapley_error(board: Board, method: str) -> str:
    found = [column for column in board.columns if column.label == "shapley_error"]
    return _escaped(wording.score(found[0], found[0].entries.get(method)))


def _is_extra_error(board: Board, column: Column) -> bool:
    return column.label == "shapley_error" and column is not board.decider


def _escaped(score: str) -> str:
    return score.replace("*", "\\*")


def section(title: str, boards: list[Board]) -> Iterator[str]:
    yield f"## {title}\n"
    for board in boards:
        assert board.decider is not None
        basis = f"{wording.heading(board.decider)}, {board.units:,} {board.source.info.units}"
        state, best = board.verdict.state, board.verdict.best
        lead = "led by" if state == "open" else "for"
        yield f"- `{board.task}` ({basis}): {state}, {lead} `{best}`"
    yield "\n" + matrix(boards, deciding_score)


def write(offline: bench.Results, pretrained: bench.Results) -> None:
    first = offline.manifests[0]
    versions = ", ".join(f"{name} {first.versions[name]}" for name in ("torch", "captum", "shap"))
    judged = [b for b in offline.boards if b.decider and b.decider.is_faithfulness]
    known = [b for b in offline.boards if b.task not in {board.task for board in judged}]
    exact = [b for b in known if any(_is_extra_error(b, column) for column in b.columns)]
    page = [
        INTRODUCTION,
        f"Times are from {first.machine}, with {versions}.\n",
        *section("Known answers", known),
        *section("Faithfulness", judged),
        *section("Pretrained models", pretrained.boards),
        "## Error against exact Shapley values\n",
        matrix(exact, shapley_error),
    ]
    Path(__file__).with_suffix(".md").write_text("\n".join(page), encoding="utf-8")


if __name__ == "__main__":
    write(*map(bench.load, sys.argv[1:]))
