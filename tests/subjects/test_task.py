"""Loading a user's model, checking it, and sending it to a process that lacks its files."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

import bench
from bench.running.study import Study
from bench.subjects.options import Options

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "own_model"
FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=list("abc"))
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")

LAYERS = """
from torch import nn
SCALE = 3
def stretch(x):
    return SCALE * x
class Block(nn.Linear):
    def forward(self, x):
        return stretch(super().forward(x)).tanh()
"""
MODELS = """
import numpy as np, torch
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
import own_layers
from own_layers import Block
print("loading")

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block(3, 2)
    def forward(self, x):
        return own_layers.stretch(self.block(x))

net = Net()
def factory():
    return Net().double()
def function(x):
    return np.sin(own_layers.stretch(x)).sum(1)
def pipeline():
    rows = np.random.normal(size=(9, 3))
    return make_pipeline(FunctionTransformer(own_layers.stretch), Ridge()).fit(rows, rows[:, 0])
def traced():
    return torch.jit.trace(net, torch.ones(2, 3))
def program():
    return torch.export.export(net, (torch.ones(1, 3),))
def program_module():
    free = {0: torch.export.Dim.AUTO}
    return torch.export.export(net, (torch.ones(2, 3),), dynamic_shapes=(free,)).module()
def broken():
    return 1 / 0
def nothing():
    pass
"""
WORKER = """
import json, pickle, sys
for task in pickle.load(sys.stdin.buffer):
    (case,) = task.function(0)
    print(json.dumps(case.problem.outputs(case.problem.inputs).tolist()))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    home = tmp_path / "home"
    home.mkdir()
    (home / "own_layers.py").write_text(LAYERS)
    (home / "models.py").write_text(MODELS)
    FRAME.to_csv(home / "rows.csv", index=False)
    yield home
    sys.modules.pop("own_layers", None)


def make_task(model, data, **options):
    study = Study.of(model, data, Options.of(options))
    return study.tasks(study.most_rows)[0].entry


def outputs(task):
    (case,) = task.function(0)
    return case.problem.outputs(case.problem.inputs)


def python(code, *arguments, given=None):
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], input=given, capture_output=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr.decode()
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_tasks_run_in_a_fresh_process_where_the_files_are_gone(folder, capsys):
    names = ["net", "factory", "function", "pipeline", "program", "program_module"]
    if hasattr(torch.jit, "trace"):  # newer releases have no TorchScript
        names.insert(4, "traced")
    tasks = [make_task(f"{folder}/models.py:{name}", folder / "rows.csv") for name in names]
    assert [task.name for task in tasks] == names
    assert capsys.readouterr().out == "", "standard output is for results"
    block = sys.modules["own_layers"].Block(3, 1)
    torch.export.save(torch.export.export(block, (torch.ones(4, 3),)), folder / "my [net].pt2")
    tasks += [make_task(folder / "my [net].pt2", FRAME), make_task(block, FRAME)]
    assert [task.name for task in tasks[-2:]] == ["my-net", "Block"]
    expected = [outputs(task) for task in tasks]
    torch.testing.assert_close(expected[-2], block(torch.tensor(FRAME.values).float()))
    np.testing.assert_allclose(expected[2][:, 0], np.sin(3 * FRAME.values).sum(1))
    sent = cloudpickle.dumps(tasks)
    shutil.rmtree(folder)
    for found, known in zip(python(WORKER, given=sent), expected, strict=True):
        np.testing.assert_allclose(found, known, rtol=1e-5, atol=1e-6)


def test_the_fingerprint_is_stable_and_follows_what_matters(folder):
    def fingerprint(data=FRAME, **options):
        return make_task(f"{folder}/models.py:net", data, **options).fingerprint

    def changed(**options):
        return {key for key, value in fingerprint(**options).items() if value != first[key]}

    code = """import json, sys
from bench.running.study import Options, Study
print(json.dumps(Study.of(*sys.argv[1:], Options()).tasks(30)[0].entry.fingerprint))"""
    first = fingerprint()
    assert python(code, f"{folder}/models.py:net", f"{folder}/rows.csv") == [first]
    assert changed() == set()
    assert changed(baseline="zero") == {"baseline"}
    assert changed(target="1") == {"target", "model outputs"}
    assert "rows" in changed(rows=10)
    assert "data" in changed(data=FRAME.mask(FRAME.iloc[3, 1] == FRAME, 0))
    (folder / "own_layers.py").write_text(LAYERS + "EDITED = 1\n")
    assert changed() == {"model source"}
    (folder / "models.py").write_text(MODELS.replace("net = Net()", "Net(); net = Net()"))
    assert {"model weights", "model outputs"} <= changed()
    fits = [LinearRegression().fit(FRAME, FRAME[column]) for column in "aab"]
    same, again, other = (make_task(fit, FRAME).fingerprint for fit in fits)
    assert same == again != other


def test_a_model_that_cannot_be_pickled_is_loaded_again_from_its_file(folder):
    source = (
        "import threading\nlock = threading.Lock()\ndef f(x):\n    with lock: return 2 * x[:, 0]"
    )
    (folder / "locked.py").write_text(source)
    task = cloudpickle.loads(cloudpickle.dumps(make_task(f"{folder}/locked.py:f", FRAME)))
    np.testing.assert_allclose(outputs(task)[:, 0], 2 * FRAME["a"])
    (folder / "locked.py").write_text(source.replace("2", "3"))
    with pytest.raises(bench.UsageError, match="answers differently in the worker"):
        outputs(task)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("models.py", "as .*models.py:NAME"),
        ("models.py:nett", "did you mean 'net'"),
        ("models.py:Net", "is a class"),
        ("models.py:broken", r"broken\(\) failed: ZeroDivisionError.*models.py, line \d+"),
        ("models.py:nothing", "not NoneType"),
        ("absent.py:net", "there is no file"),
        ("absent.pt2", "there is no file"),
        ("text.pt2", "not a file that torch.export.save wrote"),
        ("weights.pt2", "torch.export cannot load"),
        ("model.joblib", "there is no file"),
        ("model.pth", "write a function"),
    ],
)
def test_a_model_that_will_not_load(folder, model, message):
    (folder / "text.pt2").write_text("hello")
    torch.save({"weight": torch.ones(2)}, folder / "weights.pt2")
    with pytest.raises(bench.UsageError, match=message):
        make_task(f"{folder}/{model}", FRAME)


CODES = pd.DataFrame({"kind": [0.0, 1, 1, 2, 0, 1], "size": [1.0, 2, 2, 1, 1, 2]})
ENCODED = make_pipeline(OneHotEncoder(), LinearRegression()).fit(CODES, range(6))
LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (nn.Linear(2, 1), FRAME, {}, "takes 2 columns, but the data has 3 .*'c'.*--drop"),
        (ENCODED, CODES[["kind"]], {}, "lacks the column 'size'"),
        (ENCODED, CODES, {}, "at least 20 rows.*background.*baseline"),
        (nn.Linear(3, 2), FRAME, {"target": "c"}, "'c' is a column.*--drop c"),
        (nn.Linear(3, 2), FRAME, {"target": "2"}, "outputs, 0 to 1"),
        (nn.Linear(3, 2), FRAME, {"target": [0, 1]}, "2 targets for 30 rows"),
        (lambda x: x.softmax(0), FRAME, {}, "depends on the other rows"),
        (lambda x: nn.functional.dropout(x).sum(1), FRAME, {}, "different answers"),
        (lambda x: x.sum(1).sqrt(), 9 - np.eye(50)[:, 40:41] * 10, {}, "for row 40 "),
        (lambda x: 1 / x.sum(1), FRAME, {"baseline": "zero"}, "infinity for the baseline"),
        (ENCODED, CODES, {"baseline": 7}, "the baseline.*'kind'"),
        (lambda x: x.sum(1) + LOCK.locked(), FRAME, {}, "cannot be sent to a worker"),
    ],
)
def test_a_model_that_cannot_be_explained_is_refused(model, data, options, message):
    with pytest.raises(bench.UsageError, match=message):
        make_task(model, data, **options)


def test_a_model_cannot_take_a_built_in_tasks_name():
    def digits(rows):
        return rows.sum(1)

    assert make_task(digits, FRAME).name == "my-digits"


def test_a_median_baseline_suits_categories():
    found = outputs(make_task(ENCODED, CODES, baseline="median"))
    np.testing.assert_allclose(found[:, 0], ENCODED.predict(CODES))


def test_targets_follow_the_sampled_rows():
    labels = np.where(FRAME["a"] > 0, "yes", "no")
    model = LogisticRegression().fit(FRAME, labels[::-1])
    (case,) = make_task(model, FRAME.to_numpy(), target=labels, rows=12).function(0)
    assert model.classes_[case.targets].tolist() == labels[case.row_numbers].tolist()
    assert case.feature_names == ("a", "b", "c")


@pytest.mark.parametrize(("name", "skipped"), [("mlp", set()), ("boosted", {"deeplift"})])
def test_the_examples_reach_a_verdict(tmp_path, name, skipped):
    results = bench.run(
        model=f"{EXAMPLES / name}.py:load",
        data=EXAMPLES / "cancer.csv",
        drop=["diagnosis"],
        methods=["deeplift", "perturbation"],
        rows=20,
        out=tmp_path / "run",
        jobs=0,
        quiet=True,
    )
    cells = pd.read_csv(tmp_path / "run" / "cells.csv").set_index("method")
    assert set(cells.index[cells["status"] != "ok"]) == skipped
    assert all("gradients" in cells["reason"][method] for method in skipped)
    scores = results.frame.query("metric == 'faithfulness'").groupby("method")["value"]
    assert scores.mean()["perturbation"] > 0.5 > scores.mean()["random"]
    assert results.boards[0].verdict.headline in (tmp_path / "run" / "leaderboard.md").read_text()
    assert results.boards[0].verdict.use
