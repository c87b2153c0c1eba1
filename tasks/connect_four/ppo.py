"""PPO self-play with hidden colours.

Three things from the rules help it:

- Sound moves. A second loss is minus the log of the policy's mass on the moves that a four-ply
  search of the whole board finds no fault with.
- Line detectors. 28 of the first layer's 48 filters start as detectors of three in a line.
- Mirror symmetry. The weights are tied, so that a mirrored board gives the mirrored move.

Muon steps the hidden weights and Adam the rest, at a rate that falls linearly to 0. The random
moves that open a game are kept out of the loss.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .game import OCCUPIED, OPPONENT, OWN, Boards, hide_at_random, pick
from .network import build, heads, mirrored
from .tactics import sound_moves


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a training's result."""

    hide: float  # the largest share of colours hidden on a turn
    updates: int
    seed: int
    bfloat16: bool
    games: int = 512  # played in lock step
    moves: int = 8  # in each game, between updates
    opening: int = 8  # the most random moves at the start of a game
    minibatch: int = 512
    learning_rate: float = 8e-3
    weight_decay: float = 0.02
    discount: float = 0.95
    gae_lambda: float = 0.6
    clip: float = 0.2
    entropy_weight: float = 0.06
    value_weight: float = 1.0
    tactics_weight: float = 1.0


@dataclass(frozen=True)
class Experience:
    """Moves to learn from, one a row."""

    seen: Tensor
    move: Tensor
    log_probability: Tensor
    advantage: Tensor
    outcome: Tensor
    sound: Tensor


class Trainer:
    """A network, its optimisers and the games in progress. The games always stay on the CPU."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device = recipe, device
        self.generator = torch.Generator().manual_seed(recipe.seed)
        self.network = build()
        _initialise(self.network, self.generator)
        self.network.to(device)
        self.parameters = list(self.network.parameters())
        # Muon takes matrices only, so the optimisers step views that share the parameters' memory.
        self.views = [p.detach().flatten(1) if p.ndim > 1 else p.detach() for p in self.parameters]
        hidden = self.views[:-2:2]
        rest = self.views[1:-2:2] + self.views[-2:]
        self.optimisers = [
            torch.optim.Muon(
                hidden,
                weight_decay=recipe.weight_decay,
                momentum=0.9,
                adjust_lr_fn="match_rms_adamw",
            ),
            torch.optim.Adam(rest),
        ]
        self.updates = 0
        self.boards = Boards.empty(recipe.games)
        self.opening = self._opening_lengths()

    def update(self) -> float:
        """Play on in every game and learn from it. Returns the share of sound moves played."""
        recipe = self.recipe
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = recipe.learning_rate * (1 - self.updates / recipe.updates)
        experience = self._play()
        order = torch.randperm(len(experience.move), generator=self.generator)
        for rows in order.tensor_split(max(1, len(order) // recipe.minibatch)):
            batch = Experience(*(t[rows].to(self.device) for t in vars(experience).values()))
            self._step(self._loss(batch))
        self.updates += 1
        return float(experience.sound.gather(1, experience.move[:, None]).float().mean())

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs, beside the network's weights, to carry on exactly."""
        state = {
            "updates": torch.tensor(self.updates),
            "generator": self.generator.get_state(),
            "own": self.boards.own,
            "opponent": self.boards.opponent,
            "opening": self.opening,
        }
        for number, optimiser in enumerate(self.optimisers):
            for index, slots in optimiser.state_dict()["state"].items():
                state |= {f"optimiser.{number}.{index}.{k}": v for k, v in slots.items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.updates = int(state["updates"])
        self.generator.set_state(state["generator"])
        self.boards = Boards(state["own"], state["opponent"])
        self.opening = state["opening"]
        for number, optimiser in enumerate(self.optimisers):
            slots: dict[int, dict[str, Tensor]] = {}
            for name, tensor in state.items():
                if name.startswith(f"optimiser.{number}."):
                    index, slot = name.split(".")[2:]
                    slots.setdefault(int(index), {})[slot] = tensor
            optimiser.load_state_dict(optimiser.state_dict() | {"state": slots})

    def _opening_lengths(self) -> Tensor:
        recipe = self.recipe
        return torch.randint(recipe.opening + 1, (recipe.games,), generator=self.generator)

    def _evaluate(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        seen = seen.to(self.device, memory_format=torch.channels_last)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.recipe.bfloat16):
            outputs = self.network(seen)
        return heads(outputs.float(), seen)

    @torch.no_grad()
    def _play(self) -> Experience:
        recipe, steps, positions = self.recipe, [], []
        for _ in range(recipe.moves):
            boards = self.boards
            whole = boards.observe()
            seen = hide_at_random(whole, recipe.hide, self.generator)
            logits, value = (t.cpu() for t in self._evaluate(seen))
            if recipe.hide:
                # Judged on the whole board, a move's advantage is free of the hiding's noise.
                value = self._evaluate(whole)[1].cpu()
            log_policy = logits.log_softmax(1)
            chosen = self.opening <= 0
            move = torch.multinomial(log_policy.exp(), 1, generator=self.generator)[:, 0]
            move = torch.where(chosen, move, pick(boards.legal, self.generator))
            after = boards.play(move)
            won, over = after.lost, after.over
            self.boards = Boards(after.own * ~over, after.opponent * ~over)
            self.opening = torch.where(over, self._opening_lengths(), self.opening - 1)
            positions.append(boards)
            log_probability = log_policy.gather(1, move[:, None])[:, 0]
            steps.append((seen, move, log_probability, value, won, over, chosen))

        seen, move, log_probability, value, won, over, chosen = (
            torch.stack(column) for column in zip(*steps, strict=True)
        )
        last = self._evaluate(self.boards.observe())[1].cpu()
        advantage = advantages(value, last, won, over, recipe.discount, recipe.gae_lambda)
        gain = advantage[chosen]
        return Experience(
            seen[chosen],
            move[chosen],
            log_probability[chosen],
            (gain - gain.mean()) / (gain.std() + 1e-8),
            gain + value[chosen],
            sound_moves(Boards.join(positions)[chosen.flatten()]),
        )

    def _loss(self, batch: Experience) -> Tensor:
        recipe = self.recipe
        logits, value = self._evaluate(batch.seen)
        log_policy = logits.log_softmax(1)
        ratio = (log_policy.gather(1, batch.move[:, None])[:, 0] - batch.log_probability).exp()
        clipped = ratio.clamp(1 - recipe.clip, 1 + recipe.clip)
        surrogate = torch.minimum(ratio * batch.advantage, clipped * batch.advantage)
        entropy = -(log_policy.exp() * log_policy).sum(1)
        log_sound = log_policy.masked_fill(~batch.sound, -1e4).logsumexp(1)
        return (
            recipe.value_weight * (value - batch.outcome).square()
            - surrogate
            - recipe.entropy_weight * entropy
            - recipe.tactics_weight * log_sound
        ).mean()

    def _step(self, loss: Tensor) -> None:
        gradients = list(torch.autograd.grad(loss, self.parameters))
        for view, gradient, image in zip(self.views, gradients, mirrored(gradients), strict=True):
            view.grad = (gradient + image).reshape(view.shape) / 2
        nn.utils.clip_grad_norm_(self.views, 1.0)
        for optimiser in self.optimisers:
            optimiser.step()
        _symmetrise(self.network)  # or Muon's rounding would drift away from the symmetry


def advantages(
    value: Tensor, last: Tensor, won: Tensor, over: Tensor, discount: float, gae_lambda: float
) -> Tensor:
    """Generalised advantage estimates ``(moves, games)`` for two players who move in turn.

    The next position belongs to the opponent, so its value and its advantage change sign.
    """
    advantage = torch.zeros_like(value)
    following = last
    for step in reversed(range(len(value))):
        outcome = won[step].float() - discount * following * ~over[step]
        advantage[step] = outcome - value[step]
        following = value[step] + gae_lambda * advantage[step]
    return advantage


@torch.no_grad()
def _symmetrise(network: nn.Module) -> None:
    parameters: list[Tensor] = list(network.parameters())
    for parameter, image in zip(parameters, mirrored(parameters), strict=True):
        parameter.add_(image).div_(2)


@torch.no_grad()
def _initialise(network: nn.Module, generator: torch.Generator) -> None:
    *hidden, output, output_bias = network.parameters()
    for weight, bias in zip(hidden[::2], hidden[1::2], strict=True):
        # He's scale times √2, since averaging with the mirror image halves the variance.
        weight.normal_(0, 2 / weight[0].numel() ** 0.5, generator=generator)
        bias.zero_()
    output.normal_(0, 0.01, generator=generator)
    output_bias.zero_()
    _symmetrise(network)
    weight, bias = hidden[:2]
    lines = _line_detectors()
    weight[: len(lines)], weight[-len(lines) :] = lines, lines.flip(0, 3)
    bias[: len(lines)] = bias[-len(lines) :] = -1.5


def _line_detectors() -> Tensor:
    """7 × 7 filters for three stones of one colour in line with an empty centre.

    With their mirror images they cover every way to complete a line, which a random start takes
    millions of moves to find.
    """
    lines = [(1, 0, -3), (0, 1, -3), (0, 1, -2), *((1, 1, first) for first in range(-3, 1))]
    filters = torch.zeros(2, len(lines), 3, 7, 7)
    for index, (up, right, first) in enumerate(lines):
        along = torch.arange(first, first + 4)
        for colour in (OWN, OPPONENT):
            filters[colour, index, colour, 3 + up * along, 3 + right * along] = 1
    filters[:, :, OCCUPIED, 3, 3] = -2.5
    return filters.flatten(0, 1)
