"""Grad-CAM, on convolutional networks and vision transformers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

import bench
from bench.core.models import on_this_thread
from bench.errors import unknown

from ._shared.autograd import leaf
from ._shared.grids import Grid, Grids, in_batches
from ._shared.places import channels_last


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
    if problem.kind == "text" or problem.inputs.ndim < 3:
        raise bench.Skip("needs images, signals or volumes, such as (rows, channels, length)")
    model = problem.original
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    if layer and layer not in modules:
        raise bench.Skip(str(unknown("layer", layer, filter(None, modules))))
    named = modules[layer] if layer else None
    names = {module: name for name, module in modules.items()}
    grids = Grids(f"maps {layer}", lambda first, row: _Pass(first, row, named).outputs)
    notes: dict[str, None] = {}

    def explain(part: bench.Problem) -> Tensor:
        found = _last_maps(part, named, names, grids)
        if found is None:
            return torch.zeros_like(part.inputs)
        name, grid, maps, gradients = found
        notes[f"reads {' × '.join(map(str, grid.cells.shape))} maps from layer {name}"] = None
        weights = gradients.mean(tuple(range(2, maps.ndim)), keepdim=True)
        heat = (maps.to(part.inputs) * weights).sum(1)
        heat = grid.enlarged(heat.relu() if relu else heat, part.inputs, smooth=True)
        return (heat / _channels(part, grid)).expand_as(part.inputs)

    return bench.Attribution(torch.cat(list(in_batches(problem, explain))), notes=tuple(notes))


def _last_maps(
    part: bench.Problem, named: nn.Module | None, names: dict[nn.Module, str], grids: Grids
) -> tuple[str, Grid, Tensor, Tensor] | None:
    """The last layer whose maps have a gradient: its name, its grid, those maps and that gradient.

    After a transformer's last attention, only the class token has one. None if nothing has any.
    """
    inputs, rows = leaf(part.inputs), len(part.inputs)
    seen = _Pass(part, inputs.clone(), named)
    found_maps = False
    for number in reversed(range(len(seen.outputs))):
        module, output = seen.modules[number], seen.outputs[number]
        name = names.get(module) or type(module).__name__
        grid = grids.of(part, seen.outputs, number)
        if grid == "unknown" and seen.gradient(output).any():
            raise bench.Skip(
                f"cannot tell where in the input the positions of layer {name} lie; "
                "name an earlier layer, as in gradcam[layer=NAME]"
            )
        # Normalised queries and keys have an axis of heads, beside their channels.
        if not isinstance(grid, Grid) or (number in seen.tokens and grid.channel_axes != 1):
            continue
        found_maps = True
        if (gradients := grid.maps(seen.gradient(output), rows)).any():
            return name, grid, grid.maps(output.detach(), rows), gradients
    if not found_maps and named is not None:
        raise bench.Skip("that layer gives no feature maps, nor tokens that lie on a grid")
    if not found_maps:
        raise bench.Skip("finds no module that gives feature maps or an image's tokens")
    if seen.gradient(inputs).any():
        raise bench.Skip(
            "that layer's maps cannot reach the output, as after a transformer's last attention; "
            "name an earlier layer"
        )
    return None


def _channels(part: bench.Problem, grid: Grid) -> int:
    """How many numbers share a pixel's value."""
    sizes = [size for axis, size in enumerate(part.inputs.shape) if axis not in (0, *grid.covers)]
    return sizes[-1 if channels_last(part) else 0] if sizes else 1


class _Pass:
    """Runs the model, and keeps the outputs of the named module or of all that may give maps.

    Those are the outputs on a convolution's grid, and a transformer's tokens as they leave a
    normalisation or the block around one.

    tokens: the numbers of the latter among the outputs.
    """

    def __init__(self, part: bench.Problem, inputs: Tensor, named: nn.Module | None) -> None:
        self.modules: list[nn.Module] = []
        self.outputs: list[Tensor] = []
        self.tokens: set[int] = set()
        self._named = named
        self._convolved: set[torch.Size] = set()
        self._block: Tensor | None = None  # the last output, if it is a block's
        # For all modules, so that it also sees those that a plain function calls.
        with register_module_forward_hook(on_this_thread(self._see)):
            self._total = part.model(inputs).sum()

    def gradient(self, at: Tensor) -> Tensor:
        return torch.autograd.grad(self._total, at, retain_graph=True, materialize_grads=True)[0]

    def _see(self, module: nn.Module, _: Any, output: Any) -> Tensor | None:
        if self._named not in (None, module):
            return None
        if not isinstance(output, Tensor) or not output.requires_grad or output.ndim < 3:
            return None
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and output.shape[2:].numel() > 1:
            self._convolved.add(output.shape[2:])
        if self._named is None and output.shape[2:] not in self._convolved:
            normalises = "Norm" in type(module).__name__
            if not normalises and not self._ends_a_block(module, output):
                return None
            if normalises and self._block is not None and self._block.shape == output.shape:
                del self.modules[-1], self.outputs[-1]  # the same tokens, and one gradient less
            self._block = None if normalises else output
            self.tokens.add(len(self.outputs))
        else:
            self._block = None
        self.modules.append(module)
        self.outputs.append(output)
        # What the model goes on to do in place is no part of a layer that was asked for by name.
        return None if self._named is None else output.clone()

    def _ends_a_block(self, module: nn.Module, output: Tensor) -> bool:
        if len(self.outputs) - 1 not in self.tokens or output is self.outputs[-1]:
            return False
        return output.shape == self.outputs[-1].shape and self.modules[-1] in module.modules()
