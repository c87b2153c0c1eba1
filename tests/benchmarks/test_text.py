"""DistilBERT on the example's first sentences, against SHAP and Captum. It needs the hub.

Faithfulness is the area between the insertion and deletion curves of the margin, by word.
"""

import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import bench
from bench.core import coalitions
from bench.subjects.models import hub
from tests.inner import explained

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = (Path(__file__).parents[2] / "examples/text/reviews.txt").read_text().splitlines()
COMPARED = 10
RUN_ROWS = 14

# Each process notes its CPU time once it has imported everything, and after each pass.
CLOCKED = """
import os, time
import scipy.optimize, shap, torch, transformers
import bench.running.own, bench.reports.page
transformers.DistilBertForSequenceClassification, transformers.AutoTokenizer

def note(spent):
    with open({log!r}, "a") as file:
        print(os.getpid(), time.process_time(), spent, file=file)

class Clock:
    def start(self, *_):
        self.begun = time.process_time()
    def stop(self, *_):
        note(time.process_time() - self.begun)
    def embedded(self, module, given, result):
        if result.requires_grad:
            result.register_hook(self.stop)
    def answered(self, module, given, result):
        self.stop()
        if result.logits.requires_grad:
            result.logits.register_hook(self.start)

def clocked(model):
    clock = Clock()
    model.register_forward_pre_hook(clock.start)
    model.register_forward_hook(clock.answered)
    model.distilbert.embeddings.register_forward_hook(clock.embedded)
    return model

def load():
    return clocked(transformers.AutoModelForSequenceClassification.from_pretrained({name!r}))

note(0)
"""


@pytest.fixture(scope="module")
def distilbert():
    try:
        return hub.load(NAME)
    except bench.UsageError as error:
        pytest.skip(str(error))


def timed(explain, texts):
    """The answer and its CPU seconds, after a first call that loads and compiles."""
    explain(["It is fine."])
    begun = time.process_time()
    return explain(texts), time.process_time() - begun


def by_shap(model, tokenizer):
    """For each text, (tokens,): SHAP's values for the predicted class, with all its defaults."""
    import shap
    from transformers import pipeline

    explainer = shap.Explainer(
        pipeline("text-classification", model=model, tokenizer=tokenizer, top_k=None)
    )

    def explain(texts):
        found = explainer(texts, silent=True)
        return [one.values[:, (one.values.sum(0) + one.base_values).argmax()] for one in found]

    return explain


def by_captum(model, tokenizer):
    """The same for Captum's 50 steps, on our margin and from our baseline."""
    from captum.attr import LayerIntegratedGradients

    def margins(ids):
        logits = model(ids).logits
        return logits - logits.flip(1)

    method = LayerIntegratedGradients(margins, model.get_input_embeddings())

    def explain_one(text):
        ids = tokenizer(text, return_tensors="pt").input_ids
        masked = ids.clone()
        masked[:, 1:-1] = tokenizer.mask_token_id
        return method.attribute(ids, masked, int(margins(ids).argmax()))[0].sum(1).detach().numpy()

    return lambda texts: [explain_one(text) for text in texts]


def on_words(problem, tokens):
    values = torch.zeros(*problem.groups.shape)
    for row, own in enumerate(tokens):
        values[row, : len(own), 0] = torch.as_tensor(own)
    return problem.by_feature(values).numpy()


def faithfulness(problem, values):
    areas = []
    for row, words in enumerate(coalitions.player_counts(problem).tolist()):
        turns = torch.zeros(problem.features)
        turns[:words] = torch.as_tensor(-values[row, :words]).argsort(stable=True).argsort()
        joined = turns < torch.arange(1, words)[:, None]  # at both ends the curves cancel
        curves = coalitions.values(
            problem.take(slice(row, row + 1)), torch.cat([joined, ~joined])
        ).view(2, -1)
        areas.append(float((curves[0] - curves[1]).sum()) / words)
    return np.array(areas)


def test_against_shap_and_captum(benchmark, ratio, distilbert):
    model, tokenizer = distilbert.model.requires_grad_(False), distilbert.preparer
    texts, seconds, values = TEXTS[:COMPARED], {}, {}
    for name, method in (("default", None), ("shapley-gp", "shapley-gp")):
        explainer = bench.Explainer(model, method=method, tokenizer=tokenizer)
        found, seconds[name] = timed(explainer, texts)
        values[name] = found.values
    problem = explained(bench.Explainer(model, tokenizer=tokenizer), texts).case.scored_problem
    benchmark.pedantic(explainer, (texts[:1],), rounds=1)
    for name, peer in (("SHAP", by_shap), ("Captum", by_captum)):
        tokens, seconds[name] = timed(peer(model, tokenizer), texts)
        values[name] = on_words(problem, tokens)
    areas = {name: faithfulness(problem, own) for name, own in values.items()}
    for name, own in areas.items():
        ratio(f"{name}, at {seconds[name] / COMPARED:.3g} s a text: faithfulness", own.mean())

    def faster(ours, peer, times):
        ratio(f"{ours}, times faster than {peer}", seconds[peer] / seconds[ours], at_least=times)

    def share(ours, peer, least):
        value = areas[ours].mean() / areas[peer].mean()
        ratio(f"{ours}, share of {peer}'s faithfulness", value, at_least=least)

    worse = stats.ttest_rel(areas["default"], areas["Captum"], alternative="less").pvalue
    ratio("default less faithful than Captum: p", worse, at_least=0.05)
    share("default", "SHAP", 0.9)
    faster("default", "SHAP", 50)
    faster("default", "Captum", 8)
    share("shapley-gp", "SHAP", 1)
    faster("shapley-gp", "SHAP", 8)


def test_a_run_is_mostly_the_models_own_passes(benchmark, ratio, distilbert, tmp_path):
    log, file = tmp_path / "clock.txt", tmp_path / "clocked.py"
    file.write_text(CLOCKED.format(log=str(log), name=NAME))
    own = {"model": f"{file}:load", "data": TEXTS, "tokenizer": distilbert.preparer}
    how = {"plugins": file, "rows": RUN_ROWS, "time": 600, "jobs": 1, "out": tmp_path / "run"}
    results = benchmark.pedantic(lambda: bench.run(**own, **how, quiet=True), rounds=1)
    assert results.cells.status.eq("ok").sum() > 5
    notes = pd.read_csv(log, sep=" ", names=["process", "clock", "spent"])
    notes.loc[len(notes)] = os.getpid(), time.process_time(), 0
    clocks = notes.groupby("process").clock
    total = (clocks.max() - clocks.min()).sum()
    ratio(f"share of {total:.0f} CPU seconds in passes", notes.spent.sum() / total, at_least=0.8)


@pytest.mark.filterwarnings("ignore:.* will ask the function")
def test_a_black_box_keeps_step_with_its_model_on_long_texts(benchmark, ratio):
    """The model is tf-idf, so cheap that any work of ours shows. It needs no hub."""
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression())
    pipeline.fit(TEXTS, np.arange(len(TEXTS)) % 2)
    words, draws, in_model = " ".join(TEXTS).split(), np.random.default_rng(0), []

    def model(texts):
        begun = time.process_time()
        scores = pipeline.decision_function(texts)
        in_model.append(time.process_time() - begun)
        return scores

    def seconds(length, count):
        """For each text: in all, and in the model."""
        texts = [" ".join(draws.choice(words, length)) for _ in range(count)]
        in_model.clear()
        begun = time.process_time()
        explainer(texts)
        return np.array([time.process_time() - begun, sum(in_model)]) / count

    explainer = bench.Explainer(model)
    seconds(100, 1)
    short, long = seconds(100, 10), benchmark.pedantic(seconds, (1000, 3), rounds=1)
    ours, models = long / short
    what = f"from 100 words to 1,000, {ours:.3g} times the time, and the model {models:.3g}: ratio"
    ratio(what, ours / models, at_most=1.2)
    ratio("on 1,000 words, times the model's own time", long[0] / long[1], at_most=3)
