"""An explainer inside someone's program: beside threads, across forks and pickles, and refits."""

import itertools
import multiprocessing
import pickle
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

import bench

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
forks = pytest.mark.skipif(sys.platform != "linux", reason="forks")
TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 3)), columns=list("abc"))
KINDS = ("pipeline", "function", "network", "exported", "ids", "strings", "tokens", "images")


@pytest.fixture(params=KINDS)
def served(request, mlp, texts):
    """An explainer of one kind of data, and rows for it."""
    kind, fixture = request.param, request.getfixturevalue
    rows = torch.tensor(TABLE.to_numpy(), dtype=torch.float32)
    if kind == "pipeline":
        return bench.Explainer(fixture("pipeline"), fixture("loans")), fixture("loans")[:3]
    if kind == "function":
        return bench.Explainer(lambda table: table.a * table.b + table.c, TABLE), TABLE[:3]
    if kind in ("network", "exported"):
        model = mlp(3) if kind == "network" else torch.export.export(mlp(3), (rows[:2],))
        return bench.Explainer(model, rows[:20], target=1), rows[20:23]
    if kind == "strings":
        model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, [0, 1, 0, 1])
        return bench.Explainer(model), texts
    if kind == "images":
        model, processor = fixture("cnn")
        explainer = bench.Explainer(model, processor=lambda image: processor(image), target=0)
        return explainer, fixture("photos")
    model, tokenizer = fixture("bert")
    if kind == "tokens":
        return bench.Explainer(model, tokenizer=tokenizer), texts
    return bench.Explainer(model), dict(tokenizer(texts, padding=True, return_tensors="pt"))


def process_state():
    backends = torch.backends
    switches = backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
        [switch.fp32_precision for switch in switches],
        (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        (backends.cudnn.enabled, backends.mkldnn.enabled, backends.mha.get_fastpath_enabled()),
    )


def in_a_fork(work):
    context = multiprocessing.get_context("fork")
    answers, sending = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sending.send(work()))
    child.start()
    sending.close()
    try:
        assert answers.poll(120), "the child hangs"
        return answers.recv()
    finally:
        child.kill()
        child.join()


def test_threads_forks_and_pickles_give_the_same_values(served):
    explainer, rows = served
    before = process_state()
    with ThreadPoolExecutor(8) as threads:
        first, *others = threads.map(lambda _: explainer(rows), range(16))
    assert first.values.any()
    filters = list(warnings.filters)  # which the first call's imports may add to
    found = [other.values for other in others]
    found.append(pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(explainer))))(rows).values)
    found.append(pickle.loads(pickle.dumps(first)).values)
    if sys.platform == "linux":
        found.append(in_a_fork(lambda: explainer(rows).values))
    for values in found:
        np.testing.assert_array_equal(values, first.values)
    assert process_state() == before and warnings.filters == filters


def test_nothing_seeds_or_rewinds_the_process_from_set_up_on(request, monkeypatch):
    """Putting the states back afterwards would not do, for another thread draws meanwhile."""
    served = [request.getfixturevalue(name) for name in ("pipeline", "loans", "bert", "cnn")]
    pipeline, loans, (bert, tokenizer), (cnn, processor) = served
    texts, photos = request.getfixturevalue("texts"), request.getfixturevalue("photos")
    calls = []
    for owner, names in (
        (random, ("seed", "setstate")),
        (np.random, ("seed", "set_state")),
        (torch, ("manual_seed", "set_rng_state")),
    ):
        for name in names:
            monkeypatch.setattr(owner, name, lambda *_, name=name: calls.append(name))
    for method in (None, "shapley-gp", "perturbation"):
        bench.Explainer(pipeline, loans, method)(loans[:1])
        bench.Explainer(bert, None, method, tokenizer=tokenizer)(texts[:1])
        bench.explain(cnn, photos[:1], method, processor=processor, target=0, by="patch:12")
    assert calls == []


def test_a_plugin_that_draws_on_the_global_generators_is_seeded():
    bench.method("drawn", takes="rows")(lambda problem: torch.rand_like(problem.inputs))
    explainer = bench.Explainer(nn.Linear(3, 1), method="drawn", baseline=0)
    before = process_state()
    first = explainer(torch.ones(2, 3)).values
    assert process_state() == before
    torch.rand(1)
    np.testing.assert_array_equal(explainer(torch.ones(2, 3)).values, first)


def test_another_threads_network_stays_in_train_mode():
    trained, modes = nn.Dropout(), []

    def train():
        trained(torch.ones(1))
        modes.append(trained.training)

    def model(rows):
        other = threading.Thread(target=train)
        other.start()
        other.join()
        return rows.sum(1)

    bench.explain(model, torch.ones(2, 3), "perturbation")
    assert modes and all(modes)


@forks
@pytest.mark.parametrize("method", ["deeplift-complete", "gradcam"])
def test_a_fork_in_the_middle_of_a_call_explains_as_the_parent_does(method, cnn, photos):
    model, processor = cnn
    inside, go_on, armed = threading.Event(), threading.Event(), []
    passes = itertools.count()

    def pause(module, given):
        if threading.current_thread() in armed and next(passes):  # the first gives the outputs
            inside.set()
            go_on.wait()

    with model[2].register_forward_pre_hook(pause):
        explainer = bench.Explainer(model, method=method, processor=processor, target=1)
    expected = explainer(photos).values
    armed.append(threading.Thread(target=explainer, args=(photos,)))
    armed[0].start()
    try:
        assert inside.wait(60)
        np.testing.assert_array_equal(in_a_fork(lambda: explainer(photos).values), expected)
    finally:
        go_on.set()
        armed[0].join()


@forks
def test_a_fork_runs_after_the_parent_has_used_several_threads(start):
    program = """
import os, torch, bench
torch.set_num_threads(2)
explainer = bench.Explainer(torch.nn.Linear(300, 1), baseline=0)
rows = torch.ones(2000, 300)
total = explainer(rows).values.sum()
if not (child := os.fork()):
    __import__("signal").alarm(60)
    os._exit(int(abs(explainer(rows).values.sum() - total) > 1 or torch.get_num_threads() != 2))
print(os.waitpid(child, 0)[1])
"""
    assert start("-c", program).communicate()[0] == "0\n"


def test_one_rows_pickle_holds_nothing_of_the_others():
    table = TABLE.assign(home=pd.Categorical([f"street{at:03}" for at in range(80)]))
    table.index = pd.CategoricalIndex([f"person{at:03}" for at in range(80)])
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge())
    model.fit(table[["home"]][10:], table.a[10:])
    table["ref"] = [f"case{at:03}" for at in range(80)]
    with pytest.warns(UserWarning, match="street001"):
        one = bench.Explainer(model, table[30:], id="ref")(table[:30])[0]
    saved = pickle.dumps(one)
    for word in ("street", "person", "case"):
        assert [at for at in range(80) if f"{word}{at:03}".encode() in saved] == [0]
    assert b"Ridge" not in saved
    pd.testing.assert_frame_equal(
        pickle.loads(saved).to_frame(),
        one.to_frame(),
        check_index_type=False,
        check_categorical=False,
    )


def test_one_rows_pickle_is_as_large_as_if_it_were_alone_and_reads_the_same(served):
    explainer, rows = served
    first = {key: part[:1] for key, part in rows.items()} if isinstance(rows, dict) else rows[:1]
    one = explainer(rows)[0]
    saved = pickle.dumps(one)
    assert len(saved) == pytest.approx(len(pickle.dumps(explainer(first)[0])), abs=16)
    opened = pickle.loads(saved)
    assert repr(opened) == repr(one) and opened._repr_html_() == one._repr_html_()
    np.testing.assert_array_equal(opened.to_shap().values, one.to_shap().values)


@pytest.mark.parametrize("make", [Ridge, lambda: RandomForestRegressor(5)])
@pytest.mark.parametrize("built_on", ["background", "baseline"])
def test_an_explainer_keeps_an_estimator_as_it_was(make, built_on):
    model = make().fit(TABLE, TABLE.a)
    expected = model.predict(TABLE[:4])
    reference = {"background": TABLE} if built_on == "background" else {"baseline": TABLE[:1]}
    explainer = bench.Explainer(model, **reference)
    model.fit(TABLE, -5 * TABLE.b)
    for kept in (explainer, pickle.loads(pickle.dumps(explainer))):
        found = kept(TABLE[:4])
        np.testing.assert_allclose(found.output, expected)
        np.testing.assert_allclose(found.base_value + found.values.sum(1), expected, atol=1e-6)


def test_an_explainer_keeps_a_network_as_it_was(mlp):
    model, rows = mlp(3), torch.ones(2, 3)
    expected = model(rows)[:, 0].detach()
    explainer = bench.Explainer(model, baseline=0, target=0)
    nn.init.zeros_(model[0].weight)
    np.testing.assert_allclose(explainer(rows).output, expected, atol=1e-6)


def test_a_function_that_has_changed_is_named():
    model = Ridge().fit(TABLE, TABLE.a)
    explainer = bench.Explainer(lambda table: model.predict(table), TABLE)
    explainer(TABLE[:1])
    model.fit(TABLE, TABLE.b)
    with pytest.raises(bench.UsageError, match="changed since this explainer was built"):
        explainer(TABLE[:1])
