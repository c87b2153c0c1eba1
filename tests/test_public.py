"""What the manual calls `bench.NAME` is there."""

import importlib.util
import re
from pathlib import Path

import bench

ROOT = Path(__file__).parents[1]


def test_every_name_in_the_manual_exists():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    names = {*re.findall(r"(?<![\w/.-])bench\.([A-Za-z]\w+)", text), "ShapleyPlan"}
    names.discard("plugins")  # the group of entry points
    assert "explain" in names
    lacking = [
        name
        for name in names
        if not hasattr(bench, name) and importlib.util.find_spec(f"bench.{name}") is None
    ]
    assert lacking == []
