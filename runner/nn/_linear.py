"""Linear layers, whose weights are prepared once while they are known not to change."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from runner.nn._products import Product, float_product, int8_product
from runner.nn._tensors import compute_dtype

_Layer = tuple[Tensor, Tensor | None]


class _Prepared:
    def __init__(self, int8: bool) -> None:
        self.int8 = int8
        # The layers are held too, so that their ids cannot pass to other tensors.
        self._known: dict[Any, tuple[Product, Sequence[_Layer]]] = {}

    def product(self, inputs: Tensor, layers: Sequence[_Layer]) -> Product | None:
        """None leaves the work to torch, which also explains inputs that do not fit."""
        weight = layers[0][0]
        dtype = compute_dtype(weight)
        if inputs.is_nested or not inputs.numel():
            return None
        key = dtype, inputs.dtype, inputs.shape[-1:], *[(id(w), id(b)) for w, b in layers]
        if known := self._known.get(key):
            return known[0]
        # A weight that is computed would be another each time.
        are_fixed = all(x is None or type(x) is nn.Parameter for layer in layers for x in layer)
        fits = inputs.dtype in (weight.dtype, dtype) and inputs.shape[-1:] == weight.shape[1:]
        if not are_fixed or not fits or weight.dtype != torch.float32:
            return None
        joined = _joined(layers)
        product = int8_product(*joined) if self.int8 else float_product(*joined, dtype)
        self._known[key] = product, layers
        return product


_PREPARED: ContextVar[_Prepared | None] = ContextVar("prepared", default=None)


@contextmanager
def fixed_weights(int8: bool = False) -> Iterator[None]:
    """Promise that no parameter changes, so that `linear` may keep faster forms of them.

    It holds for this thread, where no gradient is recorded. The forms are dropped at the end of
    the outermost use, so one use around many calls of `predict` prepares them once.

    Args:
        int8: Round weights and inputs to 8 bits, which needs an x86 CPU.
    """
    outer = _PREPARED.get()
    token = _PREPARED.set(outer if outer and outer.int8 == int8 else _Prepared(int8))
    try:
        yield
    finally:
        _PREPARED.reset(token)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, but faster under `fixed_weights`."""
    return _apply(inputs, [(weight, bias)])


class Linear(nn.Linear):
    """`torch.nn.Linear`, but faster under `fixed_weights`."""

    def forward(self, input: Tensor) -> Tensor:
        return _apply(input, [(self.weight, self.bias)])


def adopt_linear_layers(model: nn.Module) -> None:
    """Make each plain `torch.nn.Linear` one of ours. Its parameters and hooks stay as they are."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


def has_hooks(layer: nn.Module) -> bool:
    """Such a layer must be called: pruning, for one, makes its weight in a hook."""
    return bool(layer._forward_pre_hooks or layer._forward_hooks)


def side_by_side(rows: Tensor, *layers: nn.Module) -> Tensor:
    """The layers' outputs side by side, from one product if they are plain linear ones."""
    plain = [layer for layer in layers if type(layer) is Linear and not has_hooks(layer)]
    if len(plain) < len(layers):
        return torch.cat([layer(rows) for layer in layers], dim=1)
    return _apply(rows, [(layer.weight, layer.bias) for layer in plain])


def _apply(inputs: Tensor, layers: Sequence[_Layer]) -> Tensor:
    is_traced = torch.is_grad_enabled() or torch.compiler.is_compiling()
    prepared = None if is_traced else _PREPARED.get()
    product = None if prepared is None else prepared.product(inputs, layers)
    if product is None:
        return nn.functional.linear(inputs, *_joined(layers))
    if inputs.ndim == 2:
        return product(inputs)
    return product(inputs.reshape(-1, inputs.shape[-1])).view(*inputs.shape[:-1], -1)


def _joined(layers: Sequence[_Layer]) -> _Layer:
    if len(layers) == 1:
        return layers[0]
    biases = [bias for _, bias in layers if bias is not None]
    return torch.cat([weight for weight, _ in layers]), torch.cat(biases) if biases else None
