"""Specs: `name[option=value,swept=[a,b]]`, several to a comma-separated line."""

import math
import re
from collections.abc import Iterable
from itertools import product
from typing import Any

from bench.errors import UsageError, unknown

from .entries import Bound, E, Registry
from .options import REQUIRED, convert

MAX_SWEEP = 100_000

_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s\[\],='"](?:[^\[\],=]*[^\s\[\],=])?)"""
_LIST = rf"\[\s*{_VALUE}(?:\s*,\s*{_VALUE})*\s*\]"
_SETTING = rf"([\w-]+)\s*=\s*({_LIST}|{_VALUE})"
_SPEC = re.compile(
    rf"\s*(?P<name>[^\s\[\],][^\[\],]*?)\s*"
    rf"(?:\[\s*(?P<settings>{_SETTING}(?:\s*,\s*{_SETTING})*)?\s*\]\s*)?(?:,(?=.*\S)|$)"
)


def parse(line: str) -> list[tuple[str, dict[str, list[str]]]]:
    """Each spec's name, and the texts of the values that it gives each option."""
    specs: list[tuple[str, dict[str, list[str]]]] = []
    position = 0
    while position < len(line) or not specs:
        if not (match := _SPEC.match(line, position)):
            raise UsageError(
                f"malformed spec {line[position:]!r}; write name, name[option=value] "
                "or name[option=[a,b]], with commas between"
            )
        settings: dict[str, list[str]] = {}
        for key, values in re.findall(_SETTING, match["settings"] or ""):
            option = key.replace("-", "_")
            if option in settings:
                raise UsageError(f"{match['name']} sets the option {option!r} twice")
            settings[option] = re.findall(_VALUE, values)
        specs.append((match["name"], settings))
        position = match.end()
    return specs


def resolve(registry: Registry[E], specs: str | Iterable[str]) -> list[Bound[E]]:
    """Every combination that the specs name, once each."""
    found: dict[str, Bound[E]] = {}
    for line in [specs] if isinstance(specs, str) else specs:
        if not isinstance(line, str):
            raise UsageError(f"name each {registry.kind} by a string, not {type(line).__name__}")
        for name, settings in parse(line):
            entries = everything(registry) if name == "all" else [registry[name]]
            for entry in entries:
                found.update({bound.label: bound for bound in _sweep(entry, settings)})
    return list(found.values())


def everything(registry: Registry[E]) -> list[E]:
    """What `all` names: the whole registry, less any tasks that download."""
    return [entry for entry in registry.all().values() if not getattr(entry, "downloads", False)]


def resolve_one(registry: Registry[E], spec: str) -> Bound[E]:
    first, *others = resolve(registry, spec)
    if others:
        raise UsageError(f"{spec!r} names {len(others) + 1} {registry.kind}s; name one")
    return first


def _sweep(entry: E, settings: dict[str, list[str]]) -> list[Bound[E]]:
    values: dict[str, list[Any]] = {}
    for name, texts in settings.items():
        if name not in entry.options:
            raise unknown(f"{entry.name} option", name, entry.options)
        values[name] = []
        for text in texts:
            try:
                values[name].append(convert(text, entry.options[name]))
            except UsageError as error:
                raise UsageError(f"{entry.name}[{name}={text}]: {error}") from None
    for name, option in entry.options.items():
        if option.default is REQUIRED and name not in values:
            raise UsageError(f"{entry.name} needs a value for {name!r}: {entry.name}[{name}=...]")
    if (size := math.prod(map(len, values.values()))) > MAX_SWEEP:
        raise UsageError(f"{entry.name} sweeps {size:,} combinations; the limit is {MAX_SWEEP:,}")
    swept = [Bound(entry, dict(zip(values, row, strict=True))) for row in product(*values.values())]
    for bound in swept:
        _ = bound.arguments  # builds any group of options, which may refuse a combination
    return swept
