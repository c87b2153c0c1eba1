"""The manual's examples run, and its links lead somewhere.

A Python or TOML block whose first line is `# NAME.py` or `# NAME.toml` is saved as that file. Other
Python blocks are run, and so is each line of an `sh` block, beside a copy of examples/.
"""

import os
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from bench.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN = (
    "running",
    "python",
    "tables",
    "plots",
    "writing-a-method",
    "writing-a-task",
    "writing-a-metric",
)


def blocks(name):
    text = (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")
    return re.findall(r"^```(python|toml|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_line(line):
    match shlex.split(line):
        case ["cd", folder]:
            os.chdir(folder)
        case ["python", script]:
            runpy.run_path(script, run_name="__main__")
        case ["python", "-m", "bench", *words]:
            in_process = ["--jobs", "0"] if words[0] in ("run", "explain") else []
            assert main([*words, *in_process]) == 0, line
        case _:
            pytest.fail(f"cannot run {line!r}")


@pytest.mark.parametrize("name", RUN)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = shutil.ignore_patterns(
        "accepted", "today", "reasons.csv", "codes.csv", "*.png", "*.html"
    )  # by a reader, in a checkout
    shutil.copytree(ROOT / "examples", "examples", ignore=made)
    namespace = {}
    for language, code in blocks(name):
        if saved := re.match(r"# (\w+\.(py|toml))\n", code):
            Path(saved[1]).write_text(code)
        elif language == "python":
            exec(code, namespace)
        else:
            for line in code.splitlines():
                run_line(line)
    assert list(tmp_path.rglob("model.html" if name == "plots" else "report.html"))


def test_the_page_shows_the_example_file():
    (_, shown), *_ = blocks("writing-a-method")
    assert shown == "# methods.py\n" + (ROOT / "examples" / "methods.py").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8")
