"""Trained agents and their references, made once and then read from the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import bench
from bench.core.seeding import stream

from .allocators import Allocator
from .config import Config
from .contexts import Contexts
from .numerics import Array
from .reference import distortions
from .shading import Fixed, Policy, Rule, Search

if TYPE_CHECKING:
    from .simulator import Agent

_RULES: dict[str, Callable[[Array], Rule]] = {"Fixed": Fixed, "Search": Search, "Policy": Policy}
_TRAINING_SOURCES = (
    "allocators bidders contexts log numerics objectives shading simulator trained".split()  # noqa: SIM905
)
_FACT_ROWS = 10_000


@dataclass(frozen=True)
class Trained:
    """An agent at the end of its training."""

    name: str
    truth: Allocator
    allocator: Allocator
    rule: Rule
    shown: Array
    """How often each ad won during training."""
    utility: Array
    """Net utility in each iteration."""
    facts: dict[str, float]


def agents(config: Config) -> list[Trained]:
    """The agents at the end of the config's one run."""
    stored = _cached("auction-agents", config, [], lambda: _train(config), _TRAINING_SOURCES)
    parts: dict[str, dict[str, Array]] = {}
    for key, array in stored.items():
        index, _, part = key.partition("/")
        parts.setdefault(index, {})[part] = array
    return [_unpack(name, parts[str(index)]) for index, (name, _) in enumerate(config.roster())]


def references(config: Config, trained: list[Trained], *, rows: int, factor: float) -> list[Array]:
    """Two independent draws of each agent's perturbation reference, (2, features)."""

    def draw(index: int, agent: Trained, again: int) -> Array:
        rng = generator("reference", config.random_seed, index, again)
        return distortions(
            agent.allocator, agent.rule, contexts_of(config), rng, rows=rows, factor=factor
        )

    def build() -> dict[str, Array]:
        with threadpool_limits(1):
            return {
                str(index): np.stack([draw(index, agent, again) for again in range(2)])
                for index, agent in enumerate(trained)
            }

    sources = [*_TRAINING_SOURCES, "reference"]
    stored = _cached("auction-reference", config, [rows, float(factor)], build, sources)
    return [stored[str(index)] for index in range(len(trained))]


def contexts_of(config: Config) -> Contexts:
    return Contexts(config.context, config.embedding_var)


def generator(*parts: Any) -> np.random.Generator:
    """A NumPy generator for the stream that `parts` name."""
    return np.random.Generator(np.random.SFC64(stream(*parts)))


def _cached(
    name: str, config: Config, more: Any, build: Callable[[], dict[str, Array]], sources: list[str]
) -> dict[str, Array]:
    tensors = bench.cached(
        name,
        [repr(config), more],
        lambda: {key: torch.tensor(array) for key, array in build().items()},
        sources=[Path(__file__).with_name(f"{source}.py") for source in sources],
    )
    return {key: tensor.numpy() for key, tensor in tensors.items()}


def _train(config: Config) -> dict[str, Array]:
    from .simulator import iterations  # SciPy, which a warm cache never needs

    utility = []
    for last in iterations(config):
        utility.append([score["net_utility"] for score in last.scores])
    stored: dict[str, Array] = {}
    for index, (agent, score) in enumerate(zip(last.agents, last.scores, strict=True)):
        facts = {name: score[name] for name in ("net_utility", "ctr_rmse")} | _noise(config, agent)
        parts = _pack(agent) | {"utility": np.array(utility)[:, index]}
        parts |= {f"fact {rank} {name}": np.array(facts[name]) for rank, name in enumerate(facts)}
        stored |= {f"{index}/{part}": array for part, array in parts.items()}
    return stored


def _noise(config: Config, agent: "Agent") -> dict[str, float]:
    """How random the agent still is, on fresh contexts (tables 3.1 and 3.2 of the thesis)."""
    rng, allocator = generator("facts", config.random_seed, agent.name), agent.allocator
    x = contexts_of(config).draw(rng, allocator.features, _FACT_ROWS)
    ad, ctr = allocator.choose(x, rng)
    _, deviation = agent.bidder.rule.moments(ctr, allocator.values.astype(np.float32)[ad])
    return {
        "thompson_changes": float(np.mean(ad != allocator.pick(allocator.logits(x)))),
        "policy_deviation": float(deviation.mean()),
    }


def _pack(agent: "Agent") -> dict[str, Array]:
    allocator, rule = agent.allocator, agent.bidder.rule
    parts = {
        "values": allocator.values,
        "truth": agent.truth.weights,
        "weights": allocator.weights,
        "thompson": np.array(allocator.thompson),
        "shown": agent.shown,
        type(rule).__name__: rule.parameters,
    }
    return parts if allocator.precision is None else parts | {"precision": allocator.precision}


def _unpack(name: str, parts: dict[str, Array]) -> Trained:
    (rule,) = (kind(parts[key]) for key, kind in _RULES.items() if key in parts)
    values = parts["values"]
    return Trained(
        name,
        Allocator(values, parts["truth"]),
        Allocator(values, parts["weights"], parts.get("precision"), bool(parts["thompson"])),
        rule,
        parts["shown"],
        parts["utility"],
        {key.split()[2]: float(parts[key]) for key in sorted(parts) if key.startswith("fact ")},
    )
