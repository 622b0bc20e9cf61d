"""Common layers, the faster linear products of `fixed_weights`, and initializers."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import init

from runner.arguments import Deferred, PositiveFloat
from runner.errors import SettingError, did_you_mean
from runner.nn._cpu import Dropout, Product, float_product, int8_product
from runner.nn._tensors import compute_dtype

# A linear layer's weight and bias.
_WeightAndBias = tuple[Tensor, Tensor | None]

Activation = Callable[..., Tensor]


class Linear(nn.Linear):
    """`torch.nn.Linear`, but faster under `fixed_weights`."""

    def forward(self, input: Tensor) -> Tensor:
        return _apply_linear(input, [(self.weight, self.bias)])


def dense(input_size: int, output_size: int, bias: bool = True) -> nn.Linear:
    """A linear layer with Glorot-uniform weights and zero biases."""
    layer = Linear(input_size, output_size, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def embedding_table(words: int, size: int, scaled: bool = False) -> nn.Embedding:
    """An embedding table, initialised so that it can also serve as an output layer.

    Pass `scaled=True` if the caller multiplies the vectors by sqrt(size).
    """
    # Unscaled vectors must be large enough not to drown in the position signal, and small enough to
    # give moderate logits when the table is tied to the output layer.
    weight = torch.randn(words, size) * size ** (-0.5 if scaled else -0.25)
    return nn.Embedding.from_pretrained(weight, freeze=False)


def sinusoids(start: int, length: int, size: int, device: torch.device) -> Tensor:
    """The position signal [length, size] from position `start` on: all sines, then all cosines."""
    half = size // 2
    rates = 10000.0 ** (-torch.arange(half, device=device) / max(half - 1, 1))
    angles = torch.arange(start, start + length, device=device)[:, None] * rates
    return nn.functional.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, size % 2))


class Block(nn.Module):
    """A repeated layer: the unit that `compile` and `recompute_activations` apply to."""


class LayerNorm(nn.LayerNorm):
    """Layer normalisation of the last axis, with an epsilon of 1e-6."""

    def __init__(self, size: int) -> None:
        super().__init__(size, eps=1e-6)

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cuda or input.dtype == self.weight.dtype:
            return super().forward(input)
        # Autocast would convert input and output to float32. That is wasted work, since the kernel
        # sums in float32 anyway.
        weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
        with torch.autocast("cuda", enabled=False):
            return nn.functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class FeedForward(nn.Module):
    """Two dense layers with a ReLU and dropout between them."""

    def __init__(self, size: int, hidden_size: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.expand = dense(size, hidden_size)
        self.dropout = Dropout(dropout)
        self.contract = dense(hidden_size, size)

    def forward(self, rows: Tensor) -> Tensor:
        return self.contract(self.dropout(self.expand(rows).relu_()))


class Perceptron(nn.Module):
    """Dense layers of these sizes, each followed by the activation and dropout."""

    def __init__(
        self, input_size: int, sizes: Sequence[int], activation: Activation, dropout: float = 0.0
    ) -> None:
        super().__init__()
        widths = [input_size, *sizes]
        self.layers = nn.ModuleList(dense(*pair) for pair in pairwise(widths))
        self.activation, self.dropout = activation, Dropout(dropout)
        self.size = widths[-1]

    def forward(self, inputs: Tensor) -> Tensor:
        for layer in self.layers:
            inputs = self.dropout(self.activation(layer(inputs)))
        return inputs


@contextmanager
def fixed_weights(int8: bool = False) -> Iterator[None]:
    """Promise that no parameter changes, so that `linear` may keep faster forms of them.

    It holds for this thread, where no gradient is recorded. The forms are dropped at the end of
    the outermost use, so one use around many calls of `predict` prepares them once.

    Args:
        int8: Round weights and inputs to 8 bits, which needs an x86 CPU.
    """
    outer = _PREPARED.get()
    token = _PREPARED.set(outer if outer and outer.int8 == int8 else _PreparedProducts(int8))
    try:
        yield
    finally:
        _PREPARED.reset(token)


class _PreparedProducts:
    """The faster forms of the linear layers that were called within one `fixed_weights`."""

    def __init__(self, int8: bool) -> None:
        self.int8 = int8
        # Keys hold ids of tensors. Keeping the tensors stops Python from reusing those ids.
        self._known: dict[Any, tuple[Product, Sequence[_WeightAndBias]]] = {}
        self.kept: dict[Hashable, Any] = {}

    def product(self, inputs: Tensor, layers: Sequence[_WeightAndBias]) -> Product | None:
        """The layers' joint product, prepared on first use, or None if plain torch must do it.

        Inputs that do not fit also give None, so that the user gets torch's own error.
        """
        weight = layers[0][0]
        dtype = compute_dtype(weight)
        if inputs.is_nested or not inputs.numel():
            return None
        key = dtype, inputs.dtype, inputs.shape[-1:], *[(id(w), id(b)) for w, b in layers]
        if known := self._known.get(key):
            return known[0]
        # Only parameters can be prepared. A computed weight is a new tensor at each call.
        are_fixed = all(x is None or type(x) is nn.Parameter for layer in layers for x in layer)
        fits = inputs.dtype in (weight.dtype, dtype) and inputs.shape[-1:] == weight.shape[1:]
        if not are_fixed or not fits or weight.dtype != torch.float32:
            return None
        joined = _joined(layers)
        product = int8_product(*joined) if self.int8 else float_product(*joined, dtype)
        self._known[key] = product, layers
        return product


# This is a ContextVar because the promise must reach every `Linear`, also those inside a user's
# module, whose `forward` would not pass an argument on.
_PREPARED: ContextVar[_PreparedProducts | None] = ContextVar("prepared", default=None)


def kept_while_fixed(key: Hashable, make: Callable[[], Any]) -> Any:
    """What `make` derives from weights, made once within `fixed_weights`. Outside it, None."""
    if (prepared := _PREPARED.get()) is None or torch.is_grad_enabled():
        return None
    if key not in prepared.kept:
        prepared.kept[key] = make()
    return prepared.kept[key]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, but faster under `fixed_weights`."""
    return _apply_linear(inputs, [(weight, bias)])


def adopt_linear_layers(model: nn.Module) -> None:
    """Make each plain `torch.nn.Linear` one of ours. Its parameters and hooks stay as they are."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


def has_hooks(layer: nn.Module) -> bool:
    """Whether the layer must be called rather than read: pruning makes its weight in a hook."""
    return bool(layer._forward_pre_hooks or layer._forward_hooks)


def side_by_side(rows: Tensor, *layers: nn.Module) -> Tensor:
    """The layers' outputs side by side, from one product if they are plain linear ones."""
    plain = [layer for layer in layers if type(layer) is Linear and not has_hooks(layer)]
    if len(plain) < len(layers):
        return torch.cat([layer(rows) for layer in layers], dim=1)
    return _apply_linear(rows, [(layer.weight, layer.bias) for layer in plain])


def _apply_linear(inputs: Tensor, layers: Sequence[_WeightAndBias]) -> Tensor:
    is_traced = torch.is_grad_enabled() or torch.compiler.is_compiling()
    prepared = None if is_traced else _PREPARED.get()
    product = None if prepared is None else prepared.product(inputs, layers)
    if product is None:
        return nn.functional.linear(inputs, *_joined(layers))
    if inputs.ndim == 2:
        return product(inputs)
    return product(inputs.reshape(-1, inputs.shape[-1])).view(*inputs.shape[:-1], -1)


def _joined(layers: Sequence[_WeightAndBias]) -> _WeightAndBias:
    if len(layers) == 1:
        return layers[0]
    biases = [bias for _, bias in layers if bias is not None]
    return torch.cat([weight for weight, _ in layers]), torch.cat(biases) if biases else None


InitializerName = Literal[
    "zeros",
    "ones",
    "identity",
    "orthogonal",
    "uniform",
    "normal",
    "truncated_normal",
    "glorot_uniform",
    "glorot_normal",
    "he_uniform",
    "he_normal",
    "lecun_uniform",
    "lecun_normal",
]

_FILLS: dict[str, Callable[[Tensor], Tensor]] = {
    "zeros": init.zeros_,
    "ones": init.ones_,
    "identity": init.eye_,
    "orthogonal": init.orthogonal_,
    "uniform": partial(init.uniform_, a=-1.0, b=1.0),
    "normal": init.normal_,
    "truncated_normal": init.trunc_normal_,
    "glorot_uniform": init.xavier_uniform_,
    "glorot_normal": init.xavier_normal_,
    "he_uniform": partial(init.kaiming_uniform_, nonlinearity="relu"),
    "he_normal": partial(init.kaiming_normal_, nonlinearity="relu"),
    "lecun_uniform": partial(init.kaiming_uniform_, nonlinearity="linear"),
    "lecun_normal": partial(init.kaiming_normal_, nonlinearity="linear"),
}


def get_initializer(spec: InitializerName | float, scale: PositiveFloat = 1.0) -> Deferred[Tensor]:
    """A function that fills a tensor in place, and returns it.

    Args:
        spec: A scheme's name, or a constant. "uniform" is within ±1, "normal" has deviation 1,
            and "truncated_normal" is that within ±2.
        scale: Multiplies the values.
    """
    if isinstance(spec, str) and spec in _FILLS:
        fill = _FILLS[spec]
    elif isinstance(spec, int | float) and math.isfinite(spec):
        fill = partial(init.constant_, val=spec)
    else:
        hint = did_you_mean(str(spec), _FILLS) or f"give a number, or one of {', '.join(_FILLS)}"
        raise SettingError(f"{spec!r} is not an initializer", "spec", hint=hint)
    return Deferred(_scaled, fill=fill, scale=scale)


def _scaled(tensor: Tensor, fill: Callable[[Tensor], Tensor], scale: float) -> Tensor:
    with torch.no_grad():
        return fill(tensor).mul_(scale)
