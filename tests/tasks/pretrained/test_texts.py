"""The planted evidence, and the real models where the hub answers."""

import pytest

import bench
from bench.core import coalitions
from bench.subjects.text import words
from bench.tasks.pretrained import sentences, texts


def marked(example):
    spans = words.spans(example.text)
    return example.text[spans[example.evidence[0]][0] : spans[example.evidence[-1]][1]]


def test_the_evidence_is_the_sentence_that_takes_a_side_or_the_repeated_word():
    sides = [side for _, *both in sentences.REVIEWS for side in both]
    assert [marked(one) for one in texts.reviews()] == sides
    assert all(marked(one) == one.answer for one in texts.prompts())


@pytest.mark.parametrize("task", [texts.sentiment, texts.next_token])
def test_the_real_model_relies_on_the_planted_words(task):
    try:
        case = next(task(0, rows=4))
    except bench.UsageError as error:
        if "cannot load" not in str(error):
            raise
        pytest.skip(str(error))
    mask = case.references["mask"].values[:, None]
    with_only, without = (coalitions.values(case.scored_problem, part) for part in (mask, ~mask))
    whole = case.scored_problem.outputs(case.problem.inputs)[:, None]
    assert (whole - without > 2).all()
    assert task is texts.next_token or (with_only > 2).all()
