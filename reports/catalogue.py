"""What `python -m bench list` prints."""

import textwrap
from collections.abc import Iterator

from bench.registry.entries import METHODS, METRICS, TASKS, Entry, Method, Metric
from bench.registry.options import REQUIRED, spell
from bench.running import suite

WIDTH = 100
INDENT = 28


def render(only: str | None) -> str:
    sections = {registry.kind + "s": registry for registry in (TASKS, METHODS, METRICS)}
    parts = []
    for title, registry in sections.items():
        if only in (None, title):
            entries = sorted(registry.all().items())
            parts.append([title.title(), *(line for _, e in entries for line in _entry(e))])
    if only in (None, "suites"):
        found = suite.builtin().items()
        parts.append(["Suites", *(_row(name, suite.description(path)) for name, path in found)])
    return "\n\n".join("\n".join(part) for part in parts)


def _entry(entry: Entry) -> Iterator[str]:
    tags = []
    if isinstance(entry, Metric):
        tags.append(f"{entry.better} is better")
    if isinstance(entry, Method):
        if entry.default:
            tags.append("default")
        tags += [f"needs {need}" for need in entry.needs]
    yield _row(entry.name, entry.summary + (f" ({'; '.join(tags)})" if tags else ""))
    options = [
        f"{name}={'...' if option.default is REQUIRED else spell(option.default)}"
        for name, option in entry.options.items()
    ]
    if options:
        yield _row("", f"[{', '.join(options)}]")


def _row(name: str, text: str) -> str:
    start = f"  {name} ".ljust(INDENT)
    wrapped = textwrap.fill(
        text, WIDTH, initial_indent=start, subsequent_indent=" " * INDENT, break_on_hyphens=False
    )
    return wrapped or start.rstrip()
