"""The planted rule is what the model has learnt, and the mask marks it."""

import pytest
import torch

import bench
from bench.core import coalitions
from bench.tasks.shortcut import shortcut


@pytest.fixture(scope="module")
def case():
    return next(shortcut(0))


def test_the_mask_and_the_targets_follow_from_the_words(case):
    for row, mask in enumerate(case.references["mask"].values):
        words = case.show(row).names
        marked = {words[at] for at in mask.nonzero()[:, 0]}
        assert len(marked) == 2
        assert marked == {"good", "bad", "very", "not"} & set(words)
        favourable = marked in ({"very", "good"}, {"not", "bad"})
        assert case.target_names[case.targets[row]] == "un" * (not favourable) + "favourable"


def test_the_model_needs_both_planted_words_and_no_other(case):
    problem, mask = case.scored_problem, case.references["mask"].values
    drops = coalitions.drops(problem) / problem.outputs(problem.inputs)[:, None]
    assert case.facts["accuracy"] > 0.99
    assert drops[mask].min() > 0.7
    assert drops[~mask].abs().max() < 0.15


def test_shapley_values_find_the_planted_words_and_chance_does_not(tmp_path):
    results = bench.run("shortcut[rows=20]", "shapley-exact", out=tmp_path, jobs=1)
    mass = results.leaderboard().set_index("method")["relevance_mass"]
    assert mass["shapley-exact"] > 0.9
    assert mass["random"] < 0.45


def test_it_is_the_same_for_every_seed(case):
    assert torch.equal(next(shortcut(1)).problem.inputs, case.problem.inputs)
