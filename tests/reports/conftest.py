import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

import bench


@pytest.fixture
def hostile():
    return ["<script>alert(1)</script>", "=1+1", r"a|b_$\alpha$ & *c* \input{x}"]


@pytest.fixture
def hostile_run(run_toy, hostile):
    """Methods, features and a task whose names mean something to some format, with two sweeps."""
    for power, name in enumerate(hostile, 1):
        bench.method(name)(lambda problem, power=power: problem.inputs**power)

    @bench.task("@task<b>", metrics=("deletion", "local_accuracy"), seeds=1)
    def named(seed, *, rows: int = 60):
        problem = bench.Problem(lambda x: x.sum(1), torch.randn(rows, 3))
        known = {"importance": bench.Reference(torch.ones(3))}
        yield bench.Case(
            "=A1", problem, known, blocks=torch.arange(rows) % 6, feature_names=hostile
        )
        cell = {"row": hostile[0], "column": hostile[2]}
        yield bench.Figure("heat", hostile[2], "heatmap", [cell | {"value": 0.5}])
        tile = {"dots": [[1, 0], [-1, 1]], "values": [[1, 0], [-2, 0]], "arrow": 1}
        yield bench.Figure("tiles", hostile[0], "tiles", [cell | tile])

    return run_toy([*hostile, "noisy[tag=[1,2]]", "bad"], "@task<b>[rows=[60,120]]")


# Not for the session: while Playwright runs, its event loop is in the way of other tests' own.
@pytest.fixture(scope="module")
def browser():
    """Playwright's own Chromium, which the workflow installs, or else the one on the path."""
    with sync_playwright() as playwright:
        path = None
        if not Path(playwright.chromium.executable_path).exists():
            path = shutil.which("chromium") or shutil.which("google-chrome")
            if path is None and not os.environ.get("CI"):
                pytest.skip("there is no Chromium; run `playwright install chromium`")
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Open a page. After the test: it fetched nothing, logged nothing and opened no dialog."""
    pages, events = [], []

    def open_page(file, width=1280, **options):
        page = browser.new_page(viewport={"width": width, "height": 800}, **options)
        pages.append(page)
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(event))
        allowed = ("data:", file.as_uri())
        page.on("request", lambda sent: sent.url.startswith(allowed) or events.append(sent.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert events == []


@pytest.fixture
def run_own(tmp_path):
    """bench.run on a model of one's own, in this process, into a new folder."""
    numbers = itertools.count()

    def run(model, data, methods, **options):
        out = tmp_path / f"own{next(numbers)}"
        options = {"metrics": "faithfulness_correlation[subsets=20],deletion"} | options
        return bench.run(
            methods=methods, model=model, data=data, out=out, jobs=0, quiet=True, **options
        )

    return run


@pytest.fixture
def photos(tmp_path):
    """A folder of noisy images, a model that reads only their top left corner, and a processor."""
    folder, draw = tmp_path / "photos", np.random.default_rng(0)
    folder.mkdir()
    for number in range(6):
        pixels = draw.integers(100, 256, (48, 48 + number, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"MARKER{number}.png")

    def processor(image):
        return torch.tensor(np.array(image)[:, :48]).permute(2, 0, 1) / 255

    return lambda images: images[:, :, :16, :16].sum((1, 2, 3)), folder, processor


@pytest.fixture
def reviews():
    """A model that counts "good" for and "bad" against, and some texts."""

    def model(texts):
        return np.array([text.count("good") - 0.5 * text.count("bad") for text in texts])

    return model, [f"MARKER{n} was good <i>or</i> bad &lt; {'so ' * n}so" for n in range(6)]
