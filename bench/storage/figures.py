"""Figures as files."""

from dataclasses import asdict
from pathlib import Path

from bench.core.figures import Figure
from bench.registry.plugins import by_name

from .files import write_json


def write(figure: Figure, folder: Path) -> Path:
    """Save NAME.figure.json, which `report` reads, and draw NAME.png. Returns the picture."""
    write_json(folder / f"{figure.name}.figure.json", asdict(figure))
    picture = folder / f"{figure.name}.png"
    by_name("bench.reports.figures:save")(figure, picture)
    return picture
