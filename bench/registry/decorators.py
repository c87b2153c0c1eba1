"""`@bench.method`, `@bench.task` and `@bench.metric`, which check and register a function."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

from bench.core.declarations import Returns, Takes
from bench.errors import UsageError, unknown

from .entries import (
    METHODS,
    METRICS,
    TASKS,
    E,
    Method,
    Metric,
    Passes,
    Registry,
    Task,
    always,
    never,
)

if TYPE_CHECKING:
    from bench.core.case import Case, Reference

F = TypeVar("F", bound=Callable[..., Any])


def _decorator(registry: Registry[E], kind: type[E], name: str, **more: Any) -> Callable[[F], F]:
    if not isinstance(name, str):
        raise UsageError(f'write @bench.{registry.kind}("a-name"), with the name in brackets')

    def register(function: F) -> F:
        registry.add(kind(name, function, **more))
        return function

    return register


def _names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _one_of(what: str, value: str, choices: Iterable[str]) -> str:
    if value not in choices:
        raise unknown(what, value, choices)
    return value


def method(
    name: str,
    *,
    needs: str | Iterable[str] = (),
    returns: Returns = "contributions",
    procedure: str | None = None,
    control: bool = False,
    default: bool = False,
    takes: Takes = "numbers",
    averages: bool = True,
    passes: Passes | None = None,
    suits: Callable[[Any], bool] = always,
    reads_reference: Callable[..., bool] = always,
    takes_population: Callable[..., bool] = never,
    threaded: bool = False,
    interactions: Callable[..., Any] | None = None,
) -> Callable[[F], F]:
    """Register `function(problem, *, options) -> attributions` as a method.

    needs: "gradients", "module" (an `nn.Module` to look into). Without them it is skipped.
    returns: contributions add up to a change in output; sensitivities and masks do not.
    procedure: it is not ranked on a metric or reference that declares the same one.
    control: it is the floor that every run includes.
    default: it runs when no methods are named.
    takes: "numbers" (rows of one target, and one baseline at a time), "rows" (the same, with all
        targets at once) or "features" (the whole problem, with its groups and its reference).
    averages: on a reference of several rows, the core runs it on each and averages. With False it
        runs once, with their mean as the baseline and the rows themselves as the background.
    passes: `(problem, players, **options)` -> the forward passes that a row with so many players
        costs, a backward pass counting as one more. Where the core averages, for one baseline.
        The first round is sized by it.
    suits: `(problem)` -> whether it is worth comparing there, where no methods are named.
    reads_reference: `(**options)` -> whether it reads one. If not, a table needs no background.
    takes_population: `(problem, **options)` -> whether it does without `problem.reference` where
        there is a population. An explainer then saves choosing those rows.
    threaded: it uses several cores by itself, so the command `explain` starts no workers for it.
    interactions: for a method of Shapley values, `(problem, **options)` -> half of each pair's
        Shapley interaction, (rows, features, features). `Explainer.interactions` adds the diagonal.
    """
    return _decorator(
        METHODS,
        Method,
        name,
        needs=tuple(_one_of("need", n, ("gradients", "module")) for n in _names(needs)),
        returns=_one_of("kind of result", returns, get_args(Returns)),
        procedure=procedure,
        control=control,
        default=default,
        takes=_one_of("kind of problem", takes, get_args(Takes)),
        averages=averages,
        passes=passes,
        suits=suits,
        reads_reference=reads_reference,
        takes_population=takes_population,
        threaded=threaded,
        interactions=interactions,
    )


def task(
    name: str,
    *,
    metrics: str | Iterable[str] = (),
    extra_metrics: str | Iterable[str] = (),
    rank_by: str | None = None,
    units: str = "cases",
    seeds: int = 3,
    shared_units: bool = False,
    methods: str | Iterable[str] = (),
    downloads: bool = False,
) -> Callable[[F], F]:
    """Register `function(seed, *, options)` as a task.

    It yields `Case`s, any `Figure`s, and a `Skip` for each part that it has to leave out.

    metrics: the default table's columns, before the costs.
    extra_metrics: also recorded by default, but left out of the default table.
    rank_by: the metric that orders the table and decides the verdict. With None, `faithfulness`
        does.
    units: what the intervals are over, in words: "agents", "blocks of rows".
    seeds: how many seeds a run uses by default.
    shared_units: every seed yields the same units, so that more seeds add none.
    methods: the specs that run where none are named, in place of the usual defaults.
    downloads: it fetches a model, so `all` leaves it out.
    """
    return _decorator(
        TASKS,
        Task,
        name,
        metrics=_names(metrics),
        extra_metrics=_names(extra_metrics),
        rank_by=rank_by,
        units=units,
        seeds=seeds,
        shared_units=shared_units,
        methods=_names(methods),
        downloads=downloads,
    )


def metric(
    name: str,
    *,
    better: Literal["higher", "lower"],
    needs: str | Iterable[str] = (),
    per_row: bool = False,
    reduce: Literal["mean", "max", "sum"] = "mean",
    procedure: str | None = None,
    reference: "Callable[[Case], Reference] | None" = None,
    role: Literal["quality", "decides", "informs", "cost"] = "quality",
    error: bool = False,
    takes: Takes = "numbers",
    passes: Passes | None = None,
    shares: str | None = None,
) -> Callable[[F], F]:
    """Register `function(evaluation, *, options)` as a metric.

    needs: "contributions", "gradients", "module", a "second" removal, or a reference's name.
    per_row: it is called on any rows of one case, and returns (rows,) or a `Score`.
        Otherwise it is called on one unit's rows of one case, and returns a number.
    reduce: how the values of rows, and of cases, make a unit's value.
    procedure: a method that declares the same one is not ranked on it.
    reference: makes the first reference in `needs` for a case that lacks it.
    role: "decides" marks a measure of faithfulness, which brings `faithfulness` into the run; one
        only "informs" if a useless method can win it; the others are a "cost", or "quality".
    error: it grows with the attributions' scale. Runs then store what all zeros score, and
        verdicts judge an error by that.
    takes: as for a method.
    passes: as for a method, for one row of the reference; by default none.
    shares: a name for those passes, where they are made once for all methods.
    """
    return _decorator(
        METRICS,
        Metric,
        name,
        better=_one_of("direction", better, ("higher", "lower")),
        needs=_names(needs),
        per_row=per_row,
        reduce=_one_of("reduction", reduce, ("mean", "max", "sum")),
        procedure=procedure,
        reference=reference,
        role=_one_of("role", role, ("quality", "decides", "informs", "cost")),
        error=error,
        passes=passes,
        shares=shares,
        takes=_one_of("kind of problem", takes, get_args(Takes)),
    )
