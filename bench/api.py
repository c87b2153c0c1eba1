"""`bench.run`, `bench.resume` and `bench.load`: what the commands do."""

import contextlib
import inspect
import sys
import time as clock
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import terminal
from .core import devices
from .errors import UsageError
from .registry.entries import TASKS
from .registry.specs import parse
from .running import manifest, plan
from .running import request as asking
from .running.account import Account
from .running.plan import Plan
from .running.request import Request, Specs
from .running.runner import TIMEOUT, execute
from .running.suite import Grid
from .storage import files, store
from .storage.records import Manifest
from .storage.rounds import DEFAULT_SECONDS
from .subjects.options import Options
from .workers.pools import open_pool
from .workers.supervisor import default_jobs

if TYPE_CHECKING:
    from .ranking.results import Results

LIMITS = ("time", "passes")


class Stopped(KeyboardInterrupt):
    """Ctrl-C. What finished is in `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(f"stopped; finish with: {resume_command(folder)}")
        self.folder = folder


def resume_command(folder: Path) -> str:
    return terminal.command_line(["python", "-m", "bench", "run", "--resume", str(folder)])


@dataclass(frozen=True)
class Execution:
    """Where and how cells run. None of it changes a score, so a resumed run may differ in it.

    since: the `time.time()` from which a time limit counts.
    """

    jobs: int | None = None
    timeout: float = TIMEOUT
    memory: float | None = None
    scheduler: str | None = None
    quiet: bool = False
    since: float = field(default_factory=lambda: terminal.STARTED.get(clock.time()))

    def __post_init__(self) -> None:
        for name, value in (("timeout", self.timeout), ("memory", self.memory)):
            if value is not None and not value > 0:
                raise UsageError(f"--{name} must be above 0, not {value:g}")
        if self.jobs is not None and not 0 <= self.jobs <= 1024:
            raise UsageError(f"--jobs must be from 0 to 1,024, not {self.jobs}")
        if self.jobs is not None and self.scheduler is not None:
            raise UsageError("--jobs does not go with --scheduler, whose workers set their number")

    def workers(self, request: Request, made: Plan) -> int:
        """How many worker processes run cells on this machine; 0 if this process does."""
        if made.own and not made.own.travels:
            return 0
        if self.jobs is not None:
            return self.jobs
        # Cells that shared one GPU would be timed against each other.
        return default_jobs(request.threads) if request.device == "cpu" else 1


def run(
    tasks: Specs = None,
    methods: Specs = None,
    metrics: Specs = None,
    *,
    seeds: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    plugins: str | Path | Iterable[str | Path] = (),
    suite: str | Path | None = None,
    threads: int = 1,
    device: Literal["cpu", "cuda"] | None = None,
    save_attributions: bool = False,
    jobs: int | None = None,
    timeout: float = TIMEOUT,
    memory: float | None = None,
    scheduler: str | None = None,
    quiet: bool = False,
    **own: Any,
) -> "Results":
    """Run tasks × methods into a new folder, as `python -m bench run` does.

    The arguments are that command's options. `own` are those for a model of your own: `model` and
    `data`, which may be objects in memory, and the fields of `subjects.options.Options`.
    """
    execution = Execution(jobs, timeout, memory, scheduler, quiet)
    for name, value in (("seeds", seeds), ("threads", threads)):
        if value is not None and (not isinstance(value, int) or value < 1):
            raise UsageError(f"--{name} must be a whole number of at least 1, not {value!r}")
    if not isinstance(seed, int) or seed < 0:
        raise UsageError(f"--seed must be a whole number from 0, not {seed!r}")
    where = Options(device=device).device
    if scheduler is None:
        devices.require(where)
    stored, objects = asking.split_own(own, list(inspect.signature(run).parameters))
    if where and (stored or objects):
        stored["device"] = where
    named = [plugins] if isinstance(plugins, str | Path) else plugins
    asked = Grid(asking.specs(tasks), asking.specs(methods), asking.specs(metrics), seeds)
    request = Request(
        grids=asking.grids(asked, suite, own=bool(stored or objects)),
        plugins=[str(name) for name in named],
        own=stored if stored or objects else None,
        seed=seed,
        threads=threads,
        device=where or "cpu",
        save_attributions=save_attributions,
    )
    if out is not None:
        files.refuse_used(Path(out), *store.OUTPUTS)
    made = plan.make(request, objects, workers=jobs != 0)
    described = manifest.describe(request, made, asking.command(asked, suite, request, objects))
    described.objects = list(objects)
    if not quiet:
        for line in _announcements(request, made):
            print(line, file=sys.stderr, flush=True)
    folder = None if out is None else Path(out)
    results = _carry_out(made, request, described, folder, execution, new=True)
    results.objects = objects
    return results


def _announcements(request: Request, made: Plan) -> list[str]:
    """What to say before the work begins."""
    lines = []
    if made.own:
        own, rows = request.own or {}, made.own.rows
        limit = f"{own.get('time', DEFAULT_SECONDS):g} s"
        limit = f"{own['passes']:,} passes" if "passes" in own else limit
        if rows.in_rounds:
            lines.append(f"This takes at most {limit}, and ends sooner once the verdict is clear.")
        elif own.keys() & LIMITS:
            lines.append(f"Every method runs on the {rows.most:,} rows named, even past {limit}.")
    named = {name for grid in request.grids for line in grid.tasks for name, _ in parse(line)}
    left_out = [task.name for task in TASKS.all().values() if task.downloads]
    if "all" in named and (left_out := [name for name in left_out if name not in named]):
        lines.append(
            f"'all' leaves out the tasks that download a model ({', '.join(left_out)}); "
            "--suite pretrained runs them."
        )
    return lines


def resume(
    folder: str | Path,
    *,
    jobs: int | None = None,
    timeout: float = TIMEOUT,
    memory: float | None = None,
    scheduler: str | None = None,
    quiet: bool = False,
    **own: Any,
) -> "Results":
    """Finish a run and retry what failed. Give again any of `own` that were objects in memory.

    A new `time` or `passes` replaces the limit, and counts what the run has spent already.
    """
    execution = Execution(jobs, timeout, memory, scheduler, quiet)
    before = store.read_manifest(Path(folder))
    request = Request.model_validate(before.request)
    own = asking.plain(own)
    if limit := {name: own.pop(name) for name in LIMITS if name in own}:
        Options.of(limit)
        if request.own is None or "rows" in request.own:
            raise UsageError(
                f"{folder} is not a run in rounds, so --{next(iter(limit))} does not apply"
            )
        request.own = {k: v for k, v in request.own.items() if k not in LIMITS} | limit
        before.request["own"] = request.own
    if request.own is not None and not {"model", "data"} <= {*request.own, *own}:
        raise UsageError(
            f"{folder} was run on objects in memory; pass them to bench.resume(folder, model=..., "
            "data=...)"
        )
    if scheduler is None:
        devices.require(request.device)
    # Paths in the request are relative to where the run began, if that place still exists.
    home = Path(before.directory) if Path(before.directory).is_dir() else Path.cwd()
    folder = Path(folder) if home == Path.cwd() else Path(folder).resolve()
    with contextlib.chdir(home):
        made = plan.make(request, own, workers=jobs != 0)
        if changed := manifest.changes(before, manifest.describe(request, made, before.command)):
            raise UsageError(
                f"cannot resume {folder}, since these have changed: {'; '.join(changed)}. "
                "Put them back, or start a new run"
            )
        return _carry_out(made, request, before, folder, execution, new=False)


def load(*folders: str | Path) -> "Results":
    """Open stored runs, finished or not, as one set of results."""
    from .ranking.results import Results

    return Results.read([Path(folder) for folder in folders])


def _carry_out(
    made: Plan,
    request: Request,
    described: Manifest,
    out: Path | None,
    how: Execution,
    *,
    new: bool,
) -> "Results":
    workers = how.workers(request, made)
    pool = open_pool(workers, request.threads, how.memory, how.scheduler if workers else None)
    with closing(pool):
        folder = files.new_folder(out, store.MANIFEST) if new or out is None else out
        with store.locked(folder):
            if new:
                files.refuse_used(folder, *store.OUTPUTS)  # again, now that the lock is ours
            if new or made.own:  # whose limit may be a new one
                store.save_manifest(folder, described)
            try:
                rounds = None
                if made.own:
                    from .running.rounds import Rounds  # it needs pandas, as a user's model does

                    rounds = Rounds(Account(made, request, folder, workers, how.since))
                    if made.own.asked is not None and not how.quiet:
                        print(rounds.account.forecast(made.own.asked), file=sys.stderr, flush=True)
                execute(made, request, folder, pool, rounds, timeout=how.timeout, quiet=how.quiet)
                results = load(folder)
                results.write(folder)
            except KeyboardInterrupt:
                raise Stopped(folder) from None
            except UsageError as error:
                kept = f"Finished cells are kept; go on with: {resume_command(folder)}"
                raise UsageError(f"{error}. {kept}") from error
    return results
