import pytest
import torch
from torch import nn

import bench
from bench.methods.rollout import has_attention


def rolled_out(attentions):
    """The paper's product, from the attention that the model itself reports."""
    product = identity = torch.eye(attentions[0].shape[-1])
    for weights in attentions:
        mixed = (weights.mean(1) if weights.ndim == 4 else weights) + identity
        product = mixed / mixed.sum(-1, keepdim=True) @ product
    return product


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_on_a_vit_it_is_the_class_tokens_row(build, run, attention):
    eager = build("ViT")
    product = rolled_out(eager.model.net(eager.inputs, output_attentions=True).attentions)
    found = run("attention-rollout", build("ViT", attention)).values
    by_patch = found.view(3, 3, 4, 8, 4, 8).sum((1, 3, 5)).flatten(1)
    torch.testing.assert_close(by_patch, product[:, 0, 1:])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("name", "read"), [("DistilBert", [0, 0, 0]), ("GPT2", [5, 3, 4]), ("Llama", [5, 3, 4])]
)
def test_on_text_it_is_the_row_of_the_token_that_is_read(build, run, name, read, attention):
    eager = build(name)
    reported = eager.adapter.net(
        inputs_embeds=eager.inputs, **eager.model.arguments, output_attentions=True
    )
    found = run("attention-rollout", build(name, attention)).values.sum(2)
    torch.testing.assert_close(found, rolled_out(reported.attentions)[range(3), read])


def test_it_sees_into_torchs_own_attention_and_averages_pooled_tokens(run):
    torch.manual_seed(0)
    layer, tokens = nn.MultiheadAttention(4, 2, batch_first=True).eval(), torch.randn(3, 5, 4)
    problem = bench.Problem(lambda x: layer(x, x, x)[0].mean(1), tokens)
    expected = rolled_out([layer(tokens, tokens, tokens)[1]]).mean(1)
    torch.testing.assert_close(run("attention-rollout", problem).values.sum(2), expected)


@pytest.mark.parametrize(("name", "reason"), [("ResNet", "has none"), ("Swin", "no windows")])
def test_it_skips_with_the_reason(build, run, name, reason):
    with pytest.raises(bench.Skip, match=reason):
        run("attention-rollout", build(name))
    assert has_attention(build(name)) == (name == "Swin")
