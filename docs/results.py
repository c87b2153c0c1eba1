"""Writes results.md from stored runs: python docs/results.py DIR..."""

import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import bench
from bench.ranking.leaderboard import Board
from bench.reports import tables, wording

INTRODUCTION = """# The leaderboard

[Findings](findings.md) says what to pick, and [Reading a leaderboard](leaderboards.md) what the
ranks and marks mean. A method that does not apply to a task is left out. This page is generated:

```text
python -m bench run --tasks all --methods all --out all
python -m bench run --suite pretrained --out pretrained
python docs/results.py all pretrained
```
"""


def section(board: Board) -> Iterator[str]:
    """The deciding metric, the Shapley error where there is one, and the cost."""
    columns = [c for c in board.columns if c is board.decider or c.label == "shapley_error"]
    lines = [
        [
            wording.rank(board, method),
            method,
            *(wording.score(column, column.entries.get(method)) for column in columns),
            board.costs.of(method).removesuffix(" s"),
        ]
        for method in board.rows
        if method in board.costs.amounts and method in columns[0].entries
    ]
    headings = ["#", "method", *map(wording.heading, columns), "seconds for 1,000 rows"]
    table = tables.frame_text(pd.DataFrame(lines, columns=headings), "markdown", left=2)
    yield f"## {board.task}\n"
    yield f"**{board.verdict.headline}** {wording.basis(board)}.\n"
    yield "\n".join(" ".join(line.split()) for line in table.splitlines()) + "\n"


def write(runs: list[bench.Results]) -> None:
    first = runs[0].manifests[0]
    versions = ", ".join(f"{name} {first.versions[name]}" for name in ("torch", "captum", "shap"))
    about = f"Times are CPU time on {first.machine}, with {versions}.\n"
    sections = [line for run in runs for board in run.boards for line in section(board)]
    page = "\n".join([INTRODUCTION, about, *sections])
    Path(__file__).with_suffix(".md").write_text(page, encoding="utf-8")


if __name__ == "__main__":
    write([bench.load(folder) for folder in sys.argv[1:]])
