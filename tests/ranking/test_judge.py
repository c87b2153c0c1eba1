"""The score that decides, and what a verdict on a user's model says beside it."""

import itertools

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.ensemble import HistGradientBoostingRegressor

import bench
from bench.core import coalitions
from bench.shapley import enumeration

WEIGHTS = torch.linspace(-2, 3, 8, dtype=torch.float64)
ROWS = torch.randn(400, 8, generator=bench.generator("judge"), dtype=torch.float64)


@pytest.fixture
def run(tmp_path):
    numbers = itertools.count()

    def run(model, data, methods=None, **options):
        how = {"out": tmp_path / f"run{next(numbers)}", "jobs": 0, "quiet": True}
        return bench.run(methods=methods, model=model, data=data, **how | options)

    return run


def scores_of(results, metric="faithfulness"):
    return results.leaderboard().set_index("method")[metric]


def test_shapley_values_score_1_where_features_interact_in_pairs_and_a_constant_0(run):
    def pairwise(x):
        return x[:, :7] @ WEIGHTS[:7] + 3 * x[:, 0] * x[:, 1]

    bench.method("constant")(lambda problem: torch.full_like(problem.inputs, 0.1))
    methods = "shapley-exact,perturbation,constant"
    found = scores_of(run(pairwise, ROWS[:, :7], methods, baseline="zero", rows=100))
    assert (found["shapley-exact"], found["constant"]) == (pytest.approx(1), 0)
    assert abs(found["random"]) < 0.1 and 0.8 < found["perturbation"] < 0.99


def test_it_approaches_the_correlation_over_all_halves(run):
    def model(x):
        return torch.tanh(x @ WEIGHTS)

    rows = ROWS[:4]
    halves = torch.tensor(
        [[at in half for at in range(8)] for half in itertools.combinations(range(8), 4)]
    )
    gaps = model(rows[:, None] * halves) - model(rows[:, None] * ~halves)
    claimed = (rows * WEIGHTS) @ (2 * halves.double() - 1).T
    own = torch.stack([claimed.std(1), rows @ WEIGHTS / 8**0.5], 1)
    true = torch.stack([gaps.std(1), model(rows) / 8**0.5], 1)
    expected = (torch.cosine_similarity(claimed, gaps) * torch.cosine_similarity(own, true)).mean()
    bench.method("slopes")(lambda problem: problem.inputs * WEIGHTS)
    results = run(model, rows, "slopes", metrics="faithfulness[pairs=4000]", baseline="zero")
    assert scores_of(results, "faithfulness[pairs=4000]")["slopes"] == pytest.approx(
        float(expected), abs=0.01
    )


@pytest.mark.parametrize("features", [2, 3, 4])
def test_on_few_features_exact_values_beat_perturbation_and_shifted_ones(run, features):
    @bench.method("shifted", takes="features")
    def shifted(problem):
        return enumeration.exact(problem) + 1

    def model(x):
        return x @ WEIGHTS[:features] + 3 * x[:, 0] * x[:, 1]

    methods = "shapley-exact,perturbation,shifted"
    verdict = run(model, ROWS[:, :features], methods, baseline="zero").boards[0].verdict
    assert (verdict.state, verdict.use) == ("settled", "shapley-exact")


def test_one_feature_gets_a_plain_answer_after_20_rows(run):
    results = run(lambda x: x[:, 0].exp(), ROWS[:, :1], "perturbation")
    assert "Any method that adds up will do" in results.boards[0].verdict.text
    assert results.boards[0].scored_rows("perturbation") == 20


def test_a_method_with_more_noise_never_ranks_above_itself_with_less(run):
    @bench.method("noisy", takes="features")
    def noisy(problem, *, noise: float = 0.0):
        draws = torch.randn(problem.inputs.shape, generator=problem.generator)
        return coalitions.drops(problem) + noise * draws

    levels = [0.05, 0.2, 0.5, 1.0, 3.0]
    for seed in range(3):
        results = run(
            lambda x: x @ WEIGHTS + x[:, 0] * x[:, 1],
            ROWS,
            f"noisy[noise={levels}]",
            seed=seed,
            metrics="faithfulness",
        )
        assert results.boards[0].methods == [f"noisy[noise={level}]" for level in levels]


def test_the_judge_draws_its_own_rows_so_the_methods_16_gain_nothing(run):
    @bench.method("exact", takes="features")
    def exact(problem, *, whole: bool = False):
        reference = problem.population if whole else problem.reference[0]
        values = (problem.inputs.exp() - reference.exp().mean(0)) * WEIGHTS
        return bench.Attribution(values, on_population=whole)

    def model(x):
        return x.exp() @ WEIGHTS

    options = {"methods": "exact[whole=[true,false]]", "metrics": "faithfulness[pairs=200]"}
    results = run(model, ROWS, rows=200, save_attributions=True, **options)
    assert results.boards[0].decider.better_than("exact") == ["exact[whole=true]"]
    saved = map(
        safetensors.torch.load_file, results.folders[0].glob("attributions/*exact*.safetensors")
    )
    assert {len(tensors["model/background"]) for tensors in saved} == {16, 400}
    # A named baseline is the judge's too.
    named = run(model, ROWS, "exact", baseline="sample:5", rows=20, metrics="faithfulness")
    assert scores_of(named)["exact"] == pytest.approx(1)


def test_on_boosted_trees_the_pick_is_treeshap_and_a_cheaper_method_has_its_own_figure(run):
    rows = ROWS.numpy()
    labels = rows @ WEIGHTS.numpy() + rows[:, 0] * rows[:, 7]
    trees = HistGradientBoostingRegressor(max_iter=20, max_depth=3).fit(rows, labels)
    verdict = run(trees, rows).boards[0].verdict
    assert (verdict.use, verdict.is_firm) == ("treeshap", True)
    assert "Its top three reasons are right on 100% of" in verdict.text

    results = run(trees, rows, "shapley-exact,perturbation", rows=60, save_attributions=True)
    verdict = results.boards[0].verdict
    assert (verdict.use, verdict.cheaper) == ("shapley-exact", "perturbation")
    for method, words in zip(
        (verdict.use, verdict.cheaper), verdict.text.split("Cheaper"), strict=True
    ):
        (file,) = results.folders[0].glob(f"attributions/*{method}*.safetensors")
        saved = {k.partition("/")[2]: v for k, v in safetensors.torch.load_file(file).items()}
        true = bench.Explainer(trees, rows)(rows[saved["rows"]]).values
        tops = (np.sort(abs(v).argsort(1)[:, -3:]) for v in (true, saved["attributions"].numpy()))
        right = np.equal(*tops).all(1).mean()
        assert 0.3 < right < 1
        assert f"Its top three reasons are right on {right:.0%} of the rows" in words
        assert ("do not add up" in words) == (method == "perturbation")


IMAGES = torch.rand(20, 1, 1, 1, generator=bench.generator("levels")).expand(20, 3, 42, 42)


@pytest.mark.parametrize("blur_agrees", [True, False])
def test_the_verdict_says_whether_the_pick_holds_under_a_second_removal(run, blur_agrees):
    """Blur removes only what a patch has over its surroundings, and grey removes its level too."""
    detail = torch.randn(20, 3, 7, 7, generator=bench.generator("detail"))
    detail = detail.repeat_interleave(6, 2).repeat_interleave(6, 3)
    checks = (-1.0) ** (torch.arange(42)[:, None] + torch.arange(42))
    seen = []

    def model(images):
        return (images * checks).sum((1, 2, 3)) + (not blur_agrees) * 5 * levels(images).sum(1)

    def levels(images):
        return torch.nn.functional.avg_pool2d(images.sum(1), 6).flatten(1) * torch.linspace(
            -40, 40, 49
        )

    @bench.method("detail", takes="features")
    def of_detail(problem, *, share: float = 1.0):
        seen.append(problem.baseline.abs().max())
        values = problem.by_feature(problem.inputs * checks)
        return values + (1 - share) * values.roll(1, 1)

    data = 1 + IMAGES + detail * checks
    methods = "perturbation,detail[share=0.3]" if blur_agrees else "perturbation,detail"
    results = run(model, data, methods, baseline="zero")
    verdict = results.boards[0].verdict
    assert (verdict.use, max(seen)) == ("perturbation", 0)
    assert ("The pick holds" if blur_agrees else "The pick does not hold") in verdict.text
    assert "the second removal is each image itself, blurred" in " ".join(results.text().split())


@pytest.mark.parametrize("bonus", [0, 9])
def test_a_reference_that_scores_above_the_rows_is_named(run, bonus):
    def model(texts):
        return np.array([text.count("good") + bonus * (not text.strip()) for text in texts], float)

    texts = [f"a good film {'so ' * n}good" for n in range(6)]
    text = run(model, texts, "perturbation").boards[0].verdict.text
    assert ("The reference may make no sense" in text) == bool(bonus)
