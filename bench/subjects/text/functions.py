"""Models that take texts as they are written. A function's calls may be slow, paid for or noisy."""

import hashlib
import inspect
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self
from zlib import crc32

import joblib
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from bench.core.case import Case
from bench.core.models import WithArguments, call, weights
from bench.core.problem import Problem
from bench.errors import UsageError, describe
from bench.subjects.models.estimators import Predictor, is_estimator
from bench.subjects.models.wrappers import as_outputs

BATCH = 64  # a function may hide a large network
REMEMBERED = 500_000  # answers, which take about 130 MB
WAITS = (0.25, 1.0, 4.0)  # seconds before each retry
_BUGS = (AssertionError, AttributeError, LookupError, NameError, TypeError, UsageError)
_LEAST_RESIDUALS = 4
_SINGULAR = 1e-4  # a Cholesky pivot of a matrix of counts that is this small is rounding


class Asked:
    """A function that is asked each thing once, and again only if the call fails.

    known: its latest answers, by a hash of what was asked.
    """

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        if not callable(function):
            raise UsageError(f"the model must be a function, not {type(function).__name__}")
        self.function = function
        self.known: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self.models = _state_of_models(function)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __call__(self, given: list[Any]) -> np.ndarray:
        keys = [hashlib.blake2b(ascii(one).encode(), digest_size=16).digest() for one in given]
        found = {key: self.known[key] for key in keys if key in self.known}
        new = {key: one for key, one in zip(keys, given, strict=True) if key not in found}
        if new:
            like = torch.empty(len(new), dtype=torch.float64)
            answers = as_outputs(self._retried(list(new.values())), like).numpy(force=True).copy()
            found.update(zip(new, answers, strict=True))
            self.known.update({key: found[key] for key in new if np.isfinite(found[key]).all()})
        while len(self.known) > REMEMBERED:
            self.known.popitem(last=False)
        return np.stack([found[key] for key in keys])

    def has_changed(self) -> bool:
        """Whether a model that the function names has been fitted again. It costs no call."""
        return _state_of_models(self.function) != self.models

    def _retried(self, given: list[Any]) -> Any:
        for wait in WAITS:
            try:
                return self.function(list(given))
            except _BUGS:
                raise
            except Exception:
                time.sleep(wait)
        try:
            return self.function(given)
        except Exception as error:
            tries = len(WAITS) + 1
            raise UsageError(f"the function failed {tries} times: {describe(error)}") from error


def _state_of_models(function: Any) -> list[Any]:
    """A summary of each estimator and network among a function's global and enclosed names."""
    if not inspect.isfunction(function):
        return []
    names = inspect.getclosurevars(function)
    state: list[Any] = []
    for value in (*names.nonlocals.values(), *names.globals.values()):
        network = value if isinstance(value, nn.Module) else getattr(value, "model", None)
        if isinstance(network, nn.Module):
            state.append([repr(float(part.sum())) for part in weights(network)])
        elif is_estimator(value) and hasattr(value, "get_params"):
            state.append(joblib.hash(value))
    return state


@dataclass(frozen=True)
class Rewriting:
    """Rows that say which features of their `texts` are left -> (rows, outputs).

    writers: for each text, which features are present -> what the model is given.
    seen: for each text of a function, the outputs on each coalition so far.
    """

    original: Any
    predictor: Predictor
    writers: Sequence[Callable[[Sequence[bool]], Any]]
    seen: dict[int, dict[bytes, Tensor]] = field(default_factory=lambda: defaultdict(dict))

    def __call__(self, rows: Tensor, texts: Tensor) -> Tensor:
        asked = list(zip(texts.tolist(), (rows != 0).tolist(), strict=True))
        outputs = answer(self.predictor, [self.writers[at](present) for at, present in asked])
        if isinstance(self.predictor.owner, Asked):
            for (at, present), own in zip(asked, outputs, strict=True):
                self.seen[at][bytes(present)] = own
        return outputs.to(rows)

    def problem(self, names: Sequence[Sequence[str]], batch: int) -> Problem:
        """names: of each text's features."""
        # Any number but 0 says that a feature is there. These also tell one text from another.
        codes = [[1.0 + crc32(name.encode(errors="replace")) for name in row] for row in names]
        inputs = pad_sequence([torch.tensor(row, dtype=torch.float64) for row in codes], True)
        model = WithArguments(self, texts=torch.arange(len(names)))
        return Problem(model, inputs, codes=["the words"], batch=batch, kind="text")


def answer(predictor: Predictor, texts: list[Any]) -> Tensor:
    like = torch.empty(len(texts), dtype=torch.float64)
    return predictor.finished(as_outputs(call(lambda _: predictor(texts), like), like))


def errors(case: Case) -> Tensor:
    """(rows, features): the standard errors of a linear fit to the coalitions that were asked.

    Nothing is asked twice, so noise cannot be told from interactions, and both count. They are NaN
    where too few were asked.
    """
    problem = case.problem
    found = torch.zeros_like(problem.inputs)
    for row, plays in enumerate(problem.inputs != 0):
        seen = problem.adapter.seen[row]
        present = np.frombuffer(b"".join(seen), bool).reshape(len(seen), -1)[:, plays.numpy()]
        design = torch.from_numpy(np.column_stack([present, np.ones(len(seen))]))
        column = 0 if case.targets is None else int(case.targets[row])
        outputs = torch.stack(list(seen.values()))[:, column]
        free = len(design) - design.shape[1]
        lower, fails = torch.linalg.cholesky_ex(design.T @ design)
        if free < _LEAST_RESIDUALS or fails or lower.diagonal().min() < _SINGULAR:
            found[row, plays] = torch.nan
            continue
        inverse = torch.cholesky_inverse(lower)
        residuals = outputs - design @ (inverse @ (design.T @ outputs))
        found[row, plays] = (inverse.diagonal()[:-1] * residuals.square().sum() / free).sqrt()
    return found
