"""Random streams named by what they are for, so that no result depends on what ran before it."""

import hashlib
import json
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


def digest(*parts: Any) -> str:
    """A hash of JSON-like values that is the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def content_digest(parts: Iterable[bytes | Tensor]) -> str:
    """A hash of bytes and of tensors' values, whatever their device or layout."""
    content = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            plain = part.dequantize() if part.is_quantized else part.detach().to_dense()
            flat = plain.cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            part = flat.view(torch.uint8).numpy().tobytes()
        content.update(hashlib.sha256(part).digest())
    return content.hexdigest()


def stream(*parts: Any) -> int:
    """The seed of the stream that `parts` name."""
    return int(digest(*parts)[:8], 16)


def generator(*parts: Any) -> torch.Generator:
    """A generator for the stream that `parts` name, as in `generator("rows", "my-task", seed)`."""
    return torch.Generator().manual_seed(stream(*parts))


def own_generator(seed: int) -> torch.Generator:
    """A stream beside the global one of the same seed, whose draws it must not repeat."""
    return generator("own", seed)


def numpy_generator(generator: torch.Generator) -> np.random.Generator:
    """A NumPy generator seeded by the next draw of a torch one."""
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))


def permutations(generator: torch.Generator, *shape: int) -> Tensor:
    """On the CPU: random permutations along the last dimension. NumPy's are the quicker."""
    ordered = np.broadcast_to(np.arange(shape[-1]), shape).copy()
    return torch.from_numpy(numpy_generator(generator).permuted(ordered, axis=-1, out=ordered))


def reseed(seed: int) -> None:
    """Seed the global states again inside `seeded`, in a fifth of the time that it takes."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@contextmanager
def seeded(seed: int) -> Iterator[torch.Generator]:
    """Seed the global torch, NumPy and `random` states, and put them back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=devices, device_type="cuda"):
        reseed(seed)
        try:
            yield own_generator(seed)
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
