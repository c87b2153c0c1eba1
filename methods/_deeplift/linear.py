"""Operations that are linear in each operand, and the transposes that carry multipliers back."""

from typing import Any

import torch
from torch import Tensor

from .._shared.autograd import leaf, transposed
from .operations import aten, leaves, mapped
from .pairs import Pair, middle, refusal

Flow = list[tuple[Pair, Tensor]]

RESHAPES = frozenset(
    {"alias", "clone", "lift_fresh", "squeeze", "unsqueeze", "view"}
    | {"_reshape_alias", "_unsafe_view"}
)
# These move, add or average entries.
MOVES = frozenset(
    {"cat", "col2im", "constant_pad_nd", "cumsum", "diag_embed", "diagonal", "embedding", "expand"}
    | {"flip", "gather", "im2col", "index", "index_add", "index_copy", "index_put", "index_select"}
    | {"mean", "permute", "pixel_shuffle", "pixel_unshuffle", "repeat", "roll", "scatter", "select"}
    | {"scatter_add", "select_scatter", "slice", "slice_scatter", "stack", "sum", "t", "transpose"}
    | {"tril", "triu", "unfold", "upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d"}
    | {"upsample_trilinear3d", "_unsafe_index", "channel_shuffle"}
    | {f"{name}{n}d" for name in ("avg_pool", "_adaptive_avg_pool") for n in (2, 3)}
    | {f"{name}{n}d" for name in ("reflection_pad", "replication_pad") for n in (1, 2, 3)}
    | {f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)}
)
# The names of the two factors.
PRODUCTS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "convolution": ("input", "weight")}
_POSITIONS = ("index", "indices")


def is_reshape(pair: Pair) -> bool:
    return pair.name in RESHAPES and "dtype" not in pair.args


def is_move(pair: Pair) -> bool:
    """Whether `pair` is one fixed linear function of its data, at the input and the baseline."""
    return pair.name in MOVES and "reduce" not in pair.args and not _changed_positions(pair)


def data(pair: Pair) -> list[Pair]:
    return leaves({k: arg for k, arg in pair.args.items() if k not in _POSITIONS}, Pair)


def move(pair: Pair, values: dict[Pair, Tensor], *, at_base: bool = False) -> Tensor:
    """The operation on other `values` of its data, and on zero in place of constant data."""
    args: dict[str, Any] = {}
    for key, arg in pair.args.items():
        if key in _POSITIONS:
            args |= mapped({key: arg}, Pair, lambda index: index.base if at_base else index.x)
        elif key not in ("dtype", "value"):
            blank = mapped({key: arg}, Tensor, lambda t: torch.zeros_like(t, dtype=pair.dtype))
            args |= mapped(blank, Pair, lambda source: values[source].to(pair.dtype))
        elif key == "value":
            args[key] = 0
    return pair.op(**args)


def move_back(pair: Pair, multiplier: Tensor, *, at_base: bool = False) -> Flow:
    """The transpose of `move`, which is its gradient."""
    values = {part: leaf(part.x.to(part.dtype)) for part in data(pair)}
    if not values:
        return []
    with torch.enable_grad():
        result = move(pair, values, at_base=at_base)
    return list(zip(values, transposed(result, list(values.values()), multiplier), strict=True))


def pick_back(pair: Pair, multiplier: Tensor) -> Flow:
    """Indexing by a position that moved: the product rule, on the data and a step in the index."""
    index, *others = _changed_positions(pair)
    first = _first_axis(pair)
    if others or first is None or index.is_boolean:
        raise refusal(f"{pair.name} at positions that depend on the input in this way")
    source = pair.args["weight" if pair.name == "embedding" else "self"]
    halfway = mapped(pair.args, Pair, lambda p: middle(p) if p is source else p)
    now = pair.op(**mapped(halfway, Pair, lambda p: p.x)).to(pair.dtype)
    before = pair.op(**mapped(halfway, Pair, lambda p: p.base)).to(pair.dtype)
    start, rank = first
    jump = (multiplier * (now - before)).reshape(
        pair.shape[:start].numel(), *pair.shape[start : start + rank], -1
    )
    jump = jump.sum((0, -1)).sum_to_size(index.shape if rank else ()).reshape(index.shape)
    half = multiplier / 2
    steps = [(index, (jump / index.delta).nan_to_num_(0, 0, 0))]
    return steps + move_back(pair, half) + move_back(pair, half, at_base=True)


def _changed_positions(pair: Pair) -> list[Pair]:
    indices = leaves({key: pair.args[key] for key in _POSITIONS if key in pair.args}, Pair)
    return [index for index in indices if not torch.equal(index.x, index.base)]


def _first_axis(pair: Pair) -> tuple[int, int] | None:
    """Where the axes of the index start among those of the result, and how many there are."""
    match pair.name:
        case "gather":
            return 0, len(pair.shape)
        case "embedding":
            return 0, len(pair.shape) - 1
        case "index_select":
            return pair.args["dim"] % len(pair.shape), 1
        case "index":
            used = {at: index for at, index in enumerate(pair.args["indices"]) if index is not None}
            adjacent = max(used) - min(used) < len(used)
            start = min(used) if adjacent else 0  # indices with a slice between go to the front
            return start, max(len(index.shape) for index in used.values())
    return None


def is_product(pair: Pair) -> bool:
    return pair.name in PRODUCTS and not isinstance(pair.args.get("bias"), Pair)


def product(pair: Pair, key: str, value: Tensor, other: Tensor) -> Tensor:
    """The product of `value`, as the factor `key`, with `other`."""
    args = pair.args | {name: value if name == key else other for name in PRODUCTS[pair.name]}
    return pair.op(**(args | {"bias": None} if "bias" in args else args))


def product_back(pair: Pair, key: str, multiplier: Tensor, other: Tensor) -> Tensor:
    """The transpose of `product` in its `value`."""
    if pair.name != "convolution":
        return multiplier @ other.mT if key == "self" else other.mT @ multiplier
    wanted = [key == "input", key == "weight", False]
    settings = {k: arg for k, arg in pair.args.items() if k not in ("input", "weight", "bias")}
    factors = {name: pair.args[key].x if name == key else other for name in PRODUCTS[pair.name]}
    results = aten.convolution_backward.default(
        multiplier, **factors, bias_sizes=None, **settings, output_mask=wanted
    )
    return results[wanted.index(True)]


def factors(pair: Pair) -> list[tuple[str, Pair, Any]]:
    """Each factor that depends on the input: its name, itself and the other factor."""
    first, second = PRODUCTS[pair.name]
    both = (
        (first, pair.args[first], pair.args[second]),
        (second, pair.args[second], pair.args[first]),
    )
    return [found for found in both if isinstance(found[1], Pair)]
