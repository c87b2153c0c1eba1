"""Whether a method keeps the contract that the runner and the metrics rely on."""

from collections.abc import Iterator
from typing import Any

import torch

import bench
from bench.core import torch_names
from bench.core.calling import BadAttribution
from bench.errors import describe
from bench.registry.entries import Bound, Method

from .probes import answer, gap, private, run_method

RUNS = "runs"
VALID = "right shape, finite"
UNTOUCHED = "model untouched"
REPEATABLE = "repeatable"
INDEPENDENT = "rows independent"
CLAUSES = (RUNS, VALID, UNTOUCHED, REPEATABLE, INDEPENDENT)

SAME_CALL = 1e-6
OTHER_BATCH = 1e-3  # another batch rounds differently, and quotients of differences magnify that


def findings(method: Bound[Method], problem: bench.Problem) -> dict[str, str | None]:
    """For each clause that could be tested: how it is broken, or None. Skip passes through."""
    found: dict[str, str | None] = {}
    try:
        for clause, breach in _test(method, problem):
            found[clause] = breach
    except bench.Skip:
        if not found:
            raise
    except BadAttribution as error:
        found.update({RUNS: None, VALID: describe(error)})
    except (Exception, SystemExit) as error:
        found[RUNS] = describe(error)
    return found


def _test(method: Bound[Method], problem: bench.Problem) -> Iterator[tuple[str, str | None]]:
    used = private(problem)
    before = _state(used.model)
    first = run_method(method, used)
    after = _state(used.model)
    yield RUNS, None
    yield VALID, None
    changed = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    yield UNTOUCHED, f"changed {', '.join(changed[:3])}" if changed else None

    # Several seeds, since two can agree by chance. Coming between two calls with one seed, they
    # also show up state that the method keeps.
    spread = max(gap(answer(method, problem, seed), first.values) for seed in (1, 2, 3))
    if (moved := gap(_whole(run_method(method, private(problem))), _whole(first))) > SAME_CALL:
        yield REPEATABLE, f"differs by {moved:.2g} with one seed; draw from problem.generator"
        return
    yield REPEATABLE, None

    rows = len(problem.inputs)
    if rows > 1 and spread <= SAME_CALL:
        subsets = torch.arange(rows).flip(0), torch.arange(1, rows, 2), torch.tensor([rows - 1])
        moved = max(
            gap(answer(method, problem.take(some)), first.values[some], first.values)
            for some in subsets
        )
        breach = f"a row's values move by {moved:.2g} when the other rows change"
        yield INDEPENDENT, breach if moved > OTHER_BATCH else None


def _whole(result: bench.Attribution) -> torch.Tensor:
    base = torch.as_tensor(0.0 if result.base_value is None else result.base_value)
    return torch.cat([result.values.flatten(), base.flatten()])


def _state(model: Any) -> dict[str, Any]:
    """Everything of a model that could change what it does next, in a form that `==` compares."""
    state: dict[str, Any] = {}
    for path, module in model.named_modules(prefix="model"):
        state[path] = type(module)
        for name, value in vars(module).items():
            if name in torch_names.WEIGHT_TABLES:
                tensors = {key: tensor for key, tensor in value.items() if tensor is not None}
                for key, tensor in tensors.items():
                    state[f"{path}.{key}"] = tensor.tolist(), tensor.dtype, tensor.requires_grad
            elif isinstance(value, dict):  # hooks and submodules
                state[f"{path}.{name}"] = list(value)
            elif name != torch_names.HOOK_KIND:
                plain = isinstance(value, int | float | str | tuple)
                state[f"{path}.{name}"] = value if plain else id(value)
    return state
