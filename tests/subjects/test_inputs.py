"""Integer ids and several inputs, against closed forms."""

import numpy as np
import pytest
import torch
from torch import nn

import bench

IDS = torch.tensor([[3, 5, 7, 1], [2, 9, 1, 1], [4, 1, 1, 1]])
METHODS = [None, "ig", "perturbation"]


class Bag(nn.Module):
    """A sum over the ids that are not padding, from two tables."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.bias = nn.Embedding(10, 4, padding_idx=1), nn.Embedding(10, 1)
        self.places = nn.Embedding(4, 4)

    def each(self, ids):
        return self.words(ids).sum(-1) + self.bias(ids)[..., 0]

    def forward(self, ids):
        places = self.places(torch.arange(ids.shape[1])).sum(-1)
        return ((self.each(ids) + places) * (ids != 1)).sum(1)


class Mixed(Bag):
    def forward(self, ids, price, mask, counts, extra=None):
        total = (self.each(ids) * mask).sum(1) + 3 * price * counts
        return total if extra is None else total + 10 * extra.sum((1, 2))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("baseline", "removed"), [(None, 1), (6, 6), ("zero", 0)])
def test_a_position_is_explained_through_all_its_embeddings(method, baseline, removed):
    model = Bag()
    expected = (model.each(IDS) - model.each(torch.tensor([removed]))) * (IDS != 1)
    found = bench.explain(model, IDS, method, baseline)
    torch.testing.assert_close(found, expected.detach(), atol=1e-5, rtol=0)
    assert model.training
    assert not model.words._forward_hooks


def test_an_explainer_of_ids_takes_other_lengths_and_a_background():
    model = Bag()
    explainer = bench.Explainer(model)
    assert explainer(IDS.numpy()).method == "deeplift-complete"
    assert explainer(IDS[:1, :2]).feature_names == [["3", "5"]]
    found = bench.Explainer(model, background=IDS[1:])(IDS[:1])
    expected = model.each(IDS[:1]) - model.each(IDS[1:]).mean(0)
    np.testing.assert_allclose(found.values[:, :3], expected[:, :3].detach(), atol=1e-5)


def test_ids_that_also_count_as_numbers_are_not_explained_by_their_embeddings_alone():
    class Leaky(Bag):
        def forward(self, ids):
            return self.each(ids).sum(1) + ids.sum(1)

    model = Leaky()
    expected = (model.each(IDS) - model.each(torch.tensor([0])) + IDS).detach()
    torch.testing.assert_close(bench.explain(model, IDS).float(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("by_name", [False, True])
def test_each_input_gets_its_own_tensor_and_companions_stay_with_their_row(method, by_name):
    model, price, extra = Mixed(), torch.tensor([1.0, 2.0, 4.0]), torch.rand(3, 2, 2)
    mask, counts = (IDS > 2).float(), torch.tensor([5, 6, 7])
    inputs = {"ids": IDS, "price": price, "mask": mask, "counts": counts, "extra": extra}
    words = (model.each(IDS) - model.each(torch.tensor([1]))).detach() * mask
    expected = [words, 3 * (price - 0.5) * counts, 0 * mask, 0.0 * counts, 10 * extra]
    if by_name:
        found = bench.explain(model, dict(reversed(inputs.items())), method, {"price": 0.5})
        found = [found[name] for name in inputs]
    else:
        found = bench.explain(model, tuple(inputs.values()), method, (None, 0.5), batch=2)
    torch.testing.assert_close(list(found), expected, atol=1e-4, rtol=0)


def test_two_inputs_that_share_a_table_and_their_values_are_told_apart():
    class Twins(Bag):
        def forward(self, query, page):
            return self.each(query).sum(1) - 2 * self.each(page).sum(1)

    model = Twins()
    query, page = bench.explain(model, (IDS, IDS))
    torch.testing.assert_close(query, (model.each(IDS) - model.each(IDS * 0 + 1)).detach())
    torch.testing.assert_close(page, -2 * query)


def test_a_function_of_two_tensors_names_its_features():
    left, right = torch.ones(2, 2), torch.full((2, 1), 3.0)
    found = bench.Explainer(lambda a, b: a.sum(1) * b[:, 0], method="shapley-exact")((left, right))
    assert found.feature_names == ["a[0]", "a[1]", "b[0]"]
    np.testing.assert_allclose(found.values, [[1.5, 1.5, 3]] * 2)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((torch.ones(2, 3), torch.ones(3, 3)), {}, "same rows, but 0 has 2, 1 has 3"),
        ((torch.ones(2, 3), "fast"), {}, "input 1 of the data is no tensor"),
        ({"c": torch.ones(2, 3)}, {}, "fails on the inputs, given by their names"),
        ((torch.ones(2, 3),) * 2, {"baseline": (torch.ones(4), 0)}, "baseline of a has shape"),
        ((torch.ones(2, 3),) * 2, {"baseline": "mean"}, "zero, or a tuple or dict"),
        ((torch.ones(2, 3),) * 2, {"by": "axis:1"}, "by does not apply"),
        ((torch.ones(2, 3),) * 2, {"background": "none.npy"}, "cannot read none.npy"),
    ],
)
def test_bad_inputs_get_one_line(inputs, options, message):
    with pytest.raises(bench.UsageError, match=message):
        bench.explain(lambda a, b: (a * b).sum(1), inputs, **options)


def test_a_logit_that_lies_between_0_and_1_is_not_taken_for_a_probability():
    inputs = torch.full((2, 1), 0.2), torch.full((2, 1), 0.3)
    found = bench.Explainer(lambda a, b: (a + b)[:, 0], output="probability")(inputs)
    assert found.output == pytest.approx([1 / (1 + np.exp(-0.5))] * 2)
