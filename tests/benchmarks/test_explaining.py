"""What an explainer adds to its method, and what a large file takes."""

import statistics
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

import bench
from bench.core.calling import attribute
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.shapley.setups import Setups
from tests.inner import explained

pytestmark = pytest.mark.filterwarnings("ignore:treeshap")

RAW = Path(__file__).parents[2] / "examples" / "tables" / "raw.csv"
ROWS = 1_000_000


def table(rows, columns=30):
    numbers = np.random.default_rng(0).standard_normal((rows, columns), dtype=np.float32)
    return pd.DataFrame(numbers).add_prefix("x")


def booster(frame, trees=100):
    xgboost = pytest.importorskip("xgboost")
    labels = np.sin(frame.x0 * frame.x1) + frame @ np.linspace(0, 1, frame.shape[1])
    return xgboost.XGBRegressor(n_estimators=trees, max_depth=6, n_jobs=1).fit(frame, labels)


def network():
    torch.manual_seed(0)
    layers = nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    return nn.Sequential(*layers)


def on_text(spec):
    hf = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    text = "the film was not very good but the food was wonderful"
    words = dict.fromkeys(["[PAD]", "[MASK]", *text.split()])
    pieces = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}))
    pieces.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]", "mask_token": "[MASK]"}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=pieces, **special)
    config = hf.DistilBertConfig(vocab_size=len(words), n_layers=2)
    model = hf.DistilBertForSequenceClassification(config)
    return bench.Explainer(model, method=spec, tokenizer=tokenizer), [text]


def on_image(spec):
    hf = pytest.importorskip("transformers")
    config = hf.ResNetConfig(depths=[1, 1], hidden_sizes=[64, 128], layer_type="basic")
    explainer = bench.Explainer(hf.ResNetForImageClassification(config), method=spec, by="patch")
    return explainer, torch.randn(1, 3, 128, 128)


def explainer_and_row(name, spec):
    if name in ("text", "image"):
        return on_text(spec) if name == "text" else on_image(spec)
    model, rows = on_table(name)
    return bench.Explainer(model, rows, spec), rows[7:8]


def on_table(name):
    """A model and its rows."""
    if name == "pipeline":
        rows = pd.read_csv(RAW)
        labels = rows.pop("label")
        texts = OneHotEncoder(sparse_output=False), ["job", "home", "purpose"]
        steps = make_column_transformer(texts, remainder="passthrough")
        return make_pipeline(steps, HistGradientBoostingClassifier()).fit(rows, labels), rows
    rows = table(2000)
    if name == "booster":
        return booster(rows), rows
    return network(), rows if name == "network-frame" else torch.tensor(rows.to_numpy())


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("booster", "treeshap"),
        ("booster", "shapley-gp"),
        ("pipeline", "treeshap"),
        ("network", "deeplift-complete"),
        ("network", "gradient"),
        ("network-frame", "deeplift-complete"),
        ("text", "deeplift-complete"),
        ("image", "deeplift-complete"),
    ],
)
def test_one_row_after_the_first(benchmark, ratio, torch_import, name, spec):
    """Any call may take 1/1400 of torch's import, which is about a millisecond."""
    explainer, row = explainer_and_row(name, spec)
    case = explained(explainer, row).case
    method, setups = resolve_one(METHODS, spec), Setups()
    own, whole = [], []

    @contextmanager
    def meter():
        start = time.process_time()
        yield
        own[-1] += time.process_time() - start

    for _ in range(20):
        own.append(0.0)
        with setups.in_use():
            attribute(method, case.problem, targets=case.targets, meter=meter)
        start = time.process_time()
        explainer(row)
        whole.append(time.process_time() - start)
    benchmark.pedantic(explainer, (row,), rounds=1)
    own, whole = (1000 * statistics.median(times) for times in (own, whole))
    what = f"({whole:.2f} ms against {own:.2f} ms) times the method's own work, less that"
    ratio(what, (whole - torch_import / 1.4) / own, at_most=1.5)


def test_the_one_line_form_against_its_method(race):
    model, rows = network(), torch.randn(20_000, 30)
    method = resolve_one(METHODS, "deeplift-complete")
    problem = bench.Problem(model, rows)

    def bare():
        """With a pass for the targets, and one batch again as the check of the model."""
        problem.outputs(rows[: problem.batch_rows])
        return attribute(method, problem, targets=problem.outputs(rows).argmax(1))

    race(lambda: bench.explain(model, rows), bare, within=1.3, rounds=5)


@pytest.fixture
def explain_file(start, tmp_path):
    """(model, rows) -> the command's CPU seconds and peak MB, from Parquet to Parquet."""

    def run(model, rows):
        model.save_model(tmp_path / "model.json")
        rows.to_parquet(tmp_path / "rows.parquet")
        (tmp_path / "out.parquet").unlink(missing_ok=True)
        bench.explain(model, rows[:2000])  # the kernels are compiled once on a machine
        words = "explain --model model.json --data rows.parquet --out out.parquet --jobs 2 --quiet"
        peak, used = 0, 0.0
        running = start("-m", "bench", *words.split())
        while running.poll() is None:
            with suppress(psutil.Error):
                process = psutil.Process(running.pid)
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
                used = max(used, sum(process.cpu_times()[:2]))
            time.sleep(0.05)
        assert running.returncode == 0, running.communicate()[1]
        return used, peak / 1e6

    return run


def test_a_million_rows_from_parquet_to_parquet(
    benchmark, ratio, explain_file, torch_import, tmp_path
):
    """What the libraries hold depends on torch's build, and shows on a file of 200 rows."""
    rows = table(ROWS)
    model = booster(rows[:20_000])
    floor = min(explain_file(model, rows[:200])[1] for _ in range(2))  # the first may compile
    seconds, megabytes = benchmark.pedantic(explain_file, (model, rows), rounds=1)
    found = pd.read_parquet(tmp_path / "out.parquet")
    assert np.array_equal(found.row, np.arange(ROWS))
    totals = found[::100].iloc[:, 3:].sum(axis=1)
    assert np.allclose(totals, model.predict(rows[::100]), atol=1e-3)
    ratio("MB at the peak", megabytes, at_most=None if torch.version.cuda else 1000)
    ratio(f"MB more than the {floor:.0f} MB on 200 rows", megabytes - floor, at_most=350)
    ratio(f"({seconds:.1f} s of CPU) imports of torch", seconds / torch_import, at_most=40)


def test_the_page_about_a_model_on_100_000_rows(benchmark, ratio, start, torch_import, tmp_path):
    rows = table(100_000)
    model = booster(rows[:20_000], trees=200)
    model.save_model(tmp_path / "model.json")
    rows.assign(town=np.resize(list("abcde"), len(rows))).to_csv(tmp_path / "rows.csv", index=False)
    bench.Explainer(model, rows).interactions(rows[:2000])  # the kernels are compiled once
    words = "explain --model model.json --data rows.csv --drop town --segment town --out model.html"

    def run():
        """The command's CPU time on one thread, from the start of Python."""
        before = sum(psutil.Process().cpu_times()[2:4])
        running = start("-m", "bench", *words.split(), "--jobs", "1")
        errors = running.communicate()[1]
        assert running.returncode == 0, errors
        return sum(psutil.Process().cpu_times()[2:4]) - before

    seconds = benchmark.pedantic(run, rounds=1)
    page = (tmp_path / "model.html").read_text("utf-8")
    assert "The strongest pair is" in page
    what = f"({seconds:.1f} s of CPU) imports of torch"
    ratio(what, seconds / torch_import, at_least=1, at_most=8)
    ratio("MB", len(page.encode()) / 1e6, at_most=3)


def test_memory_stays_flat_from_one_million_rows_to_three(benchmark, ratio, explain_file):
    """The further rows hold 240 MB, and their values 480. Allocators keep up to 100 MB spare."""
    rows = table(3 * ROWS)
    model = booster(rows[:20_000], trees=5)
    before = explain_file(model, rows[:ROWS])[1]
    after = benchmark.pedantic(explain_file, (model, rows), rounds=1)[1]
    ratio(f"({before:.0f} MB at first) MB more", after - before, at_most=150)
