"""Operations that act entry by entry: Δy = Σ slope · Δoperand, with broadcasting."""

from typing import Any

import torch
from torch import Tensor

from .operations import mapped, schema
from .pairs import Pair, middle

Slopes = list[tuple[Pair, Any]]  # each a tensor or a number

ACTIVATIONS = frozenset(
    {"abs", "celu", "clamp", "clamp_max", "clamp_min", "elu", "gelu", "hardshrink", "hardsigmoid"}
    | {"hardswish", "hardtanh", "leaky_relu", "log_sigmoid_forward", "maximum", "minimum", "mish"}
    | {"_prelu_kernel", "relu", "sigmoid", "silu", "softplus", "softshrink", "tanh", "threshold"}
)


def slopes(pair: Pair) -> Slopes | None:
    """For each operand that depends on the input, its slope; None for any other operation."""
    found = _arithmetic(pair)
    if found is not None:
        return [(operand, slope()) for operand, slope in found if isinstance(operand, Pair)]
    if len(pair.sources) != 1 or not _pointwise(pair):
        return None
    (source,) = pair.sources
    if source.is_real and pair.is_real and pair.op is not None:
        return [(source, secant(pair, source.x, source.base, pair.x, pair.base))]
    return [(source, (pair.delta / source.delta).nan_to_num_(0, 0, 0))]


def _pointwise(pair: Pair) -> bool:
    if pair.name in ACTIVATIONS or pair.name in ("step", "floor_divide"):
        return True
    if pair.op is None:
        return False
    about = schema(pair.op)
    random = torch.Tag.nondeterministic_seeded in about.tags
    return torch.Tag.pointwise in about.tags and not random and not about.written


def _arithmetic(pair: Pair) -> list[tuple[Any, Any]] | None:
    """Each operand with a function that gives its slope, as constants need none."""
    args = pair.args
    a: Any = args.get("self")
    b: Any = args.get("other")
    match pair.name:
        case "add":
            return [(a, lambda: 1), (b, lambda: args["alpha"])]
        case "sub":
            return [(a, lambda: 1), (b, lambda: -args["alpha"])]
        case "rsub":
            return [(a, lambda: -args["alpha"]), (b, lambda: 1)]
        case "neg":
            return [(a, lambda: -1)]
        case "mul":
            return [(a, lambda: middle(b)), (b, lambda: middle(a))]
        case "div" if args.get("rounding_mode") is None:
            if not isinstance(b, Pair):
                return [(a, lambda: 1 / (b.to(pair.dtype) if isinstance(b, Tensor) else b))]
            one, other = (end.to(pair.dtype).reciprocal() for end in (b.x, b.base))
            return [(a, lambda: (one + other) / 2), (b, lambda: -middle(a) * one * other)]
        case "normalise":
            # The product rule on a = y · b. On y = a · (1 / b), a blank baseline has b near zero,
            # which gives two huge terms that cancel.
            scale = middle(args["b"]).reciprocal_()
            return [(args["a"], lambda: scale), (args["b"], lambda: middle(pair).mul_(-scale))]
        case "where":
            choice = args["condition"]
            share = middle(choice).to(pair.dtype)

            def jump() -> Tensor:
                gap = torch.as_tensor(middle(a) - middle(b), dtype=pair.dtype, device=share.device)
                return gap.nan_to_num(0) * (choice.x != choice.base)

            return [(a, lambda: share), (b, lambda: 1 - share), (choice, jump)]
    return None


def evaluate(pair: Pair, at: Tensor, args: dict[str, Any] | None = None) -> Tensor:
    """The function of one operand that made `pair`, at other points."""
    result = pair.op(**mapped(args or pair.args, Pair, lambda _: at))
    return result[0] if isinstance(result, tuple) else result


def secant(pair: Pair, x: Tensor, base: Tensor, y: Tensor, y_base: Tensor) -> Tensor:
    """Δy/Δx for the function that made `pair`, or its gradient where Δy is mostly rounding."""
    if pair.name == "relu":  # the same ratio, in a form that needs no case for Δx = 0
        return (y + y_base).div_(x.abs().add_(base.abs())).nan_to_num_(0)
    rise, run = y - y_base, x - base
    slope = (rise / run).contiguous()
    eps = torch.finfo(y.dtype).eps
    # GELU's left tail is a difference from 1, so its rounding goes by x rather than by y,
    # except in half precision, which torch widens while it works.
    size = (x.expand_as(y) if pair.name == "gelu" and y.itemsize > 2 else y).abs()
    (close,) = (rise.abs() <= size.mul_(eps ** (1 / 3))).reshape(-1).nonzero(as_tuple=True)
    if len(close):

        def some(tensor: Tensor) -> Tensor:
            return tensor.expand_as(y).take(close) if tensor.ndim else tensor

        rise, run = rise.take(close), run.expand_as(y).take(close)
        with torch.enable_grad():
            centre = (some(base) + run / 2).requires_grad_()
            height = evaluate(pair, centre, mapped(pair.args, Tensor, some))
            (gradient,) = torch.autograd.grad(height.sum(), centre)
        # Taking the gradient only where it explains Δy keeps the sum right at kinks as well.
        fits = (gradient * run - rise).abs() <= 4 * eps ** (2 / 3) * size.take(close)
        slope.put_(close, gradient.where(fits | (run == 0), slope.take(close)).to(slope.dtype))
    return slope.nan_to_num_(0, 0, 0)
