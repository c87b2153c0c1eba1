"""A position as a problem to explain, and a method's answer as a ranking of its stones."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from bench.core import ties
from bench.core.declarations import Returns
from bench.core.figures import Figure
from bench.core.problem import Model, Problem

from .game import COLUMNS, OCCUPIED, OPPONENT, OWN, ROWS, reveal, show
from .network import VALUE, best_moves, heads

Explained = Literal["logit", "policy", "value"]
BACKGROUND = 10  # partial hidings of each board
BOARDS, PICTURED = "connect-four-boards", 3  # a figure's name, and how many positions it shows


class Policy(nn.Module):
    """The probability of each move."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.softmax = nn.Softmax(1)

    def forward(self, seen: Tensor) -> Tensor:
        return self.softmax(heads(self.network(seen), seen)[0])


def explained_model(network: nn.Module, output: Explained) -> nn.Module:
    """The model whose outputs `targets` picks from."""
    if output == "logit":
        return network
    return (Policy(network) if output == "policy" else nn.Sequential(network, nn.Tanh())).eval()


def targets(network: nn.Module, seen: Tensor, output: Explained) -> Tensor:
    """The output to explain on each whole board: its best move's, or the value."""
    return torch.full((len(seen),), VALUE) if output == "value" else best_moves(network, seen)


def problem(model: Model, seen: Tensor, generator: torch.Generator) -> Problem:
    """The baseline hides every colour, so each stone differs from it in exactly one input.

    The background holds partial hidings of the same board: other boards would take a method off
    the data that the agent knows.
    """
    count = len(seen) * BACKGROUND
    chance = torch.rand(count, 1, 1, generator=generator)
    shown = torch.rand(count, ROWS, COLUMNS, generator=generator).lt_(chance)
    background = show(seen.repeat_interleave(BACKGROUND, 0), shown)
    baseline = show(seen, torch.zeros(1, ROWS, COLUMNS))
    return Problem(model, seen, baseline, background.unflatten(0, (-1, BACKGROUND)))


def saliency(values: Tensor, seen: Tensor, returns: Returns) -> Tensor:
    """``(boards, 6, 7)``: how much each stone's colour speaks for the explained output."""
    if returns == "contributions":
        return values[:, :OCCUPIED].sum(1) * seen[:, OCCUPIED]
    # Revealing a colour raises one input from 0 to 1. Only that input's slope or weight counts.
    return (values * seen)[:, :OCCUPIED].sum(1)


def stones_shown(stones: Tensor, share: float) -> Tensor:
    """⌈share · stones⌉. The margin is for products such as 0.28 × 25, a hair over 7."""
    return (stones.double() * share - 1e-9).ceil()


def reveal_best(seen: Tensor, scores: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Keep the colours of the highest-scoring `share` of the stones. Chance settles ties."""
    place = ties.positions(scores.flatten(1))[0].view_as(scores)
    order = torch.rand(scores.shape, generator=generator) / 2 - place
    return reveal(seen, order, stones_shown(seen[:, OCCUPIED].sum((1, 2)), share))


def board_figure(method: str, seen: Tensor, scores: Tensor, moves: Tensor, line: Tensor) -> Figure:
    """One method's `scores` on a few boards, with the stones of each winning `line` ringed."""

    def top_first(grid: Tensor) -> Any:
        return grid.flip(0).tolist()

    records = [
        {
            "row": f"position {index + 1}",
            "column": method,
            "dots": top_first((board[OWN] - board[OPPONENT]).int()),
            "values": top_first(scores[index].double().round(decimals=6)),
            "rings": top_first(line[index]),
            "arrow": int(moves[index]),
        }
        for index, board in enumerate(seen)
    ]
    return Figure(
        BOARDS,
        "Which colours matter for a winning move",
        "tiles",
        records,
        caption="The move completes a line with the three ringed stones. Black stones are the "
        "mover's, and the triangle is the move.",
    )
