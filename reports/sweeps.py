"""Each metric against each option that a run swept."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from bench.core.figures import Figure
from bench.ranking.leaderboard import TIMES, Board
from bench.registry.options import spell
from bench.storage.records import Info

from .wording import ARROWS, ARROWS_KEY

MOST_SERIES = 10  # in one figure
CAPTION = (
    f"{ARROWS_KEY} Bars are 95% intervals, cut off at the plot's edge. "
    "Lines are set a little apart, so that none hides another."
)
Line = list[tuple[Any, Board, str]]  # x, and the board and method whose score it is


def figures(boards: list[Board]) -> Iterator[Figure]:
    by_task = {board.task: board for board in boards}
    infos = {board.task: board.source.info for board in boards}
    task_titles = titles(infos)
    method_titles = titles({m: b.source.methods[m] for b in boards for m in b.source.cells})
    for (name, option), families in _families(infos).items():
        lines: dict[str, Line] = defaultdict(list)
        for others, members in families.items():
            for x, task in members:
                board = by_task[task]
                for method in board.source.cells:
                    if method != board.control or len(families) == 1:
                        lines[f"{method_titles[method]} {others}".strip()].append(
                            (x, board, method)
                        )
        yield from _figures(f"{name} by {option}", option, lines)
    swept: dict[tuple[str, str], dict[str, Line]] = defaultdict(dict)
    for board in boards:
        methods = {label: board.source.methods[label] for label in board.source.cells}
        for key, families in _families(methods).items():
            for others, members in families.items():
                line = [(x, board, method) for x, method in members]
                swept[key][f"{task_titles[board.task]} {others}".strip()] = line
    for (name, option), lines in swept.items():
        yield from _figures(f"{name} by {option}", option, lines)


def _families(infos: Mapping[str, Info]) -> dict[tuple[str, str], dict[str, list[tuple[Any, str]]]]:
    """By name and option, then by the other options that vary: (value, label) of two or more."""
    by_name: dict[str, dict[str, Info]] = defaultdict(dict)
    for label, info in infos.items():
        by_name[info.name][label] = info
    found = {}
    for name, same in by_name.items():
        varying = _varying(list(same.values()))
        for option in varying:
            others = [other for other in varying if other != option]
            alike: dict[str, list[str]] = defaultdict(list)
            for label, info in same.items():
                alike[_spelt(info, others)].append(label)
            families = [labels for labels in alike.values() if len(labels) > 1]
            telling = [o for o in _varying([same[labels[0]] for labels in families]) if o != option]
            if families:
                found[name, option] = {
                    _spelt(same[labels[0]], telling): [(_x(same[a], option), a) for a in labels]
                    for labels in families
                }
    return found


def titles(infos: Mapping[str, Info]) -> dict[str, str]:
    """By label. That leaves out defaults, which a reader needs where the run varied an option."""
    by_name: dict[str, list[Info]] = defaultdict(list)
    for info in infos.values():
        by_name[info.name].append(info)
    varying = {name: _varying(same) for name, same in by_name.items()}
    found = {}
    for label, info in infos.items():
        unsaid = [o for o in varying[info.name] if f"[{o}=" not in label and f",{o}=" not in label]
        found[label] = f"{label} ({_spelt(info, unsaid)})" if unsaid else label
    return found


def _varying(infos: list[Info]) -> list[str]:
    options = dict.fromkeys(option for info in infos for option in info.options)
    return [o for o in options if len({json.dumps(info.options.get(o)) for info in infos}) > 1]


def _spelt(info: Info, options: list[str]) -> str:
    return ", ".join(f"{option}={spell(info.options.get(option))}" for option in options)


def _x(info: Info, option: str) -> Any:
    value = info.options.get(option)
    return value if type(value) in (int, float) else spell(value)


def _figures(title: str, option: str, lines: dict[str, Line]) -> Iterator[Figure]:
    names = [name for name, line in lines.items() if len(line) > 1]
    parts = math.ceil(len(names) / MOST_SERIES)
    for part in range(parts):
        chosen = names[part * len(names) // parts : (part + 1) * len(names) // parts]
        records = [record for name in chosen for record in _records(name, lines[name])]
        points = Counter((record["panel"], record["series"]) for record in records)
        records = [record for record in records if points[record["panel"], record["series"]] > 1]
        numbered = f"{title} ({part + 1} of {parts})" if parts > 1 else title
        if records:
            yield Figure(numbered, numbered, "lines", records, option, "", CAPTION)


def _records(series: str, line: Line) -> Iterator[dict[str, Any]]:
    machines = {machine for _, board, _ in line for machine in board.machines}
    for x, board, method in line:
        for column in board.columns:
            entry = column.entries.get(method)
            mixed = len(machines) > 1 and column.label in TIMES
            if column.shown and entry is not None and not mixed:
                half = 0.0 if math.isnan(entry.half) else entry.half
                yield {
                    "panel": f"{column.label} {ARROWS[column.better]}",
                    "series": series,
                    "x": x,
                    "y": entry.mean,
                    "low": entry.mean - half,
                    "high": entry.mean + half,
                }
