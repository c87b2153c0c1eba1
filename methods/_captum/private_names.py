"""Every private name of Captum that the methods use, so that a new release breaks one file.

Importing this imports Captum.
"""

from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from captum.attr import LRP, DeepLift, DeepLiftShap, IntegratedGradients, NoiseTunnel
from captum.attr._core.deep_lift import SUPPORTED_NON_LINEAR as SUPPORTED_NON_LINEAR
from captum.attr._core.gradient_shap import InputBaselineXGradient
from captum.attr._core.guided_backprop_deconvnet import ModifiedReluGradientAttribution
from captum.attr._utils.approximation_methods import gauss_legendre_builders
from captum.attr._utils.lrp_rules import EpsilonRule as EpsilonRule
from captum.log import log_usage
from torch import Tensor, nn

from bench.core.seeding import numpy_generator

from .._shared.rebinding import rebound

_MAX_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)


def _quiet(attribute: Any) -> Any:
    """Without the warning about hooks at every call. A filter would be the whole process's."""
    unheard = SimpleNamespace(warn=lambda *_, **__: None)
    return log_usage()(rebound(attribute.__wrapped__, warnings=unheard))


def gradient_shap_step(generator: torch.Generator) -> type:
    """What GradientShap does once it has picked baselines, with its points from `generator`."""
    numpy = SimpleNamespace(random=numpy_generator(generator))

    class Step(InputBaselineXGradient):
        attribute = rebound(InputBaselineXGradient.attribute.__wrapped__, np=numpy)

    return Step


class GivenNoise(NoiseTunnel):
    """NoiseTunnel with `noise`, of shape (rows, samples, ...), in place of its own draws."""

    noise: Tensor

    def _add_noise_to_input(self, input: Tensor, *_: Any) -> Tensor:
        return (input[:, None] + self.noise).flatten(0, 1)


class GuidedBackprop(ModifiedReluGradientAttribution):
    """Captum's GuidedBackprop is this class with its defaults."""

    attribute = _quiet(ModifiedReluGradientAttribution.attribute)


@cache
def quadrature(steps: int) -> tuple[list[float], list[float]]:
    """The weights and points that Captum integrates with."""
    weights, points = gauss_legendre_builders()
    return weights(steps), points(steps)


class PartialIntegral(IntegratedGradients):
    def over(
        self, inputs: Tensor, baseline: Tensor, weights: list[float], points: list[float]
    ) -> Tensor:
        """What `attribute` does for each batch, after solving for the quadrature anew."""
        return self._attribute(
            (inputs,), (baseline,), n_steps=len(points), step_sizes_and_alphas=(weights, points)
        )[0]


class ReusableDeepLift(DeepLift):
    """DeepLift that lets a model call one activation module many times.

    Captum keeps a module's input and output on the module, so each call gets a twin of its own.
    """

    attribute = _quiet(DeepLift.attribute)

    def _register_hooks(self, module: nn.Module, attribute_to_layer_input: bool = True) -> None:
        if self._can_register_hook(module):
            vars(module)["forward"] = partial(self._call_twin, module)

    def _call_twin(self, module: nn.Module, rows: Tensor) -> Any:
        twin = object.__new__(type(module))
        vars(twin).update({**vars(module), **vars(nn.Module())})  # its settings, and no hooks
        del vars(twin)["forward"]
        super()._register_hooks(twin)
        return twin(rows)

    def _remove_hooks(self, extra_hooks_to_remove: Any) -> None:
        super()._remove_hooks(extra_hooks_to_remove)
        for module in self.model.modules():
            if type(module) in SUPPORTED_NON_LINEAR:
                vars(module).pop("forward", None)


class ReusableDeepLiftShap(DeepLiftShap, ReusableDeepLift):
    """DeepLiftShap, likewise."""


class RowByRowDeepLift(ReusableDeepLift):
    """Gives each row what Captum gives it alone. Two of Captum's rules reach across the batch."""

    rows: int

    def _backward_hook(self, module: Any, grad_input: Tensor, grad_output: Tensor) -> Tensor:
        before = module.input
        multipliers: Tensor = super()._backward_hook(module, grad_input, grad_output)
        if isinstance(module, nn.Softmax) and before.numel() % (2 * self.rows) == 0:
            # It takes off the mean over the batch.
            by_row = multipliers.reshape(2, self.rows, -1)
            return (by_row - by_row.mean((0, 2), keepdim=True)).view(multipliers.shape)
        if isinstance(module, _MAX_POOLS):
            # Where nothing changed, it takes the first row's gradient for all rows.
            unchanged = torch.sub(*before.chunk(2)).abs_() < self.eps
            first, second = multipliers.chunk(2)
            return torch.cat([grad_input.chunk(2)[0].where(unchanged, first), second])
        return multipliers


class Propagation(LRP):
    """LRP on the layers in `ruled`: Captum's own search fails at any module without a rule."""

    ruled: list[nn.Module]
    stock: bool

    def _get_layers(self, model: nn.Module) -> None:
        self.layers = self.ruled

    def _compute_output_and_change_weights(self, inputs: tuple[Tensor, ...], *rest: Any) -> Tensor:
        """Captum's first pass changes weights, as no rule here does, and finds the output."""
        if self.stock:
            super()._compute_output_and_change_weights((inputs[0].clone(),), *rest)
        return inputs[0].new_ones(1)  # the caller takes the output from the second pass

    def _restore_state(self) -> None:
        """There are no weights to put back."""
