"""The gradient methods against Captum as shipped, and against the passes that they need."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers
from torch import nn

import bench
from bench.core import batching
from bench.core.calling import attribute
from bench.core.isolation import isolate
from bench.core.seeding import seeded
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.subjects.models import hub
from bench.tasks.auction.setting import Sample, Setting
from bench.tasks.auction.tasks import bidder
from bench.tasks.pretrained.citations import CHAT_MODEL

REVEAL = "deeplift-complete[rule=revealcancel]"
# The model rows that each takes per row, and the most that it may cost over them on a large input.
METHOD_ROWS = {
    "gradient": (1, 2),
    "gradient-x-input": (1, 2),
    "guided-backprop": (1, 2),
    "ig[steps=8]": (8, 2),
    "smoothgrad[samples=8]": (8, 2),
    "gradientshap[samples=8]": (8, 2),
    "deeplift-complete": (2, 2),
    # Captum's hooks copy and divide every activation several times.
    "deeplift": (2, 5),
    "deepliftshap[baselines=3]": (6, 5),
    "lrp": (1, 4),
    # These also run each layer on the sizes or signs of its weights.
    "deep-taylor": (1, 6),
    REVEAL: (2, 5),
}
# On a few rows, the fixed cost of a call is all that there is to see.
ON_A_FEW_ROWS = {"10x7": 20, "2 images": 7}


def call(spec, problem):
    method = resolve_one(METHODS, spec)
    return lambda: attribute(method, problem).values


def bare(problem, rows):
    """Forward and backward passes on that many rows, in the same batches, and nothing else."""
    batch = problem.inputs[torch.arange(min(rows, problem.batch_rows)) % len(problem.inputs)]

    def passes():
        for start in range(0, rows, len(batch)):
            inputs = batch[: rows - start].detach().requires_grad_()
            torch.autograd.grad(problem.model(inputs).sum(), inputs)

    return passes


@cache
def trained_bidder(dim=20):
    cases = bidder(0, setting=Setting(dim=dim), sample=Sample(rows=10_000), reference_rows=100)
    problem = next(cases).problem
    return bench.Problem(
        isolate(problem.model), problem.inputs, problem.baseline, problem.background
    )


def mlp(features, width):
    hidden = nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, 1))


def cnn():
    first = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(2048, 1))


def problem_on(build, *shape):
    with seeded(0):
        background = torch.randn(20, *shape[1:])
        return bench.Problem(isolate(build()), torch.randn(shape), background=background)


INPUTS = {
    "10x7": (lambda: mlp(7, 32), 10, 7),
    "100000x7": (lambda: mlp(7, 32), 100_000, 7),
    "2000x300": (lambda: mlp(300, 256), 2000, 300),
    "2 images": (cnn, 2, 3, 32, 32),
    "128 images": (cnn, 128, 3, 32, 32),
}


@pytest.mark.parametrize(
    ("name", "rows", "faster"),
    [("ig", 1000, 30), ("deeplift", 10_000, 10), ("deepliftshap", 1000, 10)],
)
def test_tuned_against_stock_on_the_bidder(name, rows, faster, race):
    """With torch 2.14, Captum's time grows with the square of the rows in one pass."""
    problem, as_shipped = trained_bidder().take(slice(rows)), []
    tuned, stock = call(name, problem), call(f"{name}[stock=true]", problem)
    tuned()
    rounds = 5 if name == "deeplift" else 1
    values = race(tuned, lambda: as_shipped.append(stock()), faster=faster, rounds=rounds)
    assert torch.allclose(values, as_shipped[0], atol=1e-5)


@pytest.mark.parametrize("dim", [20, 50])
def test_ig_against_its_passes_on_the_bidder(dim, race):
    problem = trained_bidder(dim)
    race(call("ig", problem), bare(problem, 50 * 10_000), within=1.5, rounds=7)


@pytest.mark.parametrize("spec", ["deeplift-complete", REVEAL])
def test_deeplift_complete_against_stock_deeplift_on_the_bidder(spec, race):
    problem = trained_bidder()
    race(call(spec, problem), call("deeplift[stock=true]", problem), faster=4, rounds=5)


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("spec", METHOD_ROWS)
def test_against_the_bare_passes(spec, inputs, race):
    problem, (rows, within) = problem_on(*INPUTS[inputs]), METHOD_ROWS[spec]
    within = ON_A_FEW_ROWS.get(inputs, within)
    race(call(spec, problem), bare(problem, rows * len(problem.inputs)), within=within)


@pytest.mark.parametrize("spec", [*METHOD_ROWS, "deeplift-complete[baselines=3]"])
def test_memory_stays_flat_as_rows_grow_tenfold(spec, flat_memory):
    flat_memory(spec, *(problem_on(lambda: mlp(12, 32), n, 12) for n in (20_000, 200_000)))


class Margin(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, rows, mask=None):
        given = {"pixel_values": rows} if mask is None else {"inputs_embeds": rows}
        logits = self.net(**given, **({} if mask is None else {"attention_mask": mask})).logits
        return logits[:, 1] - logits[:, 0]


def real_sized(name, rows):
    """At the published width, with random weights. The transformers have two of their blocks."""
    with seeded(0):
        if name == "resnet-18":
            sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
            net = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
        elif name == "vit":
            net = transformers.ViTForImageClassification(
                transformers.ViTConfig(num_hidden_layers=2)
            )
        else:
            config = transformers.DistilBertConfig(n_layers=2, vocab_size=10)
            net = transformers.DistilBertForSequenceClassification(config)
            mask = (torch.arange(24) < 12 + torch.arange(rows)[:, None] % 12).long()
            model = isolate(bench.WithArguments(Margin(net), mask=mask))
            return batching.fitted(bench.Problem(model, torch.randn(rows, 24, 768)))
        return batching.fitted(bench.Problem(isolate(Margin(net)), torch.randn(rows, 3, 224, 224)))


@pytest.mark.parametrize(("name", "rows"), [("distilbert", 16), ("vit", 2), ("resnet-18", 2)])
def test_deeplift_complete_against_two_forward_passes_and_one_backward(name, rows, race):
    problem = real_sized(name, rows)

    def passes():
        for part in problem.chunks():
            part.outputs(part.inputs)
            bare(part, len(part.inputs))()

    race(call("deeplift-complete", problem), passes, within=1.5)


@pytest.mark.parametrize(("kind", "within"), [(nn.LSTM, 2), (nn.GRU, 2.5), (nn.RNN, 2.5)])
def test_deeplift_complete_on_120_steps_against_captums_ig(kind, within, race):
    """With set-up, whose dozen passes torch runs a step at a time on all but an LSTM."""
    from captum.attr import IntegratedGradients

    with seeded(0):
        layer, head, row = kind(8, 96, batch_first=True), nn.Linear(96, 1), torch.randn(1, 120, 8)

    def model(rows):
        return head(layer(rows)[0][:, -1])

    peer = IntegratedGradients(model)
    race(lambda: bench.explain(model, row), lambda: peer.attribute(row, target=0), within=within)


def test_explain_with_deeplift_against_captum_on_6000_rows(race):
    from captum.attr import DeepLift

    with seeded(0):
        model, rows = mlp(20, 32).eval(), torch.randn(6000, 20)

    def theirs():
        return DeepLift(model).attribute(rows.clone().requires_grad_(), target=0)

    found = race(lambda: bench.explain(model, rows, "deeplift"), theirs, faster=6, rounds=9)
    assert torch.allclose(found, theirs(), atol=1e-5)


LONG_TEXT = """
import json, sys, time, torch, bench
from bench.core import memory
from bench.subjects.models import hub

def seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start

torch.set_num_threads(1)
words = open(sys.argv[2]).read().split() * 2
first, *later = (" ".join(words[start : start + 345]) for start in (0, 20, 40))
explainer = bench.Explainer(f"hf:{sys.argv[1]}", method="deeplift-complete")
with_set_up = seconds(lambda: explainer([first]))
ours = min(seconds(lambda: explainer([text])) for text in later)
peak = memory.peak(torch.device("cpu"))
loaded = hub.load(sys.argv[1])
model = loaded.model.requires_grad_(False)
tokens = [loaded.preparer(text, return_tensors="pt") for text in later * 2]
print(json.dumps([with_set_up, ours, min(seconds(lambda: model(**one)) for one in tokens), peak]))
"""


def test_deeplift_complete_on_345_words_of_a_language_model(benchmark, ratio, start, request):
    """Against the model's own call. The memory is the whole process's. It needs the hub."""
    try:
        hub.load(CHAT_MODEL)
    except bench.UsageError as error:
        pytest.skip(str(error))
    reviews = request.config.rootpath / "examples/text/reviews.txt"
    output, errors = benchmark.pedantic(start("-c", LONG_TEXT, CHAT_MODEL, reviews).communicate)
    assert output, errors
    with_set_up, ours, forward, peak = json.loads(output)
    ratio(f"({with_set_up:.3g} s) forward passes with set-up", with_set_up / forward, at_most=20)
    ratio(f"({ours:.3g} s) forward passes", ours / forward, at_most=6)
    ratio("GB", peak / 1e9, at_most=2.5)


def test_deeplift_completes_memory_stays_flat_on_a_transformer(flat_memory):
    few, many = (replace(real_sized("distilbert", rows), batch=8) for rows in (8, 32))
    flat_memory("deeplift-complete", few, many)
