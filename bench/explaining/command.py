"""The command `explain`. It imports what it needs late, so that `--help` does not wait."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from bench.errors import UsageError
from bench.registry.plugins import by_name
from bench.subjects.flags import NO_MODEL, Own

if TYPE_CHECKING:
    from bench.registry.entries import Bound, Method

    from .data_file import DataFile
    from .reasons import Layout

What = Parameter(group="What to explain")
How = Parameter(group="How to run")
TABLES, PICTURES, PAGE = (".csv", ".parquet", ".pq"), (".png", ".svg", ".pdf"), ".html"
LEAST_ROWS = 30  # for a page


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
    segment: Annotated[str | None, What] = None,
    rows: Annotated[int | None, What] = None,
    own: Own = NO_MODEL,
    plugin: Annotated[list[str] | None, How] = None,
    seed: Annotated[int, How] = 0,
    jobs: Annotated[int | None, How] = None,
    quiet: Annotated[bool, How] = False,
) -> None:
    """Explain every row of a file, one row under several methods, or the model as a whole.

    Parameters
    ----------
    out
        A new file: .csv or .parquet for every row's attributions, .html for a page about a model
        of tables or, with --row, .png, .svg or .pdf for a picture.
    row
        Print the top reasons of this row, counting from 0, or draw them.
    method
        A spec, such as 'ig[steps=16]'; by default the first that suits the model of treeshap,
        linearshap, deeplift-complete, shapley-surrogate and shapley-gp, or for a language model's
        answers attention-gates. With --row, several; by default it prints the first four that run
        would compare.
    top
        Write each row's K largest reasons, a line for each, in place of every attribution. In a
        picture, draw K features.
    sign
        With --top, only the reasons that raise the output, or only those that lower it.
    errors
        Also write each attribution's standard error.
    segment
        For the page, a column whose groups of rows are compared. It may be a dropped one.
    rows
        For the page, how many rows to sample; by default 200 to 10,000, by the method's cost.
    plugin
        A Python file or module that registers methods. It will be run.
    seed
        For methods that draw at random.
    jobs
        How many cores to use; by default all.
    quiet
        Show no progress and no notes.
    """
    from .reasons import Layout

    if missing := [name for name in ("model", "data") if getattr(own, name) is None]:
        raise UsageError(f"explain needs --{' and --'.join(missing)}")
    numbers = ("row", row, 0), ("seed", seed, 0), ("jobs", jobs, 0), ("rows", rows, LEAST_ROWS)
    for name, value, least in numbers:
        if value is not None and value < least:
            raise UsageError(f"--{name} must be a whole number from {least}, not {value}")
    layout = Layout(top, sign, errors)
    request = _Request(own, method or (), plugin or (), seed, jobs, quiet)
    suffix = None if out is None else out.suffix.lower()
    if suffix != PAGE:
        _refuse("is for the page of --out model.html", segment=segment, rows=rows)
    if out is None and row is not None:
        _print_row(request, row, layout)
    elif out is not None and row is not None and suffix in PICTURES:
        _refuse("does not apply to a picture", sign=sign, errors=errors)
        _draw_row(request, row, top, out)
    elif out is None or row is not None or suffix in PICTURES:
        raise UsageError(
            "give either --out reasons.csv for every row, --out model.html for a page, or --row N "
            "for one row, which --out row.png then draws"
        )
    elif suffix == PAGE:
        _refuse("does not apply to a page", top=top, sign=sign, errors=errors)
        _write_page(request, rows, segment, out)
    elif suffix in TABLES:
        _write_table(request, layout, out)
    else:
        raise UsageError(f"--out must be a .csv or .parquet file, .html or .png, not {out}")


def _refuse(why: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise UsageError(f"--{name} {why}")


@dataclass(frozen=True)
class _Request:
    """The options that all forms of the command share."""

    own: Own
    specs: Sequence[str]
    plugin: Sequence[str]
    seed: int
    jobs: int | None
    quiet: bool

    @contextmanager
    def opened(self, *, several: bool) -> Iterator[tuple["DataFile", list["Bound[Method]"]]]:
        """The data and the named methods. Meanwhile, what a model prints goes to stderr."""
        from . import data_file

        with redirect_stdout(sys.stderr):
            methods = data_file.methods(self.specs, self.plugin)
            if len(methods) > 1 and not several:
                raise UsageError(f"a file holds one method's values, and {len(methods)} are named")
            with data_file.opened(self.own.given(), methods) as data:
                yield data, methods

    def tell(self, notes: Sequence[str], what: str, out: Path) -> None:
        if not self.quiet:
            lines = [*(f"Note: {note}." for note in notes), f"Wrote {what} to {out}"]
            print(*lines, sep="\n", file=sys.stderr)


def _write_table(request: _Request, layout: "Layout", out: Path) -> None:
    from .writing import new_table

    mixed = ["value", "_value"] if layout.top else []
    with new_table(out, mixed) as write, request.opened(several=False) as (data, methods):
        from .data_file import every_row

        method, seed, jobs = next(iter(methods), None), request.seed, request.jobs
        notes = every_row(data, method, seed, jobs, write, layout, quiet=request.quiet)
    rows = "1 row" if data.total == 1 else f"{data.total:,} rows"
    request.tell(notes, f"the reasons of {rows}" if layout.top else rows, out)


def _write_page(request: _Request, rows: int | None, segment: str | None, out: Path) -> None:
    from bench.storage.files import new_file

    with new_file(out) as file, request.opened(several=False) as (data, methods):
        from .summary import summary

        method, seed, jobs = next(iter(methods), None), request.seed, request.jobs
        found = summary(data, method, seed, jobs, rows, segment, quiet=request.quiet)
        render = by_name("bench.reports.model_page:render")
        file.write(render(found, request.own.model, request.own.data).encode())
    request.tell(found.notes, "a page about the model, which shows data,", out)


def _draw_row(request: _Request, row: int, top: int | None, out: Path) -> None:
    from bench.storage.files import new_file

    with new_file(out) as file, request.opened(several=True) as (data, methods):
        from .data_file import notes_on, one_row

        calls, skipped = one_row(
            data, row, methods or [None], request.seed, request.jobs, quiet=request.quiet
        )
        draw = by_name("bench.reports.plots:file_of_row")
        content, notes = draw(calls, top, out.suffix[1:].lower())
        file.write(content)
    each = (note for call in calls for note in notes_on(call, call.warnings))
    request.tell([*dict.fromkeys(each), *skipped, *notes], f"a picture of row {row}", out)


def _print_row(request: _Request, row: int, layout: "Layout") -> None:
    if layout.errors and layout.top is None:
        raise UsageError("--errors is for the file of --out, or for the reasons of --top K")
    from .data_file import one_row

    with request.opened(several=True) as (data, methods):
        calls, skipped = one_row(
            data, row, methods, request.seed, request.jobs, quiet=request.quiet
        )
    if layout.top is None:
        print(by_name("bench.reports.reasons:render")(calls, skipped), end="")
    else:
        print(by_name("bench.reports.reasons:render_top")(calls, skipped, layout), end="")
