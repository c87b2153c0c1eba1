"""Grad-CAM, on convolutional networks and vision transformers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook

import bench
from bench.core.models import on_this_thread
from bench.errors import unknown

from ._shared.autograd import leaf
from ._shared.places import image_size, in_batches, on_grid, on_pixels, rows_axis, token_grid

Reshape = Callable[[Tensor], Tensor]
"""A layer's output, or its gradient -> (rows, channels, height, width)."""


@bench.method(
    "gradcam",
    needs="gradients",
    returns="sensitivities",
    takes="rows",
    averages=False,
    passes=lambda *_, **__: 1.3,
)
def gradcam(problem: bench.Problem, *, layer: str = "", relu: bool = True) -> bench.Attribution:
    """The last feature maps, weighted by their mean gradients (Selvaraju et al. 2017).

    layer: a module's name, in place of the last one whose maps reach the output.
    relu: keep only the evidence for the target, as the paper does.
    """
    size = image_size(problem)
    model = problem.original
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    if layer and layer not in modules:
        raise bench.Skip(str(unknown("layer", layer, filter(None, modules))))
    names = {module: name for name, module in modules.items()}
    notes: dict[str, None] = {}

    def explain(part: bench.Problem) -> Tensor:
        finder = _Finder(len(part.inputs), size, modules[layer] if layer else None)
        # For all modules, so that it also sees those that a plain function calls.
        with register_module_forward_hook(on_this_thread(finder.see)):
            output = part.model(leaf(part.inputs).clone())
        module, maps, gradients = finder.last_used(output.sum())
        name = names.get(module) or type(module).__name__
        notes[f"reads {maps.shape[2]} × {maps.shape[3]} maps from layer {name}"] = None
        heat = (maps.to(part.inputs) * gradients.mean((2, 3), keepdim=True)).sum(1, keepdim=True)
        heat = functional.interpolate(heat.relu() if relu else heat, size, mode="bilinear")
        return on_pixels(part, heat[:, 0])

    return bench.Attribution(torch.cat(list(in_batches(problem, explain))), notes=tuple(notes))


@dataclass
class _Finder:
    """Collects the outputs of modules that can be read as maps of the image.

    These are the outputs on a convolution's grid, and a transformer's normalised tokens.
    """

    rows: int
    image: tuple[int, int]
    named: nn.Module | None
    grids: set[torch.Size] = field(default_factory=set)
    found: list[tuple[nn.Module, Tensor, Reshape]] = field(default_factory=list)

    def see(self, module: nn.Module, _: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.requires_grad:
            return None
        if isinstance(module, nn.Conv2d) and output.shape[2:].numel() > 1:
            self.grids.add(output.shape[2:])
        if self.named not in (None, module) or (reshape := self._reshape(module, output)) is None:
            return None
        self.found.append((module, output, reshape))
        # What the model goes on to do in place is no part of a layer that was asked for by name.
        return None if self.named is None else output.clone()

    def _reshape(self, module: nn.Module, output: Tensor) -> Reshape | None:
        named = module is self.named
        normalised = "Norm" in type(module).__name__
        if output.ndim == 4 and len(output) == self.rows:
            on_a_grid = output.shape[2:] in self.grids
            height, width = output.shape[1:3]
            like_the_image = height > 1 and height * self.image[1] == width * self.image[0]
            if (named or normalised) and like_the_image and not on_a_grid:  # as in Swin
                return lambda maps: maps.permute(0, 3, 1, 2)
            return (lambda maps: maps) if named or on_a_grid else None
        if (named or normalised) and (axis := rows_axis(output, self.rows)) is not None:
            grid = token_grid(output.shape[1 - axis], self.image)
            if grid is not None:
                return lambda tokens: on_grid(tokens.permute(axis, 2, 1 - axis), grid)
        return None

    def last_used(self, total: Tensor) -> tuple[nn.Module, Tensor, Tensor]:
        """The last module whose maps have a gradient, those maps and that gradient.

        After a transformer's last attention, only the class token has one.
        """
        if not self.found and self.named is not None:
            raise bench.Skip("that layer gives no feature maps, nor tokens that lie on a grid")
        if not self.found:
            raise bench.Skip("finds no module that gives feature maps or an image's tokens")
        for module, output, reshape in reversed(self.found):
            (gradient,) = torch.autograd.grad(
                total, output, retain_graph=True, materialize_grads=True
            )
            last = module, reshape(output.detach()), reshape(gradient)
            if last[2].any():
                break
        return last
