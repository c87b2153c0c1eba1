"""The command line. `--help` and `--version` import no torch, so commands import what they need."""

import os
import sys
import time as clock
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, CycloptsError, Parameter

import bench

from . import terminal
from .errors import UsageError, describe
from .subjects.flags import NO_MODEL, Own
from .workers import processes

app = App(
    name="python -m bench",
    help=bench.__doc__,
    version=bench.__version__,
    default_parameter=Parameter(negative=(), json_list=False),
    help_format="plaintext",
    result_action="return_value",
)
for _name, _address, _help in (
    ("check", "axioms.commands:check", "Test whether a method keeps the contract."),
    ("simulate", "auction.commands:simulate", "Simulate an auction from an AuctionGym config."),
    ("train", "connect_four.commands:train", "Train a Connect Four agent."),
    ("tournament", "connect_four.commands:tournament", "Let methods play Connect Four."),
):
    app.command(f"bench.tasks.{_address}", name=_name, help=_help)
app.command(
    "bench.reports.comparison:compare",
    name="compare",
    help="Compare two runs, and fail if a score got worse.",
)

Format = Literal["table", "markdown", "csv", "json", "latex"]
Specs = Annotated[list[str] | None, Parameter(consume_multiple=True, group="What to run")]
What = Parameter(group="What to run")
Yours = Parameter(group="Your own model")
How = Parameter(group="How to run")
Output = Parameter(group="Output")


@app.command
def run(
    *,
    tasks: Specs = None,
    methods: Specs = None,
    metrics: Specs = None,
    seeds: Annotated[int | None, What] = None,
    seed: Annotated[int | None, What] = None,
    suite: Annotated[str | None, What] = None,
    plugin: Annotated[list[str] | None, What] = None,
    resume: Annotated[Path | None, What] = None,
    own: Own = NO_MODEL,
    rows: Annotated[int | None, Yours] = None,
    time: Annotated[float | None, Yours] = None,
    passes: Annotated[int | None, Yours] = None,
    jobs: Annotated[int | None, How] = None,
    threads: Annotated[int | None, How] = None,
    timeout: Annotated[float, How] = 3600,
    memory: Annotated[float | None, How] = None,
    scheduler: Annotated[str | None, How] = None,
    out: Annotated[Path | None, Output] = None,
    format: Annotated[Format, Output] = "table",
    save_attributions: Annotated[bool, Output] = False,
    quiet: Annotated[bool, Output] = False,
) -> int:
    """Run tasks × methods, print the leaderboards and write a report.

    Parameters
    ----------
    tasks
        Specs, as in 'allocator,bidder[dim=[5,20]]'. By default, all.
    methods
        Specs, as in 'deeplift,ig[steps=16]', or all. The random floor is always added.
    metrics
        Specs, or all. By default, each task's own.
    seeds
        How many seeds. By default, each task's own number.
    seed
        The first seed; by default 0.
    suite
        A built-in suite's name, or a TOML file.
    plugin
        A Python file or module that registers methods, tasks or metrics. It will be run.
    resume
        Finish the run in this folder, and retry what failed. It takes a larger --time or --passes.
    rows
        How many rows every method runs on. By default, rounds take as many as the verdict needs.
    time
        Seconds that the rounds on your own model may take; by default 120.
    passes
        A limit in model rows, in place of --time, which gives the same result on any machine.
    jobs
        Worker processes; by default one a core. 0 runs in this process, for debuggers.
    threads
        Threads for each cell; by default 1.
    timeout
        Seconds that a cell may take.
    memory
        Megabytes that a worker may hold. By default, 25% to 80% of the machine's.
    scheduler
        A Dask scheduler's address.
    out
        A new folder for the run; by default a dated one in runs/.
    format
        How to print the leaderboards.
    save_attributions
        Keep each cell's attributions.
    quiet
        Show no progress.
    """
    how: dict[str, Any] = {"jobs": jobs, "timeout": timeout, "memory": memory}
    how |= {"scheduler": scheduler, "quiet": quiet}
    asked: dict[str, Any] = {
        **{"tasks": tasks, "methods": methods, "metrics": metrics, "suite": suite},
        **{"seeds": seeds, "seed": seed, "plugin": plugin, "rows": rows},
        **{"threads": threads, "out": out},
        "save_attributions": save_attributions or None,
    }
    what = {name: value for name, value in asked.items() if value is not None} | own.given()
    how |= {name: v for name, v in (("time", time), ("passes", passes)) if v is not None}
    if resume is not None and what:
        flag = next(iter(what)).replace("_", "-")
        raise UsageError(f"--resume repeats the run as it was asked for, so it takes no --{flag}")
    with processes.head_start(jobs, threads, scheduler):
        with terminal.quick_imports():
            from . import api  # only now, so that the workers import beside us

        try:
            if resume is not None:
                results = api.resume(resume, **how)
            else:
                results = api.run(plugins=what.pop("plugin", ()), **what, **how)
        except api.Stopped as stopped:
            cells = api.load(stopped.folder).cells
            done = (cells.status != "unfinished").sum()
            _say(f"Stopped with {done} of {len(cells)} cells finished and saved. To go on:")
            _say(api.resume_command(stopped.folder))
            return 130
    print(results.text(format, brief=suite is not None), end="", flush=True)
    (folder,) = results.folders
    _say_pages(folder)
    if results.failed:
        _say(f"{results.failed} of {len(results.records)} cells failed; see {folder / 'logs'}")
    return int(results.failed > 0)


app.command(
    "bench.explaining.command:explain",
    name="explain",
    help="Explain every row of a file, one row, or the model as a whole.",
)


@app.command
def report(*folders: Path, format: Format = "table", out: Path | None = None) -> None:
    """Print and write the reports of stored runs, finished or not, merging several.

    Parameters
    ----------
    folders
        The folders of runs, or of simulations and tournaments.
    format
        How to print the leaderboards.
    out
        A new folder for the reports. By default a single run's own, or a dated one in runs/.
    """
    from .ranking.results import Results
    from .storage import files, store

    results = Results.read(folders)
    if out is None and len(results.folders) == 1:
        folder = results.folders[0]
    else:
        folder = files.new_folder(out, *store.OUTPUTS)
    results.write(folder)
    print(results.text(format), end="", flush=True)
    _say_pages(folder)


@app.command(name="list")
def list_(
    what: Literal["tasks", "methods", "metrics", "suites"] | None = None,
    *,
    plugin: list[str] | None = None,
) -> None:
    """List the tasks, methods, metrics and suites, with their options.

    Parameters
    ----------
    what
        Only one kind.
    plugin
        A Python file or module to load first.
    """
    from .registry import plugins

    plugins.load(plugin or ())
    print(plugins.by_name("bench.reports.catalogue:render")(what))


@app.command
def cache(action: Literal["show", "clear"] = "show") -> None:
    """Show or clear the cache of trained agents and references.

    Parameters
    ----------
    action
        What to do. BENCH_CACHE_DIR moves the cache.
    """
    from .storage import cache as stored

    kinds = stored.usage()
    entries, size = (sum(kind[part] for kind in kinds.values()) for part in (0, 1))
    if action == "clear":
        stored.clear()
        print(f"Cleared {entries} entries ({size / 1e6:.1f} MB) from {stored.folder()}")
        return
    print(f"{stored.folder()}: {entries} entries, {size / 1e6:.1f} MB")
    for name, (entries, size) in kinds.items():
        print(f"  {name:<28}{entries:>6}{size / 1e6:>9.1f} MB")


def _say_pages(folder: Path) -> None:
    _say(f"Report: {folder / 'report.html'}")
    if (examples := folder / "examples.html").exists():
        _say(f"Examples, with rows of the data: {examples}")


def _say(line: Any) -> None:
    print(line, file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """0 if all went well, 1 if a cell failed, 2 for bad usage or input, 130 after Ctrl-C."""
    terminal.set_up()
    started = terminal.STARTED.set(clock.time())
    try:
        with terminal.signals_as_ctrl_c():
            return int(app(arguments, exit_on_error=False, print_error=False) or 0)
    except (UsageError, CycloptsError) as error:
        _say(f"error: {describe(UsageError(str(error)))}")
        return 2
    except KeyboardInterrupt:
        _say("Stopped.")
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        terminal.STARTED.reset(started)
