"""Agents on disk: safetensors whose metadata holds a format version, the recipe and a checksum."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from bench.core.isolation import isolate
from bench.errors import UsageError, unknown
from bench.storage import files

from .network import build

KIND, FORMAT = "connect-four-agent", "1"
MAX_BYTES = 2**28
SHIPPED = ("fi", "pi-50", "pi-100")
_TRAINING = "training."  # the prefix of a checkpoint's other tensors


@dataclass(frozen=True)
class Agent:
    """A network, the options it was trained with and, in a checkpoint, the trainer's state."""

    network: nn.Sequential
    recipe: dict[str, Any]
    training: dict[str, Tensor]


def locate(agent: str) -> Path:
    """The file of a shipped agent, by its name, or of a user's own, by its path."""
    if agent.lower() in SHIPPED:
        return Path(__file__).parent / "agents" / f"{agent.lower()}.safetensors"
    path = Path(agent).expanduser()
    if not path.exists() and path.name == path.stem == agent:
        raise unknown("agent", agent, SHIPPED)
    return path


def checked(agent: str) -> str:
    """The agent's usual spelling, once its file has proved usable."""
    read(path := locate(agent))
    return agent.lower() if agent.lower() in SHIPPED else str(path)


def frozen(agent: str) -> nn.Module:
    """An agent's network, ready to play and to be explained."""
    network = isolate(read(locate(agent)).network)
    assert isinstance(network, nn.Module)
    return network


def write(path: Path, agent: Agent) -> None:
    tensors = agent.network.state_dict() | {_TRAINING + k: v for k, v in agent.training.items()}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    recipe = json.dumps(agent.recipe)
    metadata = {"kind": KIND, "format": FORMAT, "recipe": recipe, "sha256": _sum(tensors, recipe)}
    files.write(path, safetensors.torch.save(tensors, metadata))


def read(path: Path) -> Agent:
    """Raises UsageError, with the cause, unless `path` is an intact agent of this network."""
    try:
        tensors, metadata = _open(path)
        network = build()
        weights = {k: v for k, v in tensors.items() if not k.startswith(_TRAINING)}
        _check_layers(weights, network.state_dict())
        if metadata.get("sha256") != _sum(tensors, metadata.get("recipe", "")):
            raise UsageError("it is damaged: its checksum does not match its content")
    except UsageError as error:
        raise UsageError(f"cannot use the agent {path}: {error}") from None
    network.load_state_dict(weights)
    training = {k.removeprefix(_TRAINING): v for k, v in tensors.items() if k not in weights}
    return Agent(network, json.loads(metadata["recipe"]), training)


def _open(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    if not path.is_file():
        raise UsageError("it is not a file" if path.exists() else "there is no such file")
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"it is larger than {MAX_BYTES >> 20} MB, and an agent takes about 1 MB")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("kind") != KIND:
                raise UsageError("it was not written by `bench train`")
            if (found := metadata.get("format")) != FORMAT:
                raise UsageError(f"it has format {found}, and this version reads format {FORMAT}")
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, metadata
    except (SafetensorError, OSError) as error:
        raise UsageError(f"it is damaged, unreadable or not a safetensors file ({error})") from None


def _check_layers(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    if odd := sorted(found.keys() ^ wanted.keys()):
        verb = "lacks" if odd[0] in wanted else "has the extra tensor"
        raise UsageError(f"it is another network: it {verb} {odd[0]}")
    for name, tensor in found.items():
        has, needs = (f"{t.dtype} {tuple(t.shape)}" for t in (tensor, wanted[name]))
        if has != needs:
            raise UsageError(f"it is another network: {name} is {has}, not {needs}")
        if not tensor.isfinite().all():
            raise UsageError(f"{name} holds NaN or infinite values")


def _sum(tensors: dict[str, Tensor], recipe: str) -> str:
    return hashlib.sha256(recipe.encode() + safetensors.torch.save(tensors)).hexdigest()
