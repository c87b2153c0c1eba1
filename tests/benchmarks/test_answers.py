"""SmolLM2's answers: attention-gates against contextcite, and a long context. It needs the hub.

The gates were tuned on the questions of seed 1000, and these are of seed 0. Comparing their quality
takes about 40 CPU-minutes.
"""

import json
import os
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest

import bench
from bench.core.calling import attribute
from bench.core.evaluation import Shared
from bench.core.isolation import isolate
from bench.metrics.sources import rank_correlation, top_k_drop
from bench.registry.entries import METHODS, Bound
from bench.subjects import setup
from bench.subjects.models import hub
from bench.subjects.text import words
from bench.tasks.pretrained import facts
from bench.tasks.pretrained.citations import CHAT_MODEL

QUESTIONS = {16: 15, 60: 15}  # how many, by their sentences
DEFAULT = "attention-gates"

LONG = """
import json, resource, sys, time
import torch, bench
from bench.subjects.models import hub
from bench.tasks.pretrained import facts

loaded = hub.load(sys.argv[1])
model, tokenizer = loaded.model, loaded.preparer
short, *others = facts.planted(0, 6, 80)
row = short.row | {"context": " ".join(one.row["context"] for one in others)}
row["context"] = tokenizer.decode(tokenizer(row["context"]).input_ids[:4000])
explainer = bench.Explainer(model, tokenizer=tokenizer)
start = time.process_time()
method = explainer([row]).method
seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
ids = tokenizer(row["context"], return_tensors="pt").input_ids
start = time.process_time()
with torch.no_grad():
    model(ids, logits_to_keep=1, use_cache=False)
print(json.dumps([method, ids.numel(), seconds, time.process_time() - start, peak]))
"""


@pytest.fixture(scope="module")
def smollm():
    try:
        return hub.load(CHAT_MODEL)
    except bench.UsageError as error:
        pytest.skip(str(error))


def with_own_answer(loaded, row):
    """The first sentence of the model's answer, since so small a model may go on and on."""
    chat = [{"role": "user", "content": "Context: {context}\n\nQuestion: {question}".format(**row)}]
    given = loaded.preparer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    made = loaded.model.generate(**given, do_sample=False, max_new_tokens=24)
    text = loaded.preparer.decode(made[0, given["input_ids"].shape[1] :], skip_special_tokens=True)
    return row | {"answer": words.Split.of(text.strip().splitlines()[0], "sentence").words[0]}


@pytest.fixture(scope="module")
def subject(smollm):
    first = facts.planted(0, 1, 6)[0].row
    import_module("sklearn.linear_model")  # so that no method is charged for it
    assert bench.Explainer(smollm.model, tokenizer=smollm.preparer)([first]).method == DEFAULT
    return setup.subject_of(smollm.model, [first], tokenizer=smollm.preparer)


def question(loaded, size, at):
    """Every other one has the right answer, and the rest have the model's own."""
    row = facts.planted(0, at + 1, size)[at].row
    return row if at % 2 else with_own_answer(loaded, row)


def explained(case, name, seed):
    """A method's values and CPU seconds. It gets a model of its own, which has read nothing."""
    problem = bench.Problem(isolate(case.problem.model), case.problem.inputs, batch=1, kind="text")
    start = time.process_time()
    values = attribute(Bound(METHODS[name]), problem, seed=seed).values
    return values, time.process_time() - start


def compared(subject, row, seed):
    case, output = subject.aimed(subject.prepared([row]), None)
    base, shared = subject.base_values(case), Shared(seed)
    for name in (DEFAULT, "attention", "contextcite"):
        given = explained(case, name, seed)[0], output, base, base, "contributions", None
        scored = bench.Evaluation(case, case.scored_problem, *given, shared=shared)
        rank, drop = rank_correlation(scored, subsets=24), top_k_drop(scored, k=3)
        yield {"method": name, "rank": rank.item(), "drop": drop.item()}


@pytest.mark.parametrize("size", QUESTIONS)
def test_speed_against_contextcite(benchmark, ratio, smollm, subject, size):
    """On one question of each kind. Both methods also need the output, which is not counted."""
    cases = [subject.case(subject.prepared([question(smollm, size, at)])) for at in range(2)]

    def seconds():
        names = DEFAULT, "attention", "contextcite"
        return pd.DataFrame([explained(case, name, 0)[1] for name in names] for case in cases)

    ours, attention, theirs = benchmark.pedantic(seconds, rounds=1).mean()
    what = f"({ours:.3g} s against {theirs:.3g} s, and attention {attention:.3g} s) times faster"
    ratio(what, theirs / ours, at_least=15)


def test_quality_against_contextcite(benchmark, ratio, smollm, subject):
    def every_question():
        for size, count in QUESTIONS.items():
            for at in range(count):
                row = question(smollm, size, at)
                yield from (found | {"size": size} for found in compared(subject, row, at))

    found = benchmark.pedantic(lambda: pd.DataFrame(every_question()), rounds=1)
    for (size, method), own in found.groupby(["size", "method"]).mean().iterrows():
        ratio(f"{size} sentences, {method}, drop {own['drop']:.3g}: rank correlation", own["rank"])
    ours, theirs = (found[found.method == name].reset_index() for name in (DEFAULT, "contextcite"))
    gaps = ours["rank"] - theirs["rank"]
    ratio("share of contextcite's drop", ours["drop"].sum() / theirs["drop"].sum(), at_least=0.95)
    # This guards what is reached, -0.03. The aim is -0.02.
    ratio(f"gap in rank correlation (± {gaps.sem():.3f})", gaps.mean(), at_least=-0.05)


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read as on Linux")
def test_a_context_of_4000_tokens(benchmark, ratio, smollm):
    """An explainer's first call, with its checks, in a process of its own."""
    command = [sys.executable, "-c", LONG, CHAT_MODEL]
    how = {"cwd": Path(__file__).parents[2], "capture_output": True, "check": True}
    how["env"] = os.environ | {"OMP_NUM_THREADS": "1"}
    done = benchmark.pedantic(subprocess.run, (command,), how, rounds=1)
    method, tokens, seconds, one_pass, kilobytes = json.loads(done.stdout)
    assert method == DEFAULT and tokens >= 4000
    ratio("GB in the whole process", kilobytes * 1024 / 1e9, at_most=3)
    ratio(f"({seconds:.3g} s) forward passes", seconds / one_pass, at_most=3)
