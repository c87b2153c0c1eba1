"""deeplift-complete drops cheap values where a pass is large, which must change no result."""

import pytest
import torch
import transformers
from torch import nn

import bench
from bench.core import batching
from bench.core.calling import attribute
from bench.core.models import RowCounter
from bench.methods._deeplift import values
from bench.methods._deeplift.tracing import trace
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one


def llama(attention="sdpa", width=16, layers=2):
    config = transformers.LlamaConfig(
        vocab_size=5,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=width**-0.5,
        attn_implementation=attention,
    )
    net = transformers.LlamaModel(config).eval().requires_grad_(False)
    return lambda rows: net(inputs_embeds=rows, use_cache=False).last_hidden_state[:, -1, 0]


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    return lambda rows: layer(rows, src_key_padding_mask=rows[..., 0] > 1)[:, 0, 0]


def recurrent():
    layer = nn.GRU(16, 4, batch_first=True)
    return lambda rows: layer(rows)[0].sum((1, 2))


def writing_in_place(rows):
    first = rows.tanh()
    part = first[:, 1:].transpose(1, 2)
    second = part.sigmoid()
    first[:, 2].mul_(rows[:, 0])
    (whole,) = (part * second).transpose(1, 2).split(100, 1)
    return whole.relu_().sum((1, 2)) + part.transpose(1, 2).view(len(rows), -1).cos().sum(1)


MODELS = {
    "llama": llama,
    "eager llama": lambda: llama("eager"),
    "encoder": encoder,
    "recurrent": recurrent,
    "in place": lambda: writing_in_place,
}


@pytest.mark.parametrize("rule", ["rescale", "revealcancel"])
@pytest.mark.parametrize("name", MODELS)
def test_the_values_are_the_same_without_any_room(name, rule, monkeypatch):
    torch.manual_seed(0)
    problem = bench.Problem(MODELS[name](), torch.randn(3, 7, 16), torch.randn(7, 16), batch=2)
    method = resolve_one(METHODS, f"deeplift-complete[rule={rule}]")
    expected = attribute(method, problem).values
    monkeypatch.setattr(batching, "PASS_BYTES", 0)
    monkeypatch.setattr(values, "LEAST_BYTES", 1)
    monkeypatch.setattr(values, "_HELD_AT_ONCE", 1)
    torch.testing.assert_close(attribute(method, problem).values, expected)


def test_a_long_text_holds_no_more_attention_for_more_layers():
    def matrices_held(layers):
        with values.room_for(0):
            found = trace(llama(width=256, layers=layers), torch.randn(1, 300, 256), "rescale")
        held = [value.held for call in found.calls for value in call.outputs]
        square = [one for one in held if one is not None and one.shape[-2:] == (300, 300)]
        return len({one.data_ptr() for one in square})

    assert matrices_held(6) == matrices_held(3) <= 8


def test_its_base_values_take_no_pass_of_their_own():
    problem = bench.Problem(writing_in_place, torch.randn(5, 3, 2), torch.randn(5, 3, 2), batch=4)
    counter = RowCounter()
    found = attribute(resolve_one(METHODS, "deeplift-complete"), problem, counter=counter)
    torch.testing.assert_close(found.base_value, writing_in_place(problem.baseline))
    assert counter.rows == 10


def test_a_row_that_fills_the_batch_is_measured_in_one_pass(monkeypatch):
    monkeypatch.setattr(batching, "PASS_BYTES", 100)
    sizes = []

    def model(rows):
        sizes.append(len(rows))
        return rows.tanh().sum(1)

    assert batching.fitted(bench.Problem(model, torch.ones(4, 30))).batch == 1
    assert sizes == [1]
