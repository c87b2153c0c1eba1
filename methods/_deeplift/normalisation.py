"""Rewrites of normalisation, spreads and norms, in the form that `lowering` describes."""

import math
from typing import Any

import torch

from . import maxima
from .operations import aten
from .pairs import Pair, apply


def _by_scale(outputs: list[Pair], self: Any, other: Any, **rest: Any) -> Pair | None:
    """Normalisation written out: a / sqrt(v), a / norm(a) or a · rsqrt(v)."""
    if len(outputs[0].sources) < 2 or rest.get("rounding_mode"):
        return None
    if outputs[0].name == "div":
        return outputs[0].made_by("normalise", a=self, b=other) if _is_scale(other) else None
    for value, factor in ((self, other), (other, self)):
        if factor.name == "rsqrt":
            scale = apply(aten.sqrt.default, factor.args["self"])
            return outputs[0].made_by("normalise", a=value, b=scale)
    return None


def _is_scale(pair: Pair) -> bool:
    while pair.name in ("add", "clamp", "clamp_min", "expand", "unsqueeze", "view"):
        if len(pair.sources) > 1:
            return False
        (pair,) = pair.sources
    if pair.name == "pow":  # the exponent may be a tensor, with one for each channel
        return bool(torch.as_tensor(pair.args["exponent"] == 0.5).all())
    return pair.name == "sqrt"


def _normalised(value: Pair, scale: Pair) -> Pair:
    quotient: Pair = apply(aten.div.Tensor, value, scale)
    return quotient.made_by("normalise", a=value, b=scale)


def _mean(value: Pair, dims: Any) -> Pair:
    return apply(aten.mean.dim, value, dims, True)


def _standardised(value: Pair, dims: list[int], eps: float, weight: Any, bias: Any) -> Pair:
    centred = value - _mean(value, dims)
    result = _normalised(centred, apply(aten.sqrt.default, _mean(centred * centred, dims) + eps))
    return _scaled(result, weight, bias)


def _scaled(value: Pair, weight: Any, bias: Any) -> Pair:
    value = value if weight is None else value * weight
    return value + bias if isinstance(bias, Pair) else value


def _by_channel(vector: Any, like: Pair) -> Any:
    return None if vector is None else vector.reshape(-1, *[1] * (len(like.shape) - 2))


def _layer_norm(outputs: list[Pair], input: Any, normalized_shape: list[int], **rest: Any) -> Any:
    dims = list(range(-len(normalized_shape), 0))
    return _standardised(input, dims, **rest) if isinstance(input, Pair) else None


def _rms_norm(outputs: list[Pair], input: Any, normalized_shape: list[int], **rest: Any) -> Any:
    """CUDA's fused kernel. On the CPU, torch writes it out itself."""
    if not isinstance(input, Pair):
        return None
    default = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    squares = _mean(input * input, list(range(-len(normalized_shape), 0)))
    scale = apply(aten.sqrt.default, squares + (default if rest["eps"] is None else rest["eps"]))
    return _scaled(_normalised(input, scale), rest["weight"], None)


def _group_norm(outputs: list[Pair], input: Any, group: int, eps: float, **rest: Any) -> Any:
    if not isinstance(input, Pair):
        return None
    groups = _standardised(input.reshape(input.shape[0], group, -1), [-1], eps, None, None)
    weight, bias = (_by_channel(rest[name], input) for name in ("weight", "bias"))
    return _scaled(groups.reshape(*input.shape), weight, bias)


def _batch_norm(outputs: list[Pair], input: Any, **rest: Any) -> Pair | None:
    if outputs[0].sources != [input]:
        return None
    weight, eps = _by_channel(rest["weight"], input), rest["eps" if "eps" in rest else "epsilon"]
    if rest.get("training"):  # as instance normalisation calls it, with a channel for each row's
        return _standardised(input, [0, *range(2, len(input.shape))], eps, weight, None)
    factor = _by_channel((rest["running_var"] + eps).rsqrt(), input)
    factor = factor if weight is None else factor * weight
    return outputs[0].made_by("mul", other=factor, self=input)


def _spread(outputs: list[Pair], self: Pair, dim: Any, correction: Any, **_: Any) -> list[Pair]:
    mean = _mean(self, dim)
    centred, count = self - mean, self.shape.numel() // mean.shape.numel()
    spread = _mean(centred * centred, dim)
    spread = spread * (count / (count - (1 if correction is None else correction)))
    if outputs[0].name.startswith("std"):
        spread = apply(aten.sqrt.default, spread)
    return [part.reshape(*outputs[0].shape) for part in (spread, mean)[: len(outputs)]]


def _norm(outputs: list[Pair], self: Pair, ord: float, dim: Any, keepdim: bool, **_: Any) -> Any:
    sizes = apply(aten.abs.default, self)
    if ord == math.inf:
        return maxima.reduction(outputs, sizes, dim)
    if not ord > 0:
        return None
    total = apply(aten.sum.dim_IntList, apply(aten.pow.Tensor_Scalar, sizes, ord), dim, keepdim)
    return apply(aten.pow.Tensor_Scalar, total, 1 / ord)


REWRITES: dict[str, Any] = {
    **dict.fromkeys(("mul", "div"), _by_scale),
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "native_group_norm": _group_norm,
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm"), _batch_norm),
    "_native_batch_norm_legit_no_training": _batch_norm,
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _spread),
    "linalg_vector_norm": _norm,
}
