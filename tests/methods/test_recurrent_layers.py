"""Packed sequences, and the kernels that CUDA fuses, which stand-ins play on the CPU."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

import bench
from bench.core.calling import attribute
from bench.core.recurrent import RECURRENT_LAYERS, WithoutDropout
from bench.methods._deeplift import layers
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one

RULES = ["deeplift-complete", "deeplift-complete[rule=revealcancel]"]
LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, batch_first=True),
    "deep lstm": lambda: nn.LSTM(3, 4, 2, dropout=0.5, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(3, 4, bias=False, bidirectional=True, batch_first=True),
    "rnn": lambda: nn.RNN(3, 4, 2, nonlinearity="relu", batch_first=True),
}
LENGTHS = torch.tensor([2, 5, 3, 1])
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def sequences():
    return torch.randn(4, 5, 3) * (torch.arange(5) < LENGTHS[:, None])[..., None]


def summary(steps, state):
    return steps.sum((1, 2)) + (state[0] if isinstance(state, tuple) else state).sum((0, 2))


class Packed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer.eval()

    def forward(self, x, lengths=None):
        if lengths is None:
            lengths = (x != 0).any(2).sum(1).clamp(min=1)
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        steps, state = self.layer(packed)
        return summary(pad_packed_sequence(steps, batch_first=True)[0], state)


@pytest.mark.parametrize("method", RULES)
@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_packed_sequence_is_explained_as_it_is_alone(kind, given, method):
    net, x, baseline = Packed(LAYERS[kind]()), sequences(), sequences()
    model = bench.WithArguments(net, lengths=LENGTHS) if given else net
    values = explained(model, x, method, baseline)
    assert torch.allclose(values.sum((1, 2)), model(x) - model(baseline), atol=1e-5)
    for row, length in enumerate(LENGTHS):
        one, base = x[[row], :length], baseline[[row], :length]
        alone = bench.explain(lambda x: summary(*net.layer(x)), one, method, base)
        assert torch.allclose(values[row, :length], alone[0], atol=1e-5)


@pytest.mark.parametrize("first_state", ["zero", "varies", "varies alone"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.GRU(3, 3),
        lambda: nn.GRU(3, 3, 2, bias=False, bidirectional=True, batch_first=True),
        lambda: nn.RNN(3, 3, 2, bidirectional=True, dropout=0.5),
        lambda: nn.RNN(3, 3, nonlinearity="relu", batch_first=True),
    ],
)
def test_a_whole_layer_gives_what_its_steps_do_one_by_one(build, first_state, monkeypatch):
    layer, x, baseline = build().eval().double(), sequences().double(), sequences().double()
    count = layer.num_layers * (1 + layer.bidirectional)

    def model(rows):
        first = None if first_state == "zero" else rows[:, 0].repeat(count, 1, 1)
        rows = torch.ones_like(rows) if first_state == "varies alone" else rows
        steps, last = layer(rows if layer.batch_first else rows.transpose(0, 1), first)
        return summary(steps if layer.batch_first else steps.transpose(0, 1), last.sin())

    whole = explained(model, x, RULES[0], baseline)
    monkeypatch.setattr(layers, "LEAST_STEPS", 100)
    by_steps = explained(model, x, RULES[0], baseline)
    torch.testing.assert_close(whole, by_steps, rtol=0, atol=1e-9)


@pytest.mark.parametrize("method", RULES)
@pytest.mark.parametrize("kind", LAYERS)
def test_lengths_that_differ_at_the_baseline(kind, method):
    model, x = Packed(LAYERS[kind]()), sequences()
    values = bench.explain(model, x, method, 0.0)
    assert torch.allclose(values.sum((1, 2)), model(x) - model(0 * x), atol=1e-5)
    assert torch.allclose(bench.explain(model, x[2:3], method, 0.0), values[2:3], atol=1e-5)


@pytest.mark.parametrize("method", RULES)
@pytest.mark.parametrize("first", ["state", "steps", "both"])
def test_an_lstm_is_explained_as_its_steps_written_out(first, method):
    layer, x = nn.LSTM(3, 3, bidirectional=True).eval(), torch.randn(4, 9, 3)

    def given(rows):
        steps = (rows if first != "state" else x[:1].expand_as(rows)).transpose(0, 1)
        state = (rows if first != "steps" else torch.ones_like(rows)).transpose(0, 1)
        return steps, state[:2].contiguous(), state[2:4].contiguous()

    def fused(rows):
        steps, *state = given(rows)
        outputs, (_, cell) = layer(steps, state)
        return outputs.sum((0, 2)) + cell.sum((0, 2))

    def written_out(rows):
        (steps, hiddens, cells), total = given(rows), 0
        for side, (w, u, b, c) in enumerate(layer.all_weights):
            hidden, cell = hiddens[side], cells[side]
            for step in steps.flip(0) if side else steps:
                i, f, g, o = (step @ w.T + (b + c) + hidden @ u.T).chunk(4, 1)
                cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
                hidden = o.sigmoid() * cell.tanh()
                total = total + hidden.sum(1)
            total = total + cell.sum(1)
        return total

    values = bench.explain(fused, x, method, 0.3)
    assert torch.allclose(values, bench.explain(written_out, x, method, 0.3), atol=1e-4)


def test_a_model_that_reads_the_longest_length_is_refused():
    def model(x):
        packed = pack_padded_sequence(x, (x != 0).any(2).sum(1).clamp(min=1), batch_first=True)
        return pad_packed_sequence(packed, batch_first=True)[0].mean((1, 2))

    with pytest.raises(bench.Skip, match="total_length"):
        explained(model, sequences()[:1])


def fused_lstm(given, hidden, cell, given_bias=None, hidden_bias=None):
    gates = given + hidden + given_bias + hidden_bias
    cell = torch.lstm_cell(gates, (cell * 0, cell), torch.eye(16), torch.zeros(16, 4))
    return *cell, gates


def fused_gru(given, hidden, state, given_bias=None, hidden_bias=None):
    rows = zip(given + given_bias, hidden + hidden_bias, state, strict=True)
    # Each row's hidden gates are passed as its bias.
    weights = torch.eye(12), torch.zeros(12, 4), torch.zeros(12)
    return torch.cat([torch.gru_cell(g[None], s[None], *weights, h) for g, h, s in rows]), given * 1


def fused_rms_norm(rows, shape, weight, eps):
    scale = (rows.square().mean(-1, keepdim=True) + (eps or torch.finfo().eps)).rsqrt()
    return rows * scale * weight, scale


@pytest.fixture
def fused_kernels():
    """Gives CUDA's operations a kernel on the CPU, which is all that the rules can see of them."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_thnn_fused_lstm_cell", fused_lstm, "CPU")
    library.impl("_thnn_fused_gru_cell", fused_gru, "CPU")
    library.impl("_fused_rms_norm", fused_rms_norm, "CPU")
    yield
    library._destroy()


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_fused_cell_is_explained_as_the_plain_one(kind, fused_kernels):
    cell = kind(3, 4).requires_grad_(False)

    def fused(x, state):
        hidden, last = state if kind is nn.LSTMCell else (state, state)
        gates = x @ cell.weight_ih.T, hidden @ cell.weight_hh.T
        if kind is nn.LSTMCell:
            return aten._thnn_fused_lstm_cell(*gates, last, cell.bias_ih, cell.bias_hh)[:2]
        return aten._thnn_fused_gru_cell(*gates, last, cell.bias_ih, cell.bias_hh)[0]

    def through(step):
        def model(x):
            state = torch.zeros(len(x), 4)
            state = (state, state) if kind is nn.LSTMCell else state
            for rows in x.unbind(1):
                state = step(rows, state)
            return sum(state).sum(1) if kind is nn.LSTMCell else state.sum(1)

        return explained(model, x)

    x = torch.randn(4, 3, 3)
    assert torch.allclose(through(fused), through(cell), atol=1e-5)


@pytest.mark.parametrize("eps", [None, 0.1])
def test_a_fused_rms_norm_is_explained_as_the_plain_one(eps, fused_kernels):
    weight, x = torch.rand(6), torch.randn(4, 6)
    fused = explained(lambda x: aten._fused_rms_norm(x, [6], weight, eps)[0].sum(1), x)
    plain = explained(lambda x: fused_rms_norm(x, [6], weight, eps)[0].sum(1), x)
    assert torch.allclose(fused, plain, atol=1e-5)


def explained(model, x, method=RULES[0], baseline=None):
    """Without the probe for gradients, which the stand-ins do not give."""
    return attribute(resolve_one(METHODS, method), bench.Problem(model, x, baseline)).values


def test_cudnn_is_off_only_for_a_model_that_it_fused_a_layer_of():
    library, seen = torch.library.Library("standin", "DEF"), []
    library.define("_cudnn_rnn(Tensor rows) -> Tensor")
    library.impl("_cudnn_rnn", torch.tanh, "CPU")

    def model(x):
        seen.append(torch.backends.cudnn.enabled)
        return (torch.ops.standin._cudnn_rnn(x) if seen[-1] else x.tanh()).sum(1)

    x = torch.randn(3, 2)
    assert torch.allclose(explained(model, x), x.tanh())
    assert seen == [True, False] * 2
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("method", RULES)
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"num_layers": 2, "bidirectional": True}])
@pytest.mark.parametrize("batch_first", [True, False])
def test_onednns_lstm_is_explained_as_the_plain_one(options, batch_first, method):
    layer, x = nn.LSTM(3, 4, batch_first=batch_first, **options), torch.randn(4, 5, 3)

    def model(x):
        steps, state = layer(x if batch_first else x.transpose(0, 1))
        return summary(steps if batch_first else steps.transpose(0, 1), state[::-1])

    fused = explained(model, x, method)
    layer.double()  # which oneDNN does not take
    assert torch.allclose(fused, explained(model, x.double(), method).float(), atol=1e-5)


class Cudnn(TorchFunctionMode):
    """Refuses as cuDNN's backward pass does. torch names the arguments in its schemas."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in RECURRENT_LAYERS:
            overloads = getattr(aten, func.__name__)
            declared = (overloads.input if args[0].ndim == 3 else overloads.data)._schema.arguments
            if not args[[argument.name for argument in declared].index("train")]:
                raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_recurrent_layer_runs_in_train_mode_with_the_values_of_eval_mode(kind, packed):
    net, x = Packed(LAYERS[kind]()), sequences()
    model = net if packed else lambda x: summary(*net.layer(x))
    with Cudnn(), pytest.raises(RuntimeError, match="training mode"):
        model(x)
    with Cudnn(), WithoutDropout():
        output = model(x)
    assert torch.allclose(output, model(x), atol=1e-6)
