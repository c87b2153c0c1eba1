import signal
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import bench
from bench.cli import main
from bench.explaining import pieces

LINEAR = """
import os, pathlib, numpy as np

def model(rows):
    pathlib.Path(f"pid{os.getpid()}").touch()
    return np.asarray(rows) @ [1.0, -2.0, 3.0]
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def on_loans(saved_pipeline, raw):
    return ["explain", "--model", str(saved_pipeline), "--data", str(raw), "--drop", "label"]


@pytest.fixture
def numbers(monkeypatch):
    """The rows of data.csv, which go to model.py in many pieces."""
    monkeypatch.setattr(pieces, "PIECE_NUMBERS", 30)
    Path("model.py").write_text(LINEAR)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(95, 3)), columns=["a", "=b", "c"])
    frame.to_csv("data.csv", index=False)
    return frame


def explain(words, model="model.py:model", data="data.csv"):
    return main(["explain", "--model", model, "--data", data, *words.split()])


def left_behind():
    return [path.name for path in Path().iterdir() if path.match("*out*") or path.match("*partial")]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_every_row_has_the_reference_of_a_run(
    on_loans, saved_pipeline, raw, pipeline, loans, suffix
):
    assert main([*on_loans, "--out", f"new/reasons.{suffix}", "--quiet"]) == 0
    frame = getattr(pd, f"read_{suffix}")(f"new/reasons.{suffix}")
    assert list(frame) == ["row", "target", "output", "base_value", *loans]
    assert (list(frame.row), set(frame.target)) == (list(range(600)), {"late"})
    assert np.allclose(frame.output, pipeline.decision_function(loans))
    assert np.allclose(frame.iloc[:, 3:].sum(axis=1), frame.output)
    own = {"model": saved_pipeline, "data": raw, "drop": "label", "rows": 5, "out": "run"}
    bench.run(None, "treeshap", "local_accuracy", jobs=0, quiet=True, save_attributions=True, **own)
    saved = pd.read_csv(next(Path("run").glob("attributions/**/*treeshap*.csv")))
    assert np.allclose(saved[list(loans)], frame.loc[saved.row, list(loans)])


@pytest.mark.parametrize("jobs", [1, 2])
def test_pieces_keep_their_order_here_and_on_workers(numbers, jobs, capsys):
    assert explain(f"--out out.csv --baseline 1 --jobs {jobs}") == 0
    frame = pd.read_csv("out.csv")
    assert list(frame)[4:] == ["a", "'=b", "c"]
    assert list(frame.row) == list(range(95))
    assert np.allclose(frame.iloc[:, 4:], (numbers - 1) * [1, -2, 3])
    assert (len(list(Path().glob("pid*"))) > 1) == (jobs > 1)
    assert "shapley-gp 95/95" in capsys.readouterr().err


def test_a_plugin_and_its_seed(numbers):
    Path("mine.py").write_text(
        "import bench, torch\n"
        "bench.method('mine')(lambda p: torch.rand(p.inputs.shape, generator=p.generator))\n"
    )
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        assert explain(f"--out {name}.csv --plugin mine.py --method mine --seed {seed}") == 0
    assert Path("a.csv").read_text() == Path("b.csv").read_text() != Path("c.csv").read_text()


def test_a_file_of_one_row(saved_pipeline, raw, loans, pipeline, capsys):
    loans[4:5].to_csv("data.csv", index=False)
    assert explain("--out out.csv", str(saved_pipeline)) == 2
    assert "background" in capsys.readouterr().err
    for name, words in (("a", f"--background {raw}"), ("b", "--method treeshap[paths=true]")):
        assert explain(f"--out {name}.csv {words}", str(saved_pipeline)) == 0
        total = pd.read_csv(f"{name}.csv").iloc[0, 3:].sum()
        assert total == pytest.approx(pipeline.decision_function(loans[4:5])[0])


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_late_bad_cell_is_named_by_its_row(jobs, capsys, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_NUMBERS", 2000)
    monkeypatch.setattr("bench.subjects.reference.POOL_ROWS", 20)  # so that the sample misses it
    monkeypatch.setattr("bench.subjects.population.MOST_ROWS", 100)  # and the reference too
    frame = pd.DataFrame({"home": ["own", "rent"] * 2000, "job": ["a", "a", "b", "b"] * 1000})
    model = make_pipeline(OneHotEncoder(), LinearRegression()).fit(frame, np.arange(4000) % 4)
    joblib.dump(model, "model.joblib")
    frame.loc[3917, "home"] = "boat"
    frame.to_csv("data.csv", index=False)
    assert explain(f"--out out.parquet --jobs {jobs}", "model.joblib") == 2
    *progress, error = capsys.readouterr().err.splitlines()
    assert progress and all(line.startswith("Checking") for line in progress), "before any work"
    assert all(part in error for part in ("row 3917", "'home'", "'boat'"))
    assert left_behind() == []


@pytest.mark.parametrize("links", [True, False])
def test_a_file_is_never_overwritten(numbers, links, capsys, monkeypatch):
    def no_links(*_):
        raise PermissionError

    if not links:
        monkeypatch.setattr(Path, "hardlink_to", no_links)
    assert explain("--out fine.csv") == 0
    assert len(pd.read_csv("fine.csv")) == 95
    # This one appears only after the command has looked.
    Path("racing.py").write_text(LINEAR + "\npathlib.Path('out.csv').write_text('theirs')\n")
    for model in ("racing.py:model", "model.py:model"):
        assert explain("--out out.csv", model) == 2
        assert "never overwritten" in capsys.readouterr().err
        assert (Path("out.csv").read_text(), left_behind()) == ("theirs", ["out.csv"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_an_interrupted_command_leaves_no_file(numbers, start, wait_until, name):
    stall = (
        "\ndef stalling(rows):\n"
        "    if any(path.stat().st_size for path in pathlib.Path().glob('.*.partial')):\n"
        "        pathlib.Path('stalled').touch()\n"
        "        __import__('time').sleep(100)\n"
        "    return model(rows)\n"
    )
    Path("model.py").write_text(LINEAR + stall)
    pd.concat([numbers] * 20).to_csv("data.csv", index=False)
    words = "explain --model model.py:stalling --data data.csv --out out.csv --jobs 1"
    process = start("-m", "bench", *words.split())
    wait_until(lambda: Path("stalled").exists() or process.poll() is not None)
    assert [path.stat().st_mode & 0o077 for path in Path().glob(".*.partial")] == [0]
    assert explain("--out other.csv --method perturbation") == 0 and len(left_behind()) == 1
    process.send_signal(getattr(signal, name))
    assert process.wait() == (-9 if name == "SIGKILL" else 130)
    assert not Path("out.csv").exists()
    if name == "SIGKILL":
        assert explain("--out next.csv --method perturbation") == 0
    assert left_behind() == []
    assert Path("other.csv").stat().st_mode == Path("model.py").stat().st_mode


def test_one_row_under_several_methods(on_loans, pipeline, loans, capsys):
    assert main([*on_loans, "--row", "7", "--method", "shapley-exact,perturbation", "ig"]) == 0
    text = capsys.readouterr().out
    exact = bench.Explainer(pipeline, loans, "shapley-exact")(loans[7:8])[0]
    job = next(line for line in text.splitlines() if line.startswith("job"))
    assert job.split()[:4] == ["job", "none", "(1)", f"{exact.values[5]:+#.4g}"]
    assert f"class late is {exact.output:.4g}" in text
    assert "ig: needs gradients" in text


def test_texts_get_a_line_for_each_word(capsys):
    Path("model.py").write_text("def model(texts): return [t.count('good') * 2.0 for t in texts]")
    Path("data.txt").write_text("a good film\n= not good\nbad\n")
    assert explain("--out out.csv", data="data.txt") == 0
    frame = pd.read_csv("out.csv")
    assert list(frame.row) == [0, 0, 0, 1, 1, 1, 2]
    assert list(frame.feature) == ["a", "good", "film", "'=", "not", "good", "bad"]
    assert np.allclose(frame.attribution, [0, 2, 0, 0, 0, 2, 0])
    assert explain("--row 1", data="data.txt") == 0
    assert "good 2 (1) +2.000" in " ".join(capsys.readouterr().out.split())


def test_images_get_a_line_for_each_file(photos, capsys):
    Path("model.py").write_text(
        "import numpy as np, torch\n"
        "def processor(image): return torch.tensor(np.array(image)).permute(2, 0, 1) / 255\n"
        "def model(images): return images[:, 0, :5, 5:10].sum((1, 2))\n"
    )
    Path("photos").mkdir()
    for at, photo in enumerate(photos):
        photo.save(f"photos/{at}.png")
    assert explain("--out out.parquet", data="photos") == 0
    frame = pd.read_parquet("out.parquet")
    assert list(frame.name) == [f"{at}.png" for at in range(4)]
    expected = [np.array(photo)[:5, 5:10, 0].sum() / 255 for photo in photos]
    assert np.allclose(frame["patch 0,1"], expected)
    assert np.allclose(frame.iloc[:, 5:].sum(axis=1), expected)
    assert explain("--row 2 --method deeplift-complete", data="photos") == 0
    assert "Row 2 (2.png)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "either --out"),
        ("--out out.csv --row 1", "either --out"),
        ("--out out.xlsx", ".csv or .parquet"),
        ("--out data.csv/out.csv", "cannot write"),
        ("--out out.csv --method ig,deeplift", "one method's values"),
        ("--out out.csv --method ig", "needs gradients"),
        ("--out out.csv --baseline mean,median", "one baseline"),
        ("--row 95", "0 to 94"),
        ("--row 0 --method ig", "needs gradients"),
        ("--row 0 --jobs -1", "--jobs must be"),
    ],
)
def test_bad_usage_gets_one_line(numbers, words, message, capsys):
    assert explain(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert left_behind() == []


def test_help_needs_no_torch(start):
    program = (
        "import sys; from bench.cli import main; main(['explain', '--help']); "
        "print('torch' in sys.modules)"
    )
    text = start("-c", program).communicate()[0]
    assert "--row" in text and "--background" in text and text.endswith("False\n")
