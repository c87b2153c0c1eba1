from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit

import bench
from bench.registry import specs
from bench.registry.entries import METHODS, METRICS, TASKS
from bench.running import suite
from bench.tasks.auction import simulator, trained
from bench.tasks.auction.contexts import Contexts
from bench.tasks.auction.reference import distortions
from bench.tasks.auction.setting import Setting
from bench.tasks.auction.shading import ceiling
from bench.tasks.auction.standin import BidModel

SMALL = "dim=5,iterations=5,rounds=2000"


def cases(spec, seed=0):
    return list(specs.resolve_one(TASKS, spec)(seed))


@pytest.fixture
def everyone(mixed, save):
    """A trained agent of every kind."""
    return trained.agents(Setting(config=str(save(mixed))).simulation(0))


@pytest.fixture
def contexts():
    return torch.randn(4000, 5, generator=torch.Generator().manual_seed(0))


def test_the_default_agents_are_in_profit_and_nearly_deterministic():
    for agent in trained.agents(Setting().simulation(0)):
        assert len(agent.utility) == 50
        assert agent.utility[-10:].min() > 0
        assert agent.facts["net_utility"] == agent.utility[-1]
        assert 0.01 < agent.facts["thompson_changes"] < 0.08
        # Rounding steers training, so the agents differ by processor: up to 0.0125 has been seen.
        assert 0.01 <= agent.facts["policy_deviation"] < 0.015


@pytest.mark.parametrize("baseline", ["true-mean", "empirical-mean"])
@pytest.mark.parametrize("method", ["deeplift", "ig"])
def test_deeplift_and_ig_match_the_closed_form_on_the_allocator(method, baseline):
    for case in cases(f"allocator[rows=200,ads=1,baseline={baseline}]"):
        problem, layer = case.problem, case.problem.model[0]
        weights, bias = layer.weight.detach().double()[0], layer.bias.item()
        z, z0 = (rows.double() @ weights + bias for rows in (problem.inputs, problem.baseline))
        slope = (z.sigmoid() - z0.sigmoid()) / (z - z0)
        expected = weights * (problem.inputs - problem.baseline) * slope[:, None]
        found = bench.explain(
            problem.model, problem.inputs, method=method, baseline=problem.baseline
        )
        torch.testing.assert_close(found.double(), expected, rtol=1e-3, atol=1e-5)


def test_the_five_core_methods_beat_random_on_both_tasks(tmp_path):
    methods = ["deeplift", "ig", "deepliftshap", "kernelshap[budget=64]", "perturbation"]
    tasks = "allocator[rows=50,ads=2],bidder[rows=100]"
    results = bench.run(tasks, methods, "spearman", jobs=0, quiet=True, out=tmp_path / "run")
    for board in results.boards:
        scores = board.decider.entries
        for name in methods:
            assert scores[name].mean - scores[name].half > scores["random"].mean + 0.4
            assert scores[name].circular or name in board.decider.above_control


def test_the_allocator_truth_weighs_each_feature_by_its_spread():
    setting = Setting(dim=5, iterations=5, rounds=2000, context="mixed")
    agent = trained.agents(setting.simulation(0))[0]
    found = cases(f"allocator[{SMALL},context=mixed,rows=100000,ads=2]")
    assert [case.unit for case in found] == [f"agent {n}" for n in (1, 1, 2, 2, 3, 3)]
    ad = agent.shown.argmax()
    assert found[0].name == f"agent 1, ad {ad}"
    spread = found[0].problem.inputs.abs().mean(0).numpy()
    truth = found[0].references["importance"]
    np.testing.assert_allclose(truth.values, abs(agent.truth.weights[ad, :4]) * spread, rtol=0.02)
    np.testing.assert_allclose(
        truth.yardstick, abs(agent.allocator.weights[ad, :4]) * spread, rtol=0.02
    )
    assert len(cases(f"allocator[{SMALL},context=mixed,ads=all]")) == 36


@pytest.mark.parametrize("relaxation", ["max", "softmax", "softmax-plain"])
def test_the_stand_in_bids_as_the_agent_does_without_its_noise(everyone, contexts, relaxation):
    for agent in everyone:
        greedy = replace(agent.allocator, thompson=False)
        ad, ctr = greedy.choose(contexts.numpy().T, None)
        value = greedy.values[ad]
        gamma = agent.rule.moments(ctr.astype(float), value)[0].clip(0, ceiling(agent.rule))
        model = BidModel(agent.allocator, agent.rule, relaxation)
        bids = model(contexts[:, : greedy.features]).detach()
        np.testing.assert_allclose(bids, value * ctr * gamma, atol=2e-5, err_msg=agent.name)


def test_the_sampled_target_draws_the_rules_own_noise(everyone):
    torch.manual_seed(0)
    for agent in everyone:
        x = np.full((agent.allocator.features, 1), 0.5, np.float32)
        ad, ctr = replace(agent.allocator, thompson=False).choose(x, None)
        value = agent.allocator.values[ad]
        mean, deviation = agent.rule.moments(ctr.astype(float), value)
        gamma = (
            np.random.default_rng(0).normal(mean, deviation, 20_000).clip(0, ceiling(agent.rule))
        )
        model = BidModel(agent.allocator, agent.rule, sampled=True)
        found = model(torch.tensor(x.T).repeat(20_000, 1)).detach().numpy() / (value * ctr)
        assert found.std() == pytest.approx(gamma.std(), rel=0.04, abs=1e-5), agent.name
        assert found.mean() == pytest.approx(gamma.mean(), abs=0.04 * gamma.std() + 1e-4)
    case = cases(f"bidder[{SMALL},reference_rows=1000,target=sampled]")[0]
    x = case.problem.inputs
    assert not torch.equal(case.problem.model(x), case.problem.model(x))
    assert torch.equal(case.noiseless(x), case.noiseless(x))


def test_only_the_softmax_passes_gradient_to_the_ads_not_chosen(everyone, contexts):
    agent = everyone[0]
    for relaxation, ads in [("max", 1), ("softmax", 3), ("softmax-plain", 3)]:
        model = BidModel(agent.allocator, agent.rule, relaxation)
        model(contexts[:1, :4]).backward()
        assert model.logits.bias.grad.count_nonzero() == ads


@pytest.mark.parametrize("factor", [0.0, 0.5])
def test_the_reference_matches_perturbing_the_agent_directly(everyone, factor):
    agent, rows, rng = everyone[0], 60_000, np.random.default_rng(0)
    # A wide posterior, so that leaving Thompson sampling out, or unpaired, would show.
    allocator = replace(agent.allocator, precision=np.full((3, 5), 0.5))
    drawn = rng.normal(allocator.weights, allocator.precision**-0.5, (rows, 3, 5))
    x = np.column_stack([rng.normal(size=(rows, 4)), np.ones(rows)])
    noise = rng.normal(size=rows)

    def bid(x):
        ad = (expit(np.einsum("raf,rf->ra", drawn, x)) * allocator.values).argmax(1)
        ctr, value = expit((allocator.weights[ad] * x).sum(1)), allocator.values[ad]
        mean, deviation = agent.rule.moments(ctr, value)
        return value * ctr * (mean + deviation * noise).clip(0, 1)

    expected = [abs(bid(x) - bid(x * (1 + (factor - 1) * one))).mean() for one in np.eye(5)[:4]]
    found = distortions(allocator, agent.rule, Contexts(), rng, rows=rows, factor=factor)
    np.testing.assert_allclose(found, expected, rtol=0.05)


def test_the_yardstick_is_a_second_draw_that_nearly_agrees():
    for case in cases("bidder"):
        reference = case.references["importance"]
        assert not torch.equal(reference.values, reference.yardstick)
        torch.testing.assert_close(reference.values, reference.yardstick, rtol=0.03, atol=0)


def test_both_tasks_share_one_training_and_rows_follow_the_seed(monkeypatch):
    first = cases(f"allocator[{SMALL}]")
    other = cases(f"allocator[{SMALL}]", seed=1)
    monkeypatch.setattr(simulator, "iterations", None)
    assert (
        cases(f"bidder[{SMALL},reference_rows=1000]")[0].facts == first[0].facts != other[0].facts
    )
    again = cases(f"allocator[{SMALL},baseline=empirical-mean]")[0].problem
    assert torch.equal(again.inputs, first[0].problem.inputs)
    assert not torch.equal(again.inputs, other[0].problem.inputs)
    torch.testing.assert_close(again.baseline[0], again.inputs.mean(0))


def test_training_curves_keep_each_seeds_agents_apart():
    *found, figure = cases(f"bidder[{SMALL},reference_rows=1000,curves=true]", seed=1)
    assert {record["panel"] for record in figure.records} == {"seed 1"}
    last = {record["series"]: record["y"] for record in figure.records if record["x"] == 4}
    assert last == {case.name: case.facts["net_utility"] for case in found}


def test_an_edited_config_trains_again(data, save):
    spec = f"allocator[config='{save(data)}']"
    before = cases(spec)[0].facts
    save(data | {"num_iter": 3})
    assert cases(spec)[0].facts != before


def test_both_tasks_run_on_every_kind_of_agent(mixed, save, tmp_path):
    options = f"config='{save(mixed)}',rows=200"
    tasks = [f"allocator[{options},ads=1]", f"bidder[{options},reference_rows=5000]"]
    frame = bench.run(tasks, ["ig"], metrics=["spearman"], seeds=1, out=tmp_path / "run").frame
    scores = frame.query("metric == 'spearman' and method == 'ig'").groupby("task")
    assert scores.unit.nunique().tolist() == [9, 9]
    assert scores.value.mean().min() > 0.5


def test_an_agent_that_a_task_cannot_use_is_skipped_with_the_reason(data, save):
    (rival,) = data["agents"]
    mute = {"type": "EmpiricalShadedBidder", "kwargs": {"gamma_sigma": 1e-4, "init_gamma": 0}}
    rival["bidder"] = {"type": "TruthfulBidder"}
    data["agents"].append(rival | {"name": "mute", "num_copies": None, "bidder": mute})
    *others, skip = cases(f"allocator[config='{save(data | {'num_participants_per_round': 4})}']")
    assert all(isinstance(case, bench.Case) for case in others)
    assert isinstance(skip, bench.Skip)
    assert "mute never won" in str(skip)
    assert "one feature" in str(cases("allocator[dim=2,hidden=0.5,iterations=1]")[0])
    assert "changes the bid" in str(cases(f"bidder[{SMALL},reference_rows=100,factor=1]")[0])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("bidder[config=absent.json]", "cannot read absent.json"),
        ("bidder[dim=5,config=any.json]", "dim cannot be set beside config"),
        ("bidder[rounds=1000000000]", "rounds_per_iter"),
        ("allocator[ads=0]", "ads"),
    ],
)
def test_bad_options_are_refused_before_any_work(spec, message):
    with pytest.raises(bench.UsageError, match=message):
        specs.resolve(TASKS, spec)


def test_the_thesis_suite_holds_every_part_and_names_only_what_exists():
    whole = suite.load("thesis")
    parts = [name for name in suite.builtin() if name.startswith("thesis-")]
    assert len(parts) == 7
    assert {grid for name in parts for grid in suite.load(name)} == set(whole)
    for grid in whole:
        assert specs.resolve(TASKS, grid.tasks)
        assert specs.resolve(METHODS, grid.methods)
        assert specs.resolve(METRICS, grid.metrics)
