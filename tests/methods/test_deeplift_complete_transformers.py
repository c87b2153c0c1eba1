"""deeplift-complete on the architectures of transformers, tiny and with random weights."""

import pytest
import torch
import transformers
from torch import nn

import bench
from bench.core.calling import attribute
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one

WIDTH, STEPS = 16, 7
TEXT = {"vocab_size": 20, "initializer_range": 0.3}
NETS = {
    "distilbert": lambda **options: transformers.DistilBertForSequenceClassification(
        transformers.DistilBertConfig(
            dim=WIDTH, hidden_dim=32, n_layers=2, n_heads=2, **TEXT, **options
        )
    ),
    "gpt2": lambda **options: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            n_embd=WIDTH, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **TEXT, **options
        )
    ),
    "vit": lambda **options: transformers.ViTForImageClassification(
        transformers.ViTConfig(
            hidden_size=WIDTH,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=32,
            patch_size=8,
            initializer_range=0.3,
            **options,
        )
    ),
    "resnet": lambda **_: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    ),
}
LENGTHS = torch.tensor([7, 3, 5])
TARGETS = torch.tensor([0, 1, 1])


class Logits(nn.Module):
    """Of the class, or of the token after the last real one."""

    def __init__(self, net, autocast=False):
        super().__init__()
        self.net, self.autocast = net, autocast

    def forward(self, rows, mask=None):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            if mask is None:
                return self.net(pixel_values=rows).logits
            logits = self.net(inputs_embeds=rows, attention_mask=mask).logits
        if logits.ndim == 2:
            return logits
        return logits[torch.arange(len(rows)), (mask * torch.arange(mask.shape[1])).argmax(1)]


def problem_on(name, attention="sdpa", *, left=False, dtype=torch.float32, autocast=False):
    torch.manual_seed(0)
    net = NETS[name](attn_implementation=attention).to(dtype).requires_grad_(False)
    model = Logits(net, autocast).eval()
    if name in ("vit", "resnet"):
        return bench.Problem(model, torch.randn(3, 3, 32, 32).to(dtype))
    mask = (torch.arange(STEPS) < LENGTHS[:, None]).long()
    model = bench.WithArguments(model, mask=mask.flip(1) if left else mask)
    return bench.Problem(model, torch.randn(3, STEPS, WIDTH).to(dtype), torch.randn(STEPS, WIDTH))


def explained(problem, targets=TARGETS):
    return attribute(resolve_one(METHODS, "deeplift-complete"), problem, targets=targets)


def change(problem):
    baselines = problem.baseline.expand_as(problem.inputs)
    return (problem.model(problem.inputs) - problem.model(baselines))[range(3), TARGETS]


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("name", NETS)
def test_adds_up_alike_with_eager_and_fused_attention(name, left):
    found = []
    for attention in ("eager", "sdpa"):
        problem = problem_on(name, attention, left=left)
        found.append(explained(problem).values)
        assert torch.allclose(found[-1].flatten(1).sum(1), change(problem), rtol=1e-4, atol=1e-5)
    assert torch.allclose(*found, atol=1e-4)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["distilbert", "gpt2"])
def test_a_text_gets_the_same_alone_and_in_a_padded_batch(name, attention):
    problem = problem_on(name, attention)
    together = explained(problem).values
    for row, length in enumerate(LENGTHS.tolist()):
        model = bench.WithArguments(problem.adapter, mask=torch.ones(1, length, dtype=torch.long))
        text = problem.inputs[row : row + 1, :length]
        alone = bench.Problem(model, text, problem.baseline[:, :length])
        values = explained(alone, TARGETS[row : row + 1]).values[0]
        assert torch.allclose(together[row, :length], values, atol=1e-4)
        assert not together[row, length:].any()


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"autocast": True}])
@pytest.mark.parametrize("name", NETS)
def test_bfloat16_stays_near_float32_and_states_its_gap(name, options):
    right, result = explained(problem_on(name)).values, explained(problem_on(name, **options))
    assert (result.values - right).norm() < 0.2 * right.norm()
    assert result.notes[0].startswith("in bfloat16, rounding leaves its sums up to")
