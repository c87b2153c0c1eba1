"""Keeping a library's function from the process's random state or warnings, without patching it."""

from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np


def rebound(function: Any, **names: Any) -> Callable[..., Any]:
    """A copy of `function` that finds these values under these global names of its module."""
    scope = function.__globals__ | names
    return FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)


def drawing_from(state: np.random.RandomState, function: Any) -> Callable[..., Any]:
    """A copy of `function` in which `np.random` is `state`."""
    return rebound(function, np=SimpleNamespace(**vars(np) | {"random": state}))
