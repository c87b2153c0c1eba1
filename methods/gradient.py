"""Methods made of gradients at or near the input, through Captum."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

import bench
from bench.subjects.tensors import joined

from ._captum.explainers import explainer, for_repeats
from ._shared.autograd import gradients, leaf
from ._shared.batches import averaged, background_sets, by_chunks
from ._shared.graph import Operation, watching
from ._shared.places import channels_last
from ._shared.steps import checked, refuse_steps
from .rollout import has_attention

# These play a ReLU's part, but guided backpropagation is defined for none of them.
_RECTIFIERS = frozenset(
    {"celu", "clamp", "clamp_min", "elu", "gelu", "hardswish", "hardtanh", "leaky_relu", "maximum"}
    | {"mish", "prelu_kernel", "rrelu_with_noise", "silu", "softplus", "threshold"}
)


@bench.method(
    "gradient",
    needs="gradients",
    returns="sensitivities",
    takes="rows",
    averages=False,
    passes=gradients(),
)
def gradient(problem: bench.Problem, *, stock: bool = False) -> Tensor:
    """The gradient at the input, with its sign (Simonyan et al. 2014)."""
    values = by_chunks(problem, lambda part: _signed(part, part.inputs, stock), whole=stock)
    return _lengths_on_embeddings(problem, checked(problem, values))


# It is linear in the baseline, so the mean of a reference gives its mean over the reference.
@bench.method(
    "gradient-x-input", needs="gradients", takes="rows", averages=False, passes=gradients()
)
def gradient_x_input(problem: bench.Problem, *, stock: bool = False) -> Tensor:
    """The gradient times the input's difference from the baseline."""

    def product(part: bench.Problem) -> Tensor:
        return (part.inputs - part.baseline).mul_(_signed(part, part.inputs, stock))

    return checked(problem, by_chunks(problem, product, whole=stock))


@bench.method(
    "smoothgrad",
    needs="gradients",
    returns="sensitivities",
    takes="rows",
    averages=False,
    passes=gradients("samples"),
)
def smoothgrad(
    problem: bench.Problem,
    *,
    samples: bench.Count = 50,
    noise: Annotated[float, Field(ge=0, le=1000)] = 0.15,
    stock: bool = False,
) -> Tensor:
    """The gradient, averaged over noisy copies of the input (Smilkov et al. 2017).

    The noise's deviation is `noise` times each feature's own range: in the background if that has
    several rows, and otherwise in the inputs.
    """
    refuse_steps(problem)  # first, as noise would take a category out of its range
    sets = background_sets(problem)
    shared = None  # where each row has a background of its own
    if sets.shape[1] == 1:
        shared = _ranges(problem, problem.inputs[None])
    elif not problem.background_per_row:
        shared = _ranges(problem, sets)

    def deviations(part: bench.Problem) -> Tensor:
        ranges = _ranges(part, part.background) if shared is None else shared
        if not ranges.all():  # a feature that never varies has only its baseline to go by
            ends = torch.stack([part.inputs, part.baseline.expand_as(part.inputs)], 1)
            ranges = ranges.where(ranges > 0, _ranges(part, ends))
        return noise * ranges

    def noisy_gradients(part: bench.Problem, some: range) -> Tensor:
        draws = torch.randn(len(some), *part.inputs.shape, generator=part.generator)
        rows = draws.to(part.inputs).mul_(deviations(part)).add_(part.inputs)
        return _signed(part, rows.flatten(0, 1))

    if stock:
        return _lengths_on_embeddings(problem, _noise_tunnel(problem, samples, deviations(problem)))
    return _lengths_on_embeddings(problem, averaged(problem, samples, noisy_gradients))


def _ranges(problem: bench.Problem, sets: Tensor) -> Tensor:
    """(sets, n, ...) → (sets, ...): each number's range. A channel of an image has just one."""
    axes = [1]
    if channels_last(problem):
        axes += [2, 3]
    elif problem.inputs.ndim >= 4:
        axes += range(3, sets.ndim)
    return (sets.amax(axes, keepdim=True) - sets.amin(axes, keepdim=True))[:, 0]


def _noise_tunnel(problem: bench.Problem, samples: int, deviations: Tensor) -> Tensor:
    from ._captum.private_names import GivenNoise

    inputs = problem.inputs
    repeats = for_repeats(problem, samples)
    tunnel = GivenNoise(explainer("Saliency", repeats, stock=True, cost=samples))
    draws = torch.randn(len(inputs), samples, *inputs.shape[1:], generator=problem.generator)
    tunnel.noise = draws.to(inputs).mul_(deviations[:, None])
    return tunnel.attribute(inputs, nt_samples=samples, abs=False)


@bench.method(
    "guided-backprop",
    needs="gradients",
    returns="sensitivities",
    takes="rows",
    averages=False,
    passes=gradients(),
    suits=lambda problem: not has_attention(problem),  # it has no rule for a transformer's GELU
)
def guided_backprop(problem: bench.Problem, *, stock: bool = False) -> bench.Attribution:
    """The gradient with its negative part dropped at every ReLU (Springenberg et al. 2015)."""
    from ._captum.private_names import GuidedBackprop

    guided = False

    def guide(operations: list[Operation], _: Tensor) -> None:
        nonlocal guided
        for step in operations:
            if step.name in _RECTIFIERS or step.opaque:
                raise bench.Skip(f"is defined for ReLU, and has no rule for {step.name}")
            if stock and step.module is not None and step.shared:
                raise bench.Skip("as shipped, Captum guides the other uses of a ReLU's input too")
            if step.name == "relu":
                guided = True
                if stock and step.module is None:
                    raise bench.Skip("as shipped, Captum does not see relu called as a function")
                if not stock:
                    step.node.register_prehook(lambda given: (given[0].relu(),))

    def explain(part: bench.Problem) -> Tensor:
        # Hooks in the autograd graph also reach the ReLUs that are not modules, unlike Captum's.
        captum = explainer(GuidedBackprop if stock else "Saliency", part, stock=stock)
        model = captum.forward_func
        hooked = [unit for unit in model.modules() if stock and isinstance(unit, nn.ReLU)]
        with watching(model, hooked, guide, reusable=True):
            return captum.attribute(leaf(part.inputs), **({} if stock else {"abs": False}))

    values = checked(problem, by_chunks(problem, explain, whole=stock))
    notes = () if guided else ("the model has no ReLU, so this is the plain gradient",)
    return bench.Attribution(_lengths_on_embeddings(problem, values), notes=notes)


def _lengths_on_embeddings(problem: bench.Problem, values: Tensor) -> Tensor:
    """On embeddings, values that add up to the length of each token's gradient.

    The gradient's own sum says nothing: a layer normalisation makes it 0, but for rounding.
    """
    if problem.kind == "text" and values.ndim > 2:  # one input, of (rows, tokens, width)
        return _shares_of_length(values)
    # Several inputs lie side by side in flat rows, and only some may be embeddings.
    if not (vectors := joined.embedded_columns(problem.adapter)):
        return values
    values = values.clone()
    for columns, width in vectors:
        by_token = values[:, columns].unflatten(1, (-1, width))
        values[:, columns] = _shares_of_length(by_token).flatten(1)
    return values


def _shares_of_length(vectors: Tensor) -> Tensor:
    lengths = vectors.double().norm(dim=-1, keepdim=True)
    return (vectors / lengths).nan_to_num_(0).mul_(vectors).to(vectors.dtype)


def _signed(problem: bench.Problem, rows: Tensor, stock: bool = False) -> Tensor:
    """The gradient at `rows`, which stand for whole copies of the problem's."""
    return explainer("Saliency", problem, stock=stock).attribute(leaf(rows), abs=False)
