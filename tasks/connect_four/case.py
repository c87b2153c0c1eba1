"""The task's one case: an early position and the winning one, from each of many games."""

from dataclasses import replace

import torch
from torch import Tensor

from bench.core.case import Case, Reference, ShapleyPlan
from bench.core.figures import Figure
from bench.core.seeding import generator
from bench.shapley.reference import reference

from . import masking, positions, weights
from .game import OWN, SHAPE, Boards

BLOCKS = 20


def build(seed: int, agent: str, output: masking.Explained, games: int) -> Case:
    """Rows ``0 .. games − 1`` are the winning positions; the early ones follow."""
    network = weights.frozen(agent)
    draws = generator("rows", "connect-four", seed)
    sample = positions.sample(network, games, draws)
    seen = Boards.join([sample.final, sample.early]).observe()
    problem = masking.problem(masking.explained_model(network, output), seen, draws)
    winning = torch.arange(games)
    line = sample.line
    mask = torch.zeros(games, *SHAPE, dtype=torch.bool)
    mask[:, OWN] = line

    def picture(method: str, values: Tensor) -> Figure:
        boards = seen[: masking.PICTURED]
        # Only the players are scored, and a stone has one, so every kind of answer reads alike.
        scores = masking.saliency(values[: masking.PICTURED], boards, "mask")
        return masking.board_figure(method, boards, scores, sample.moves, line)

    case = Case(
        "games",
        problem,
        targets=masking.targets(network, seen, output),
        blocks=(winning * min(BLOCKS, games) // games).repeat(2),
        notes=(
            f"Agent {agent}, output={output}, {games} games. Relevance is scored on each game's "
            "winning move; Shapley error and ordering on an early position.",
        ),
        players_only=True,
        shapley=ShapleyPlan(rows=winning + games),
        picture=picture,
    )
    shapley = reference(case)
    references = {
        "mask": Reference(mask, winning),
        "shapley": shapley,
        "importance": replace(shapley, values=shapley.values.abs()),
    }
    return replace(case, references=references)
