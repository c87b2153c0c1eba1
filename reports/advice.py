"""The verdict for a newcomer: why in plain words, and the code that uses the pick."""

import re
from dataclasses import dataclass, fields
from typing import Any

from bench.ranking.leaderboard import Board
from bench.registry.entries import METHODS
from bench.storage.records import Manifest
from bench.subjects.options import Options
from bench.terminal import command_line, flags

from . import privacy

# Options that say how long to compare, and not what to explain.
_OF_RUN = ("rows", "time", "passes")
_OF_FILES = ("encoding", "decimal")


@dataclass(frozen=True)
class Advice:
    """What the page says beside a verdict.

    python, command: what explains rows with the pick, where the model is the user's own.
    """

    why: str
    cost: str
    python: str
    command: str


def advise(board: Board) -> Advice | None:
    best, spec = board.verdict.best, board.verdict.use
    if best is None or spec is None:
        return None
    cost = f"{board.costs.of(best)} for {board.costs.rows}" if best in board.costs.amounts else ""
    if cost and len(board.machines) == 1:
        cost += f", on {board.machines[0]}"
    python = command = ""
    if board.source.info.is_own_model and board.source.run is not None:
        manifest = board.source.run.manifest
        options, objects = _options(board, manifest)
        python = _python(spec, options, objects)
        if not privacy.is_built_in(METHODS, board.source.methods[best].name):
            options["plugins"] = manifest.request.get("plugins", [])
            python += "  # after importing the code that defines the method"
        # A method that was defined in memory is beyond a command's reach, as any object is.
        if privacy.command(manifest) and not objects and options.get("plugins") != []:
            command = _command(spec, options)
    return Advice(_why(board), cost, python, command)


def _why(board: Board) -> str:
    assert board.decider is not None
    count = sum(name != board.control for name in board.decider.ranked)
    label, summary = board.decider.label, board.decider.summary
    if board.decider.is_faithfulness:
        summary = (
            "That is how well a method's attributions foretell what the model really does when "
            "features are taken away."
        )
    if count == 1:
        return f"It is the only method that is ranked on {label}. {summary}"
    if board.verdict.tied[1:]:
        return f"Of {count} methods, none is better on {label} by enough to matter. {summary}"
    so_far = " so far" if board.verdict.state == "open" else ""
    return f"Of {count} methods, it has the best {label}{so_far}. {summary}"


def _options(board: Board, manifest: Manifest) -> tuple[dict[str, Any], list[str]]:
    """The run's arguments that say what is explained: the values, and the names of the objects.

    A `background` of None means that the reference was taken from the data.
    """
    known = ["model", "data", *(part.name for part in fields(Options) if part.name not in _OF_RUN)]
    given = (manifest.request.get("own") or {}) | board.source.info.options
    objects = manifest.unprintable
    options = {name: given[name] for name in known if name in given and name not in objects}
    objects = [name for name in known if name in objects]
    if "background" not in (*options, *objects):
        # Which baseline was the default is stored only in the fingerprint's words.
        reference = board.source.info.fingerprint["baseline"]
        if reference.startswith("the data's mean") and "baseline" not in objects:
            options.setdefault("baseline", "mean")  # a background alone would be sampled
        if re.search(r"the data|of [\d,]+ images", reference):
            options["background"] = None
    return options, objects


def _python(spec: str, options: dict[str, Any], objects: list[str]) -> str:
    arguments = {name: name for name in objects}
    arguments |= {name: repr(value) for name, value in options.items()}
    if "background" in options and options["background"] is None:
        arguments["background"] = arguments["data"]
    if arguments.get("background", "background") in ("background", "data"):  # no file is read
        arguments = {name: text for name, text in arguments.items() if name not in _OF_FILES}
    model = arguments.pop("model")
    del arguments["data"]
    keywords = [f"{name}={text}" for name, text in {**arguments, "method": repr(spec)}.items()]
    return f"explanation = bench.Explainer({', '.join([model, *keywords])})(rows)"


def _command(spec: str, options: dict[str, Any]) -> str:
    given = {name: value for name, value in options.items() if value is not None}
    words = flags(given | {"method": spec, "out": "reasons.csv"})
    return command_line(["python", "-m", "bench", "explain", *words])
