"""On a CPU without bfloat16, such weights give what their float32 twin gives."""

import copy
import pickle

import pytest
import torch
from torch import nn

import bench
from bench.core import widening


@pytest.fixture(autouse=True)
def without_bfloat16(monkeypatch):
    monkeypatch.setattr(widening, "cpu_has_bfloat16", lambda: False)
    torch.manual_seed(0)


class Own(nn.Module):
    """It names its type in each way that a model may, and holds a tensor that is no weight."""

    def __init__(self):
        super().__init__()
        self.first, self.activation, self.last = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)
        self.mixing, self.kind = torch.randn(8, 8).bfloat16(), torch.bfloat16

    def forward(self, rows, shift=None):
        rows = rows if shift is None else rows + shift
        hidden = self.activation(self.first(rows.to(self.kind))) @ self.mixing
        hidden = hidden.float().bfloat16() if self.kind == torch.bfloat16 else hidden
        return self.last(hidden + torch.ones(8, dtype=self.kind))

    def score(self, rows):
        return self.last(self.first(rows.to(dtype=self.kind)).sin())


def twin(model):
    full = copy.deepcopy(model).float()
    if isinstance(full, Own):
        full.mixing, full.kind = full.mixing.float(), torch.float32
    return full


def plain():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def convolutional():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 1, 6), nn.Flatten()
    return nn.Sequential(*layers).eval()


def exported(model):
    return torch.export.export(model, (torch.ones(2, 4, dtype=next(model.parameters()).dtype),))


def itself(model):
    return model


KINDS = {
    "torch's layers": (plain, itself, lambda: torch.randn(5, 4)),
    "images": (convolutional, itself, lambda: torch.randn(2, 3, 8, 8)),
    "its own casts": (Own, itself, lambda: torch.randn(5, 4)),
    "a method": (Own, lambda model: model.score, lambda: torch.randn(5, 4)),
    "several inputs": (Own, itself, lambda: {"rows": torch.randn(5, 4), "shift": torch.rand(5, 4)}),
    "exported": (Own, exported, lambda: torch.randn(5, 4)),
}


@pytest.mark.parametrize("method", ["deeplift-complete", "ig[steps=4]", "perturbation"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_values_are_float32s_and_the_model_stays(kind, method):
    build, given, draw = KINDS[kind]
    model, rows = build().bfloat16(), draw()
    found, expected = (bench.explain(given(one), rows, method) for one in (model, twin(model)))
    torch.testing.assert_close(found, expected)
    assert {part.dtype for part in model.parameters()} == {torch.bfloat16}
    assert "forward" not in vars(model)
    assert torch.ones(1).bfloat16().dtype == torch.bfloat16


def test_an_explainer_takes_bfloat16_rows_and_can_be_pickled():
    model, rows = Own().bfloat16(), torch.randn(5, 4).bfloat16()
    explainer = bench.Explainer(model, baseline=0)
    expected = bench.Explainer(twin(model), baseline=0)(rows.float()).values
    torch.testing.assert_close(explainer(rows).values, expected)
    torch.testing.assert_close(pickle.loads(pickle.dumps(explainer))(rows).values, expected)


def test_a_cpu_that_has_it_runs_the_weights_as_they_are(monkeypatch):
    monkeypatch.setattr(widening, "cpu_has_bfloat16", lambda: True)
    with pytest.warns(UserWarning, match="in bfloat16, rounding"):
        bench.explain(plain().bfloat16(), torch.randn(5, 4))
