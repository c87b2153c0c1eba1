"""The command `check`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import bench
from bench.errors import describe
from bench.registry import plugins

if TYPE_CHECKING:
    from bench.registry.entries import Bound, Method

BROKEN = "BROKEN"
Line = tuple[str, str, str]  # what was tested, the verdict, the detail


def check(method: str, *, plugin: list[str] | None = None) -> int:
    """Test whether a method keeps the contract, and which axioms it meets.

    The exit status is 1 if the contract is broken. Axioms are only reported.

    Parameters
    ----------
    method
        The method, with any options: 'ig[steps=16]'.
    plugin
        A file or module that registers methods. Repeat it for several.
    """
    from bench.registry.entries import METHODS
    from bench.registry.specs import resolve_one

    plugins.load(plugin or ())
    bound = resolve_one(METHODS, method)
    lines = _contract(bound)
    _show("Contract", lines)
    if any(verdict == BROKEN for _, verdict, _ in lines):
        print(f"{bound.label} breaks the contract.")
        return 1
    axioms = list(_axioms(bound))
    _show("Axioms", axioms)
    broken = any(verdict == BROKEN for _, verdict, _ in axioms)
    print(f"{bound.label} {'breaks' if broken else 'keeps'} the contract.")
    return int(broken)


def _contract(method: "Bound[Method]") -> list[Line]:
    from . import contract, probes

    found, skipped = {}, {}
    for name, problem in probes.problems().items():
        try:
            found[name] = contract.findings(method, problem)
        except bench.Skip as skip:
            skipped[name] = describe(skip)
    if not found:
        from . import estimators

        for name, problem in estimators.problems().items():
            with suppress(bench.Skip):
                found[name] = contract.findings(method, problem)
    if not found:
        reason = next(iter(skipped.values()))
        raise bench.UsageError(f"{method.label} skips every problem of the check: {reason}")
    lines = []
    for clause in contract.CLAUSES:
        tested = {name: its[clause] for name, its in found.items() if clause in its}
        if breaches := [f"on {name}: {breach}" for name, breach in tested.items() if breach]:
            lines.append((clause, BROKEN, breaches[0]))
        elif tested:
            lines.append((clause, "ok", ""))
        else:
            draws = any(its.get(contract.REPEATABLE, "") is None for its in found.values())
            lines.append((clause, "not tested", "it draws at random" if draws else ""))
    return lines + [(f"on {name}", "skipped", reason) for name, reason in skipped.items()]


def _axioms(method: "Bound[Method]") -> Iterator[Line]:
    from .properties import AXIOMS, TOLERANCE

    for axiom in AXIOMS:
        if method.entry.returns not in axiom.applies_to:
            continue
        try:
            off = axiom.measure(method)
        except bench.Skip as skip:
            yield axiom.name, "skipped", describe(skip)
        except (Exception, SystemExit) as error:
            yield axiom.name, BROKEN, describe(error)
        else:
            verdict = "met" if off <= TOLERANCE else f"off by {off:.2g}"
            yield axiom.name, verdict, axiom.claim


def _show(title: str, lines: list[Line]) -> None:
    print(title)
    for tested, verdict, detail in lines:
        print(f"  {tested:<28}{verdict:<15}{detail}".rstrip())
    print()
