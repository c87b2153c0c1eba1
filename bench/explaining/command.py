"""The command `explain`. It imports what it needs late, so that `--help` does not wait."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from bench.errors import UsageError
from bench.subjects.flags import NO_MODEL, Own

What = Parameter(group="What to explain")
How = Parameter(group="How to run")


def explain(
    *,
    out: Annotated[Path | None, What] = None,
    row: Annotated[int | None, What] = None,
    method: Annotated[
        list[str] | None, Parameter(alias="--methods", consume_multiple=True), What
    ] = None,
    top: Annotated[int | None, What] = None,
    sign: Annotated[Literal["positive", "negative"] | None, What] = None,
    errors: Annotated[bool, What] = False,
    own: Own = NO_MODEL,
    plugin: Annotated[list[str] | None, How] = None,
    seed: Annotated[int, How] = 0,
    jobs: Annotated[int | None, How] = None,
    quiet: Annotated[bool, How] = False,
) -> None:
    """Explain every row of a file, or one row under several methods.

    Parameters
    ----------
    out
        A new .csv or .parquet file, for every row's attributions.
    row
        Print the top reasons of this row, counting from 0.
    method
        A spec, such as 'ig[steps=16]'; by default the first that suits the model of treeshap,
        linearshap, deeplift-complete, shapley-surrogate and shapley-gp. With --row, several; by
        default the first four that run would compare.
    top
        Write each row's K largest reasons, a line for each, in place of every attribution.
    sign
        With --top, only the reasons that raise the output, or only those that lower it.
    errors
        Also write each attribution's standard error.
    plugin
        A Python file or module that registers methods. It will be run.
    seed
        For methods that draw at random.
    jobs
        How many cores to use; by default all.
    quiet
        Show no progress and no notes.
    """
    if missing := [name for name in ("model", "data") if getattr(own, name) is None]:
        raise UsageError(f"explain needs --{' and --'.join(missing)}")
    if (out is None) == (row is None):
        raise UsageError("give either --out reasons.csv for every row, or --row N for one")
    for name, value in (("row", row), ("seed", seed), ("jobs", jobs)):
        if value is not None and value < 0:
            raise UsageError(f"--{name} must be a whole number from 0, not {value}")
    if top is not None and top < 1:
        raise UsageError(f"--top must be a whole number from 1, not {top}")
    if sign and top is None:
        raise UsageError("--sign chooses among the top reasons; add --top K")
    if errors and top is None and row is not None:
        raise UsageError("--errors is for the file of --out, or for the reasons of --top K")
    layout = {"top": top, "sign": sign, "errors": errors}
    if out is not None:
        _every_row(own, out, method or (), plugin or (), seed, jobs, layout, quiet)
    if row is not None:
        _one_row(own, row, method or (), plugin or (), seed, jobs, layout)


def _every_row(
    own: Own,
    out: Path,
    specs: Sequence[str],
    plugin: Sequence[str],
    seed: int,
    jobs: int | None,
    layout: dict[str, Any],
    quiet: bool,
) -> None:
    from .writing import new_table

    mixed = ["value", "_value"] if layout["top"] else []
    with new_table(out, mixed) as write, redirect_stdout(sys.stderr):
        from . import data_file
        from .pieces import Layout

        methods = data_file.methods(specs, plugin)
        if len(methods) > 1:
            raise UsageError(f"a file holds one method's values, and {len(methods)} are named")
        with data_file.opened(own.given(), methods) as data:
            method = next(iter(methods), None)
            notes = data_file.every_row(
                data, method, seed, jobs, write, Layout(**layout), quiet=quiet
            )
    if not quiet:
        print(*(f"Note: {note}." for note in notes), sep="\n", file=sys.stderr)
        rows = "1 row" if data.total == 1 else f"{data.total:,} rows"
        rows = f"the reasons of {rows}" if layout["top"] else rows
        print(f"Wrote {rows} to {out}", file=sys.stderr)


def _one_row(
    own: Own,
    row: int,
    specs: Sequence[str],
    plugin: Sequence[str],
    seed: int,
    jobs: int | None,
    layout: dict[str, Any],
) -> None:
    from bench.registry.plugins import by_name

    from . import data_file

    with redirect_stdout(sys.stderr):
        methods = data_file.methods(specs, plugin)
        with data_file.opened(own.given(), methods) as data:
            explanations, skipped = data_file.one_row(data, row, methods, seed, jobs)
    if layout["top"] is None:
        print(by_name("bench.reports.reasons:render")(explanations, skipped), end="")
    else:
        print(by_name("bench.reports.reasons:render_top")(explanations, skipped, **layout), end="")
