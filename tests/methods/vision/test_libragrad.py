from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

import bench

PLAIN = "libragrad[blocks=false]"
TRANSFORMERS = ["ViT", "Bert", "DistilBert", "GPT2", "Llama"]
CONSTANTS = ("bias", "cls_token", "position_embeddings", "token_type_embeddings", "wpe")


def outputs(problem):
    return problem.model(problem.inputs).diagonal()


@pytest.mark.parametrize(
    ("name", "attention"),
    [(name, "eager") for name in ("ResNet", "ConvNext", "Swin", *TRANSFORMERS)]
    + [(name, "sdpa") for name in TRANSFORMERS],
)
def test_it_adds_up_with_the_bias_terms_and_without_any_to_the_output(build, run, name, attention):
    problem = build(name, attention)
    found = run("libragrad", problem)
    torch.testing.assert_close(found.values.flatten(1).sum(1) + found.base_value, outputs(problem))
    for path, weights in problem.model.named_parameters():
        if any(word in path for word in CONSTANTS):
            weights.zero_()
    total = run(PLAIN, problem).values.flatten(1).sum(1)
    torch.testing.assert_close(total, outputs(problem), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_fused_attention_gives_what_eager_attention_does(build, run, name):
    eager, fused = (run("libragrad", build(name, kind)).values for kind in ("eager", "sdpa"))
    torch.testing.assert_close(fused, eager, rtol=1e-3, atol=1e-5)


def test_an_activation_that_is_written_out_gets_the_same_rule(build, run):
    written, fused = (
        run("libragrad", build("GPT2", activation_function=kind)).values
        for kind in ("gelu_new", "gelu_pytorch_tanh")
    )
    torch.testing.assert_close(written, fused, rtol=1e-3, atol=1e-5)


def by_hand(block, x):
    """A pre-norm encoder layer with the paper's stopped gradients written in."""

    def norm(layer, x):
        spread = (x.var(-1, unbiased=False, keepdim=True) + layer.eps).sqrt()
        return (x - x.mean(-1, keepdim=True)) / spread.detach() * layer.weight + layer.bias

    attention = block.self_attn
    joined = functional.linear(
        norm(block.norm1, x), attention.in_proj_weight, attention.in_proj_bias
    )
    q, k, v = joined.unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    weights = (q @ k.mT / 2).softmax(-1).detach()
    x = x + attention.out_proj((weights @ v).transpose(1, 2).flatten(2))
    hidden = block.linear1(norm(block.norm2, x))
    return x + block.linear2(hidden * torch.special.ndtr(hidden).detach())


def test_it_equals_the_papers_rules_written_by_hand(torch_vit, run):
    problem = torch_vit(True)
    model, images = problem.model, problem.inputs.clone().requires_grad_()
    first = torch.cat([model.token.expand(5, -1, -1), model.patches(images).flatten(2).mT], 1)
    second = by_hand(model.blocks[0], first)
    output = model.head(by_hand(model.blocks[1], second)[:, 0]).trace()
    states = [images, first, second]
    pixels, *tokens = map(torch.mul, states, torch.autograd.grad(output, states))
    torch.testing.assert_close(run(PLAIN, problem).values, pixels)

    def by_patch(values):
        return values.view(5, 3, 2, 4, 2, 4).sum((1, 3, 5)).flatten(1)

    mean = sum(each[:, 1:].sum(2) for each in tokens) / 2
    torch.testing.assert_close(by_patch(run("libragrad", problem).values), mean)


def in_place(x):
    y = x[:, 0] * 1
    y *= x[:, 1]
    return y


@pytest.mark.parametrize(
    ("model", "expected", "base"),
    [
        (lambda x: x[:, 0] * x[:, 1] + 1, [3.0, 3.0], 1.0),
        (in_place, [3.0, 3.0], 0.0),
        (lambda x: x[:, 0] * (x[:, 1] - 3).sigmoid(), [1.0, 0.0], 0.0),
        (lambda x: (x[:, 1] - 3).sigmoid().clone().mul_(x[:, 0]), [1.0, 0.0], 0.0),
        (lambda x: functional.hardsigmoid(x * 1, inplace=True).sum(1), [1 / 3, 0.5], 1.0),
        (lambda x: functional.normalize(x * torch.tensor([2, 1])).sum(1), [0.8, 0.6], 0.0),
        (lambda x: (x * 1).clamp_(max=torch.tensor([4.0, 1.0])).sum(1), [2.0, 1.0], 0.0),
    ],
)
def test_each_rule_on_a_formula(run, model, expected, base):
    found = run("libragrad", bench.Problem(model, [[2.0, 3.0]]), None)
    assert found.values[0].tolist() == pytest.approx(expected)
    assert float(found.base_value) == pytest.approx(base, abs=1e-6)


def by_root(x):
    return x / (x**2).mean(1, keepdim=True) ** 0.5


@pytest.mark.parametrize(
    ("norm", "scale", "dtype"),
    [
        (by_root, 1e-3, torch.float32),
        (lambda x: functional.rms_norm(x, [2], eps=0.0), 1e-4, torch.float32),
        (lambda x: functional.rms_norm(x, [2]), 1e-2, torch.bfloat16),
        (lambda x: functional.rms_norm(x, [2]), 1e-2, torch.float16),
    ],
)
def test_small_states_are_normalised_as_the_model_does_it(run, norm, scale, dtype):
    rows = scale * torch.tensor([[3.0, 4.0]], dtype=dtype)
    found = run("libragrad", bench.Problem(lambda x: norm(x).sum(1), rows), None)
    assert found.values[0].tolist() == pytest.approx([3 / 12.5**0.5, 4 / 12.5**0.5], rel=0.01)


def test_it_covers_group_norm_and_writes_to_a_linear_layers_result(run):
    torch.manual_seed(0)
    norm = nn.GroupNorm(2, 4)
    nn.init.normal_(norm.bias)
    layers = norm, nn.Linear(5, 3), nn.SiLU(inplace=True), nn.RMSNorm(3), nn.Flatten()
    problem = bench.Problem(nn.Sequential(*layers), torch.randn(3, 4, 5))
    found = run("libragrad", problem)
    torch.testing.assert_close(found.values.sum((1, 2)) + found.base_value, outputs(problem))


@pytest.mark.parametrize(
    "ending", [torch.sin, lambda x: x.softmax(1), torch.exp, lambda x: torch.div(1, x)]
)
def test_an_operation_without_a_rule_is_a_skip(build, run, ending):
    problem = build("ViT")
    with pytest.raises(bench.Skip, match="misses the output"):
        run("libragrad", replace(problem, model=lambda x: ending(problem.model(x))))


def test_tokens_that_are_no_feature_go_to_the_base_value(build, run):
    problem = build("DistilBert")
    tokens = run("libragrad", problem).values.sum(2)
    found = run("libragrad", replace(problem, groups=torch.tensor([-1, 0, 0, 1, 1, 1])[:, None]))
    torch.testing.assert_close(found.values[:, 0], tokens[:, 1:3].sum(1))
    torch.testing.assert_close(found.values.sum(1) + found.base_value, outputs(problem))
