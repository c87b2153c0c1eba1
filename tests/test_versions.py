"""The versions that `tox -e lowest` installs are the lowest that the project declares."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def bounds(lines, operator):
    found = {}
    for requirement in map(Requirement, lines):
        (bound,) = (part for part in requirement.specifier if part.operator == operator)
        found[requirement.name] = bound.version
    return found


def test_the_lowest_versions_are_the_declared_ones():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    declared = bounds(
        [*project["dependencies"], *extras["cluster"], *extras["hub"], *extras["onnx"]], ">="
    )
    lines = (ROOT / "tests" / "lowest.txt").read_text(encoding="utf-8").splitlines()
    assert bounds([line for line in lines if not line.startswith("#")], "==") == declared
