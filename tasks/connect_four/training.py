"""A training run from start to finish: progress, checkpoints and resuming."""

import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch

from bench.errors import UsageError, describe
from bench.running.progress import progress

from . import weights
from .ppo import Recipe, Trainer

CHECKPOINT_SECONDS = 20.0


def run(recipe: Recipe, out: Path, device: str, resume: bool) -> None:
    """Train into `out`. Until it is done, a checkpoint lies beside it."""
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    if out.exists():
        raise UsageError(f"{out} exists already; choose another --out")
    if checkpoint.exists() and not resume:
        raise UsageError(f"{checkpoint} holds an unfinished training; add --resume, or delete it")
    if resume and not checkpoint.exists():
        raise UsageError(f"there is no checkpoint {checkpoint} to resume from")

    trainer = Trainer(recipe, _usable(device))
    options = asdict(recipe)
    if resume:
        _restore(trainer, checkpoint)
    print(f"If this is interrupted, add --resume to go on from {checkpoint}.", file=sys.stderr)
    saved = -CHECKPOINT_SECONDS  # the first is written at once, which shows up a bad --out early
    start = time.monotonic()
    with progress("training", recipe.updates, done=trainer.updates) as advance:
        while trainer.updates < recipe.updates:
            if (now := time.monotonic() - start) - saved >= CHECKPOINT_SECONDS:
                weights.write(checkpoint, weights.Agent(trainer.network, options, trainer.state()))
                saved = now
            advance(note=f"{trainer.update():.1%} of moves sound")
    weights.write(out, weights.Agent(trainer.network, options, {}))
    checkpoint.unlink(missing_ok=True)


def _restore(trainer: Trainer, checkpoint: Path) -> None:
    agent = weights.read(checkpoint)
    if not agent.training:
        raise UsageError(f"{checkpoint} is a finished agent, not a checkpoint")
    for name, value in asdict(trainer.recipe).items():
        if (was := agent.recipe.get(name)) != value:
            raise UsageError(f"{checkpoint} was started with {name} {was}, not {value}")
    trainer.network.load_state_dict(agent.network.state_dict())
    trainer.restore(agent.training)


def _usable(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"cannot use the device {name!r}: {describe(error)}") from None
    return device
