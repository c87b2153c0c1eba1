"""`explain` and `run` refuse the same models, and neither rounds nor ignores what it is given."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn

import bench

X = torch.randn(30, 4, generator=bench.generator("checks"))
MASK = (torch.arange(30)[:, None] < torch.tensor([30, 30, 30, 25])).float()
LSTM = nn.LSTM(2, 3)  # without batch_first, so it runs along the rows


@pytest.fixture(params=["explain", "run"])
def use(request, tmp_path):
    def through(model, rows, **options):
        if request.param == "explain":
            return bench.explain(model, rows, "perturbation", **options)
        how = {"jobs": 0, "quiet": True, "out": tmp_path / "run"}
        return bench.run(methods="perturbation", model=model, data=rows, **how, **options)

    return through


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x.softmax(0).sum(1), "depends on the other rows"),
        (lambda x: x.softmax(0).sum(1) + 1e4, "depends on the other rows"),
        (lambda x: (x.double() - x.mean(0)).sum(1) + 1e4, "depends on the other rows"),
        (lambda x: LSTM(x.view(-1, 2, 2))[0][:, -1, 0], "depends on the other rows"),
        (lambda x: x.sum(1) + torch.rand(len(x)), "different answers"),
        (lambda x: (x * MASK).sum(1), "fails on the data"),
        (lambda x: (x * MASK[: len(x)]).sum(1), "any rows in any number"),
        (lambda x: (x * MASK[torch.arange(len(x)) % 30]).sum(1), "its place there"),
        (lambda x: x.abs().sum(1).log(), "NaN or infinity for the baseline"),
    ],
)
def test_a_model_that_is_no_function_of_each_row_is_refused(use, model, message):
    with pytest.raises(bench.UsageError, match=message):
        use(model, X, baseline=0)


def test_one_row_is_enough_to_see_that_rows_interact():
    with pytest.raises(bench.UsageError, match="depends on the other rows"):
        bench.explain(lambda x: (x - x.mean(0))[:, 0], X[:1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": str.split}, "tokenizer does not apply"),
        ({"decimal": ","}, "decimal does not apply"),
        ({"by": "word"}, "by must be"),
        ({"output": "odds"}, "unknown output 'odds'"),
        ({"by": 1}, "by must be text"),
        ({"shape": 4}, "shape must be several"),
        ({"basline": 0}, "did you mean 'baseline'"),
    ],
)
def test_an_option_that_cannot_be_used_is_refused(use, options, message):
    with pytest.raises(bench.UsageError, match=message):
        use(nn.Linear(4, 1), X, **options)


SECONDS = 1_700_000_000 + torch.arange(8).view(4, 2)


def layer():
    net = nn.Linear(2, 1, bias=False)
    nn.init.ones_(net.weight)
    return net


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy])
@pytest.mark.parametrize("model", [lambda x: (x - 1_700_000_000).sum(1), layer()])
def test_large_whole_numbers_are_never_rounded(model, form):
    found = bench.explain(model, form(SECONDS), "perturbation", baseline=form(SECONDS[0]))
    assert found.tolist() == (SECONDS - SECONDS[0]).tolist()


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained((torch.arange(2000) % 7).bfloat16()[:, None])

    def forward(self, ids):
        return self.table(ids.long()).sum((1, 2))


def test_ids_reach_a_narrow_model_unrounded():
    ids = torch.tensor([[1001, 1003, 1999], [257, 0, 259]])
    assert bench.explain(Lookup(), ids, "perturbation").tolist() == (ids % 7).tolist()


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_gets_one_row_at_a_time():
    quantization = pytest.importorskip("torch.ao.quantization")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
    net = quantization.quantize_dynamic(net, {nn.Linear})
    change = torch.cat([net(row[None]) - net(0 * row[None]) for row in X[:5]])[:, 0]
    torch.testing.assert_close(bench.explain(net, X[:5], "shapley-exact").sum(1), change)


def test_a_background_is_the_reference_of_every_method():
    rows, background = np.array([[5.0, 5.0]]), np.array([[1.0, 2.0], [3.0, 4.0]])
    for method in ("kernelshap", "shapley-gp", "ig", "deeplift-complete", "deepliftshap"):
        found = bench.explain(lambda z: z[:, 0] + 2 * z[:, 1], rows, method, background=background)
        np.testing.assert_allclose(found, [[3, 4]], rtol=1e-5)


def test_two_classes_are_explained_for_the_second():
    rows = X.numpy()
    model = LogisticRegression().fit(rows, np.where(rows[:, 0] > 0, "yes", "no"))
    found = bench.explain(model, rows, "perturbation", baseline=0, output="margin")
    np.testing.assert_allclose(found, rows * model.coef_, atol=1e-5)


def test_several_quantities_need_a_target():
    rows = X.double().numpy()
    model = LinearRegression().fit(rows, rows[:, :2] * [1, 3])
    with pytest.raises(bench.UsageError, match=r"2 quantities.*target"):
        bench.explain(model, rows)
    found = bench.explain(model, rows, baseline=0, target=1)
    np.testing.assert_allclose(found, rows * [0, 3, 0, 0], atol=1e-9)


def test_an_image_of_outputs_needs_a_position():
    net, images = nn.Conv2d(1, 3, 3, padding=1), X[:12].view(3, 1, 4, 4)
    for target in (None, 2, (3, 0, 0)):
        with pytest.raises(bench.UsageError, match="target must give a position"):
            bench.explain(net, images, target=target)
    change = (net(images) - net(0 * images)).detach()
    for target in ((2, 1, 3), "2,1,3", [(2, 1, 3)] * 3):
        found = bench.explain(net, images, target=target).sum((1, 2, 3))
        torch.testing.assert_close(found, change[:, 2, 1, 3])


@pytest.mark.parametrize("classes", [1, 2, 3])
@pytest.mark.parametrize("output", ["probability", "margin"])
def test_logits_and_probabilities_give_the_same_output(classes, output):
    torch.manual_seed(0)
    logits = nn.Linear(4, classes)
    shares = nn.Sequential(logits, nn.Sigmoid() if classes == 1 else nn.Softmax(1))
    ends = shares(torch.cat([X, 0 * X[:1]])).detach()
    if output == "margin":
        ends = ends.logit() if classes < 3 else ends.log() - ends.log().mean(1, keepdim=True)
    for model in (logits, shares):
        found = bench.explain(model, X, "shapley-exact", target=classes - 1, output=output)
        torch.testing.assert_close(found.sum(1), (ends[:-1] - ends[-1])[:, -1])


def test_the_check_neither_trips_on_small_outputs_nor_is_blind_to_them():
    rows = torch.stack([torch.ones(40), 1 - torch.logspace(-7.3, -1, 40)], 1)
    found = bench.explain(lambda x: nn.functional.gelu(x[:, 0] - x[:, 1] - 4), rows, "ig")
    assert found.shape == rows.shape
    with pytest.raises(bench.UsageError, match="depends on the other rows"):
        bench.explain(lambda x: 1e-9 * x.softmax(0).sum(1), X)
