"""An explainer on each kind of model, against that model's own call on as many rows."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

import bench
from bench.core import widening
from bench.core.models import ALL_ROWS
from bench.core.seeding import seeded

ROWS = 40


def table():
    rng = np.random.default_rng(5)
    frame = pd.DataFrame(rng.normal(size=(4000, 52))).add_prefix("x")
    for number in range(8):
        frame[f"c{number}"] = pd.Categorical(rng.choice(list("abcdefghij"), len(frame)))
    return frame, frame.x0 * frame.x1 + (frame.c0 == "a") + frame.iloc[:, 2:20].sum(axis=1) / 5


def on_table(model, frame, **how):
    return model, frame, {"background": frame}, lambda index: (frame.iloc[index], how)


def pipeline():
    frame, label = table()
    frame = frame.iloc[:, 44:56]
    encode = make_column_transformer(
        (OneHotEncoder(), frame.columns[8:]), remainder=StandardScaler()
    )
    return on_table(make_pipeline(encode, Ridge()).fit(frame, label), frame)


def lightgbm():
    frame, label = table()
    model = pytest.importorskip("lightgbm").LGBMRegressor(verbose=-1, n_jobs=1)
    return on_table(model.fit(frame, label), frame)


def catboost():
    frame, label = table()
    model = pytest.importorskip("catboost").CatBoostRegressor(
        60, verbose=0, thread_count=1, allow_writing_files=False, cat_features=range(52, 60)
    )
    return on_table(model.fit(frame, label), frame, thread_count=1)


def documents():
    rng = np.random.default_rng(5)
    texts = [" ".join(f"w{word}" for word in rng.integers(5000, size=40)) for _ in range(2000)]
    model = make_pipeline(TfidfVectorizer(), LogisticRegression())
    return model.fit(texts, rng.integers(2, size=len(texts))), texts


def strings():
    model, texts = documents()
    halves = np.array([" ".join(text.split()[:20]) for text in texts], dtype=object)
    return model, texts, {}, lambda index: (halves[index], {})


def sparse():
    model, texts = documents()
    matrix = model[0].transform(texts)
    return model[1], matrix, {"baseline": 0}, lambda index: (matrix[index], {})


def small_cnn():
    layers = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 5))
    images = torch.rand(ROWS, 3, 96, 96, generator=bench.generator("images"))
    return model.eval().requires_grad_(False), images, {"by": "patch:16"}, None


@pytest.mark.parametrize(
    ("kind", "within"),
    [(pipeline, 3), (lightgbm, 2), (catboost, 5), (strings, 18), (sparse, 60), (small_cnn, 5)],
)
def test_shapley_gp_against_the_models_own_call(kind, within, race):
    model, rows, options, batch_of = kind()
    explainer = bench.Explainer(model, method="shapley-gp", **options)
    explainer(rows[:ROWS])
    before = ALL_ROWS.rows
    explainer(rows[:ROWS])
    passes = ALL_ROWS.rows - before
    if batch_of is None:
        bare = lambda: [model(rows[:10]) for _ in range(passes // 10)]  # noqa: E731
    else:
        batch, how = batch_of(np.arange(passes) % 2000)
        bare = lambda: getattr(model, "predict_proba", model.predict)(batch, **how)  # noqa: E731
    race(lambda: explainer(rows[:ROWS]), bare, within=within)


class Casting(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype
        self.layers = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU())
        self.head = nn.Linear(512, 1)

    def forward(self, rows):
        return self.head(self.layers(rows.to(self.dtype)))


def test_bfloat16_weights_on_a_cpu_without_it_against_float32(race, ratio, monkeypatch):
    """On a CPU that has it, ONEDNN_MAX_CPU_ISA=AVX2 shows what the emulation would cost."""
    monkeypatch.setattr(widening, "cpu_has_bfloat16", lambda: False)
    with seeded(0):
        halved, rows = Casting(torch.bfloat16).bfloat16(), torch.randn(4000, 64)
    full = copy.deepcopy(halved).float()
    full.dtype = torch.float32
    found = race(lambda: bench.explain(halved, rows), lambda: bench.explain(full, rows), within=1.3)
    change = (full(rows) - full(torch.zeros(1, 64))).detach()[:, 0]
    ratio("the sums' error", float((found.sum(1) - change).norm() / change.norm()), at_most=1e-4)
