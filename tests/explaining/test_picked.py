import shutil

import numpy as np
import pytest
import torch

import bench

QUICK = {"metrics": "deletion", "rows": 20, "jobs": 0, "quiet": True}


def test_a_loaded_run_explains_from_another_folder(
    tmp_path, monkeypatch, saved_pipeline, raw, loans
):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.chdir(home)
    for path in (saved_pipeline, raw):
        shutil.copy(path, home)
    own = {"model": "pipeline.joblib", "data": "raw.csv", "drop": "label", "output": "margin"}
    bench.run(methods="treeshap", baseline="sample,median", out="run", **own, **QUICK)
    monkeypatch.chdir(tmp_path)
    results = bench.load("home/run")

    for baseline, explainer in (
        ("sample", results.explainer()),
        ("median", results.explainer("median")),
    ):
        expected = bench.Explainer(saved_pipeline, loans, baseline=baseline, output="margin")
        assert explainer.method == "treeshap"
        assert np.allclose(explainer(loans[:5]).values, expected(loans[:5]).values)
    with pytest.raises(bench.UsageError, match="unknown task"):
        results.explainer("mean")
    lines = raw.read_text().splitlines()
    (home / "raw.csv").write_text("\n".join(lines[:300]))
    with pytest.raises(bench.UsageError, match="changed since the run"):
        results.explainer()


def test_a_run_on_objects_needs_them_again_once_loaded(tmp_path, mlp):
    model, rows = mlp(5), torch.randn(30, 5, generator=bench.generator("rows"))
    own = {"model": model, "data": rows, "baseline": "zero", "target": [0, 1, 2] * 10}
    results = bench.run(methods="ig[steps=8]", out=tmp_path / "run", **own, **QUICK)
    expected = bench.explain(model, rows[:2], "ig[steps=8]")
    assert np.allclose(results.explainer()(rows[:2]).values, expected)
    loaded = bench.load(tmp_path / "run")
    with pytest.raises(bench.UsageError, match=r"explainer\(data=\.\.\., model=\.\.\.\)"):
        loaded.explainer()
    assert np.allclose(loaded.explainer(model=model, data=rows)(rows[:2]).values, expected)


def test_each_of_two_merged_runs_explains_its_own_model(tmp_path):
    rows = np.random.default_rng(0).normal(size=(30, 3))
    np.save(tmp_path / "rows.npy", rows)
    runs = {"gradient-x-input": [3.0, -1.0, 2.0], "ig[steps=2]": [1.0, 5.0, -2.0]}
    folders = [tmp_path / "old", tmp_path / "new"]
    for folder, (method, weights) in zip(folders, runs.items(), strict=True):
        folder.mkdir()
        (folder / "model.py").write_text(f"def f(x):\n    return x @ x.new_tensor({weights})\n")
        own = {"model": f"{folder}/model.py:f", "data": tmp_path / "rows.npy", "baseline": "zero"}
        bench.run(methods=method, out=folder / "run", **own, **QUICK)
    results = bench.load(*(folder / "run" for folder in folders))
    first, second = results.verdicts
    assert second == f"{first} (run 2)"
    for task, (method, weights) in zip([None, second], runs.items(), strict=True):
        explainer = results.explainer(task)
        assert explainer.method == method
        np.testing.assert_allclose(explainer(rows).values, rows * weights, atol=1e-5)


def test_a_built_in_task_has_none(run_toy):
    with pytest.raises(bench.UsageError, match="model of your own"):
        run_toy("random").explainer()
