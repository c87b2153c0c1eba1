from dataclasses import replace

import pytest
import torch

import bench

ON_TOKENS = ["attention-rollout", "libragrad"]


def same(found, expected):
    assert expected.any()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize("spec", ["gradcam[relu=false]", "rise[budget=12]", *ON_TOKENS])
def test_an_image_gets_the_same_alone_and_in_any_batch(build, run, spec):
    problem = build("ViT", "sdpa")
    whole = run(spec, problem).values
    same(run(spec, replace(problem, batch=2)).values, whole)
    same(run(spec, problem.take(slice(1, 2)), torch.tensor([1])).values, whole[1:2])


@pytest.mark.parametrize("spec", ON_TOKENS)
@pytest.mark.parametrize("name", ["DistilBert", "GPT2"])
def test_a_text_gets_the_same_alone_and_padded(build, run, spec, name):
    problem = build(name, "sdpa")
    padded = run(spec, problem).values[1]
    model = bench.WithArguments(problem.adapter, attention_mask=torch.ones(1, 4).long())
    alone = run(spec, bench.Problem(model, problem.inputs[1:2, :4]), torch.tensor([1])).values[0]
    same(padded[:4], alone)
    assert not padded[4:].any()


@pytest.mark.parametrize("spec", ["gradcam[relu=false]", *ON_TOKENS])
def test_tokens_may_come_before_rows_even_where_they_are_as_many(torch_vit, run, spec):
    same(run(spec, torch_vit(False)).values, run(spec, torch_vit(True)).values)
