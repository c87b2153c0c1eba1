"""LibraGrad's backward pass, as rules on the functions that a model calls.

Each rule holds a factor constant, so that the pass is affine in its input, with the same output:

    normalisation   (x − μ) / constant σ
    activation      f(0) + x · constant (f(x) − f(0)) / x
    attention       constant weights · V
    gate            x · constant gate, as in x · sigmoid(y) or x · rsqrt(y)
    other product   half of each factor's gradient

The output is then input × gradient plus the bias terms: each added constant times its gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bench.core.torch_names import viewed

from .watching import Call, Watcher

# ReLU and max pooling need no rule: as they are, they equal their input times their gradient.
_ACTIVATIONS = frozenset(
    {"celu", "clamp", "clamp_max", "clamp_min", "clip", "elu", "erf", "gelu", "hardsigmoid"}
    | {"hardswish", "hardtanh", "log_sigmoid", "mish", "pow", "relu6", "selu", "sigmoid"}
    | {"silu", "softplus", "softsign", "square", "tanh"}
)
_GATES = frozenset({"erf", "hardsigmoid", "reciprocal", "rsqrt", "sigmoid", "softmax", "tanh"})
_MATRIX_PRODUCTS = frozenset({"bmm", "einsum", "matmul", "mm"})
_PRODUCTS = _MATRIX_PRODUCTS | {"mul", "multiply"}
_QUOTIENTS = frozenset({"div", "divide", "true_divide", "truediv"})
_NORMS = frozenset({"group_norm", "layer_norm", "rms_norm"})
_WEIGHTED = frozenset({"addmm", "conv1d", "conv2d", "conv3d", "linear"})
_SUMS = frozenset({"add", "cat", "concat", "concatenate", "rsub", "stack", "sub", "subtract"})
_FILLS = frozenset({"batch_norm", "copy", "masked_fill", "pad", "setitem", "where"})
_MIXING = _MATRIX_PRODUCTS | _NORMS | _WEIGHTED
_LIKE_ANOTHER = frozenset({"expand_as", "reshape_as", "to", "type_as", "view_as"})


class Rules(Watcher):
    """Applies the rules to whatever depends on `inputs`.

    blocks: the states that enter the last normalisation before each attention.
    bias_terms: filled by the backward pass, each summed over all rows.
    rounding: the machine epsilon of the coarsest type that the pass used.
    """

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.blocks: list[Tensor] = []
        self.bias_terms: list[Tensor] = []
        self.rounding = torch.finfo(inputs.dtype).eps
        # For each tensor that depends on the inputs: the function that made it a gate, or "".
        self._gates: Any = WeakIdKeyDictionary({inputs: ""})
        self._normalised: Tensor | None = None

    def run(self, call: Call) -> Any:
        varying = [tensor for tensor in call.tensors() if self._varies(tensor)]
        if not varying:
            return call()
        gate = self._gate(call, varying)
        result = self._by_rule(call, varying)
        made = list(result) if isinstance(result, tuple | list) else [result]
        if call.in_place:
            made += [call.args[0], viewed(call.args[0])]
        for tensor in made:
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                self._gates[tensor] = gate
                self.rounding = max(self.rounding, torch.finfo(tensor.dtype).eps)
        return result

    def _varies(self, argument: Any) -> bool:
        return isinstance(argument, Tensor) and argument.requires_grad and argument in self._gates

    def _gate(self, call: Call, varying: list[Tensor]) -> str:
        """A gate stays one through reshaping and arithmetic with constants, as in 1 + tanh(x)."""
        if call.name in _GATES:
            return call.name
        joins = len(varying) > 1 and call.name not in _LIKE_ANOTHER
        return "" if joins or call.name in _MIXING else self._gates[varying[0]]

    def _by_rule(self, call: Call, varying: list[Tensor]) -> Any:
        name = call.name
        if name == "scaled_dot_product_attention":
            self._enter_block()
            values = call.argument(2, "value")
            return call.with_tensors(Tensor.detach).with_argument(2, "value", values)()
        if name in _NORMS:
            if not self._is_by_head(states := call.argument(0, "input")):
                self._normalised = states
            with self:
                return _normalised(call)
        if name in _ACTIVATIONS and len(varying) == 1 and varying[0] is call.argument(0, "input"):
            return self._written(call, self._activation)
        if name in _PRODUCTS and len(varying) == 2:
            return self._written(call, self._product)
        if name in _QUOTIENTS and isinstance(divisor := call.argument(1, "other"), Tensor):
            constant = divisor.detach() if self._varies(call.argument(0, "input")) else divisor
            return call.with_argument(1, "other", constant)()
        offset = self._offset(call, varying)
        result = call()
        if offset is None:
            return result
        if not call.in_place and viewed(result) is not None:
            result = result.clone()  # a view loses its hooks if the model writes to it
        self._count_bias(call.args[0] if call.in_place else result, offset)
        return result

    def _written(self, call: Call, rule: Callable[[Call], Tensor]) -> Tensor:
        """A rule's result, written to the first argument if the call works in place."""
        if not call.in_place:
            return rule(call)
        target: Tensor = call.args[0]
        private = target.clone()
        self._gates[private] = self._gates[target]
        return target.copy_(rule(call.with_argument(0, "input", private)))

    def _activation(self, call: Call) -> Tensor:
        inputs = call.argument(0, "input")
        with torch.no_grad():
            wide = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
            # Near 0 the slope is taken a little further out, where the quotient is still exact.
            least = torch.finfo(wide.dtype).eps ** 0.5
            if call.name == "pow":  # its quotient is exact at any size, and a root's is steep
                away = wide.where(wide != 0, least)
            else:
                away = wide.abs().clamp_(min=least).copysign_(wide)
            # In place, a scalar could not take the shape of another argument, such as a bound.
            zero = wide.new_zeros(wide.shape if len(call.tensors()) > 1 else ())
            at_zero = call.with_argument(0, "input", zero)().to(inputs)
            slope = (call.with_argument(0, "input", away.clone())() - at_zero).div_(away)
        result = torch.addcmul(at_zero, inputs, slope.to(inputs))
        if at_zero.any():
            self._count_bias(result, at_zero)
        return result

    def _product(self, call: Call) -> Tensor:
        factors = [tensor for tensor in call.tensors() if self._varies(tensor)]
        gates = [factor for factor in factors if self._gates[factor]]
        if len(gates) != 1:
            product: Tensor = call()
            return (product + product.detach()) / 2
        (gate,), (signal,) = gates, [factor for factor in factors if not self._gates[factor]]
        if self._gates[gate] == "softmax":
            self._enter_block()
        if self._gates[gate] == "rsqrt" and signal.ndim == 3:  # RMSNorm, written out
            self._normalised = signal
        held = call.with_tensors(lambda tensor: tensor.detach() if tensor is gate else tensor)
        result: Tensor = held()
        return result

    def _offset(self, call: Call, varying: list[Tensor]) -> Tensor | None:
        """What an affine function returns where all that varies is 0. None for no constant."""
        if call.name in _WEIGHTED:
            bias = call.argument(0, "input") if call.name == "addmm" else call.argument(2, "bias")
            if bias is None or self._varies(bias):
                return None
            trailing = int(call.name[4]) if call.name.startswith("conv") else 0
            scale = call.kwargs.get("beta", 1)
            offset: Tensor = scale * bias.detach().view(*bias.shape, *[1] * trailing)
            return offset
        all_vary = len(varying) == len(call.tensors()) > 1
        if call.name not in _SUMS | _FILLS or (call.name in _SUMS and all_vary):
            return None
        zeroed = call.with_tensors(self._constant_part)
        result = zeroed()
        # A mask's infinities meet only gradients of 0.
        return (zeroed.args[0] if call.in_place else result).nan_to_num(0, 0, 0)

    def _constant_part(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor) if self._varies(tensor) else tensor.detach().clone()

    def _count_bias(self, result: Tensor, offset: Tensor) -> None:
        terms = self.bias_terms
        if result.requires_grad:
            result.register_hook(lambda gradient: terms.append((gradient * offset).sum()))

    def _is_by_head(self, states: Tensor) -> bool:
        """Whether they are queries or keys, which some models normalise inside a block."""
        block = self._normalised
        return block is not None and states.ndim > block.ndim and states.shape[-1] < block.shape[-1]

    def _enter_block(self) -> None:
        if self._normalised is not None:
            self.blocks.append(self._normalised)
        self._normalised = None


def _normalised(call: Call) -> Tensor:
    """A normalisation as the sums, products and quotient that it consists of."""
    inputs, shape = call.argument(0, "input"), call.argument(1, "normalized_shape")
    weight, bias = call.argument(2, "weight"), None
    wide_type = torch.promote_types(inputs.dtype, torch.float32)
    if call.name == "rms_norm":
        eps = call.argument(3, "eps")
        eps = torch.finfo(wide_type).eps if eps is None else eps
    else:
        bias, eps = call.argument(3, "bias"), call.argument(4, "eps", 1e-5)
    if call.name == "group_norm":
        states = inputs.reshape(len(inputs), call.argument(1, "num_groups"), -1)
        by_channel = (-1, *[1] * (inputs.ndim - 2))
        weight, bias = (None if each is None else each.view(by_channel) for each in (weight, bias))
    else:
        states = inputs.flatten(-len(shape))
    if call.name != "rms_norm":
        states = states - states.mean(-1, keepdim=True)
    spread = (states.detach().to(wide_type).square().mean(-1, keepdim=True) + eps).sqrt()
    result: Tensor = (states / spread.to(states)).reshape(inputs.shape)
    result = result if weight is None else result * weight
    return result if bias is None else result + bias
