"""The tricks that make training and search fast on a CPU. Each is tested against plain torch."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from runner.nn._tensors import compute_dtype

# oneDNN compiles and keeps a kernel for each shape it meets, so row counts are rounded up.
ROW_MULTIPLE = 64

# Below this many elements, `bernoulli_` costs too little to matter.
_FEW_FOR_DROPOUT = 8192
# How many places in the noise a mask may begin at, and how long it may be.
_STARTS = 1 << 20
_LONGEST = 1 << 22

# Below this many elements, the further calls cost more than they save.
_FEW_FOR_TANH = 1 << 14

# With fewer elements inside the tanh, the further calls cost more than they save.
_FEW_FOR_ENERGIES = 1 << 16

# On a CPU, the maximum of a block is ten times as fast for each number as `topk` or `argmax`.
_BLOCK = 64
# Below this many scores, the further operators cost more than they save.
_FEW_FOR_TOP = 1 << 15

# From rows [count, inputs] to [count, outputs].
Product = Callable[[Tensor], Tensor]

# A smaller matrix does not repay the compiling of oneDNN's kernels.
_FEWEST_PACKED = 1 << 16
# oneDNN chooses its layout for a number of rows. Any other number then works too.
_USUAL_ROWS = 128
# oneDNN is quick only with unsigned inputs, so their zero is here.
_ZERO = 128
# Rounding takes six passes, so it goes by pieces of this many numbers, which stay in the cache.
_CACHED = 1 << 18


class Packing:
    """Moves between [batch, time, size] and [rows, size] for one mask of [batch, time].

    Use the rows for work that treats each position alone. There may be more rows than real
    positions; `unpack` ignores those, and gives zeros for padding.
    """

    def __init__(self, mask: Tensor, full: bool = False) -> None:
        """`full` promises that there is no padding, which leaves nothing to do."""
        self.mask, self._full = mask, full
        self._moves: tuple[_Move, _Move] | None = None
        # Counting positions would make a GPU wait, and it has less to gain.
        eager_cpu = mask.is_cpu and not torch.compiler.is_compiling()
        if eager_cpu and not full and mask.numel() > ROW_MULTIPLE:
            flat = mask.reshape(-1)
            real = flat.nonzero()[:, 0]
            filler = torch.arange(len(real), max(len(real), 1) + -max(len(real), 1) % ROW_MULTIPLE)
            self._moves = (
                _Move(torch.cat([real, torch.zeros_like(filler)]), filler),
                _Move((flat.cumsum(0) - 1).clamp_(min=0), (~flat).nonzero()[:, 0]),
            )

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return _gather(rows, *self._moves) if self._moves else rows

    def unpack(self, rows: Tensor) -> Tensor:
        padded = self.spread(rows)
        return padded if self._full or self._moves else padded.masked_fill(~self.mask[..., None], 0)

    def spread(self, rows: Tensor) -> Tensor:
        """As `unpack`, where any finite numbers will do for padding."""
        moved = _gather(rows, *reversed(self._moves)) if self._moves else rows
        return moved.unflatten(0, self.mask.shape)


class _Move(NamedTuple):
    sources: Tensor
    blanks: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.sources).index_fill_(0, self.blanks, 0)


def _gather(rows: Tensor, move: _Move, opposite: _Move) -> Tensor:
    # Torch 2.11 compiles `_Gather` to a wrong gradient.
    return move(rows) if torch.compiler.is_compiling() else _Gather.apply(rows, move, opposite)


class _Gather(torch.autograd.Function):
    """No row is used twice, so the gradient is the opposite move and needs no `index_add`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, move: _Move, opposite: _Move) -> Tensor:
        ctx.opposite = opposite
        return move(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.opposite(gradient), None, None


class Dropout(nn.Dropout):
    """`torch.nn.Dropout`, whose masks on a CPU are random stretches of noise that is drawn once.

    Torch's seed chooses them. The elements of a mask are independent, as usual.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        if not input.is_cpu or torch.compiler.is_compiling():
            return super().forward(input)
        if input.numel() < _FEW_FOR_DROPOUT or self.p > 0.99:
            return super().forward(input)
        return input * _mask(input, self.p)


def _mask(like: Tensor, probability: float) -> Tensor:
    noise, size = _noise(probability, like.dtype), like.numel()
    starts = torch.randint(_STARTS, (-(-size // _LONGEST),)).tolist()
    pieces = [noise[at : at + min(_LONGEST, size - n * _LONGEST)] for n, at in enumerate(starts)]
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(like.shape)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _noise(probability: float, dtype: torch.dtype) -> Tensor:
    kept = np.random.default_rng(0).random(_STARTS + _LONGEST, np.float32) >= probability
    return torch.from_numpy(kept).to(dtype).div_(1 - probability)


def tanh(values: Tensor) -> Tensor:
    """`torch.tanh`, to within 1e-6. For float32 on an AMD CPU it is three times as fast."""
    eager_cpu = values.is_cpu and not torch.compiler.is_compiling()
    if eager_cpu and values.dtype == torch.float32 and values.numel() >= _FEW_FOR_TANH:
        return _TanhViaSigmoid.apply(values)
    return values.tanh()


class _TanhViaSigmoid(torch.autograd.Function):
    """Torch leaves tanh to Intel's library, and has a vectorised sigmoid of its own."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        result = values.mul(2).sigmoid_().mul_(2).sub_(1)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *ctx.saved_tensors)


def additive_energies(keys: Tensor, queries: Tensor, weight: Tensor) -> Tensor:
    """`weight` · tanh(key + query) for each pair, as [batch, queries, positions].

    Args:
        keys: [batch, positions, size].
        queries: [batch, queries, size].
        weight: [1, size].
    """
    eager_cpu = keys.is_cpu and not torch.compiler.is_compiling()
    if not eager_cpu or keys.numel() * queries.shape[1] < _FEW_FOR_ENERGIES:
        return nn.functional.linear((keys[:, None] + queries[:, :, None]).tanh_(), weight)[..., 0]
    dtype = compute_dtype(keys)
    return _EnergiesViaSigmoid.apply(keys.to(dtype), queries.to(dtype), weight.to(dtype))


class _EnergiesViaSigmoid(torch.autograd.Function):
    """tanh(x) = 2 sigmoid(2x) - 1 is quicker, and its factors can go on the small tensors."""

    @staticmethod
    def forward(ctx: Any, keys: Tensor, queries: Tensor, weight: Tensor) -> Tensor:
        hidden = torch.add(2 * queries[:, :, None], keys[:, None], alpha=2).sigmoid_()
        ctx.save_for_backward(hidden, weight)
        return nn.functional.linear(hidden, 2 * weight, -weight.sum(dim=1))[..., 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden, weight = ctx.saved_tensors
        to_weight = 2 * (gradient.reshape(1, -1) @ hidden.flatten(0, 2)) - gradient.sum()
        inner = torch.ops.aten.sigmoid_backward(4 * gradient[..., None], hidden)
        to_queries = inner.sum(dim=2).mul_(weight)
        to_keys = (inner[:, 0] if inner.shape[1] == 1 else inner.sum(dim=1)).mul_(weight)
        return to_keys, to_queries, to_weight


def top_scores(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` greatest of each row of [rows, choices], in falling order, and their indices.

    With a `count` of 1, the first of equal scores wins.
    """
    rows, choices = scores.shape
    whole = choices // _BLOCK
    if not scores.is_cpu or scores.numel() < _FEW_FOR_TOP or whole < 4 * count:
        return _plainly(scores, count)
    # Each of the greatest is in one of the blocks with the greatest maxima, or after the last.
    blocks = scores[:, : whole * _BLOCK].unflatten(1, (whole, _BLOCK))
    _, best = _plainly(blocks.amax(dim=2), count)
    indices = (best[..., None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    if choices % _BLOCK:
        indices = torch.cat([indices, torch.arange(whole * _BLOCK, choices).expand(rows, -1)], 1)
    values, places = _plainly(scores.gather(1, indices), count)
    return values, indices.gather(1, places)


def _plainly(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values, indices = scores.max(dim=1, keepdim=True) if count == 1 else scores.topk(count, dim=1)
    return values, indices


class ReusedLinear:
    """For one pass, of at most `steps` calls, each on inputs [rows, size].

    The weight is cast once. Its gradient is one product over all steps, where autograd would
    make one for each step and add them up in the reduced precision.
    """

    def __init__(self, weight: Tensor, bias: Tensor, rows: int, steps: int) -> None:
        self._weight = weight.detach().to(compute_dtype(weight))
        self._inputs: list[Tensor] = []
        self._biases = _Biases.apply(weight, bias.to(self._weight.dtype), rows, steps, self._inputs)

    def __call__(self, inputs: Tensor) -> Tensor:
        bias, inputs = self._biases[len(self._inputs)], inputs.to(self._weight.dtype)
        self._inputs.append(inputs.detach())
        return _Step.apply(inputs, self._weight, bias)


class _Biases(torch.autograd.Function):
    """A bias [rows, outputs] for each step. Their gradients are those of the steps' results."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor, rows: int, steps: int, inputs: list[Tensor]
    ) -> tuple[Tensor, ...]:
        ctx.inputs = inputs
        return tuple(bias.expand(rows, -1) for _ in range(steps))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        outer = torch.cat(gradients[: len(ctx.inputs)])
        to_weight = outer.T @ torch.cat(ctx.inputs) if ctx.needs_input_grad[0] else None
        return to_weight, outer.sum(dim=0), None, None, None


class _Step(torch.autograd.Function):
    """As `addmm`, but a second derivative, which would miss the weight, is an error."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.addmm(bias, inputs, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor]:
        (weight,) = ctx.saved_tensors
        return gradient @ weight if ctx.needs_input_grad[0] else None, None, gradient


def float_product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Product:
    """A linear layer in this type: with oneDNN's layout where that works, else plainly."""
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if weight.is_cpu and weight.numel() >= _FEWEST_PACKED and _can_pack(dtype):
        return _packed_product(weight, bias)
    return lambda rows: nn.functional.linear(rows, weight, bias)


def int8_product(weight: Tensor, bias: Tensor | None) -> Product:
    """A linear layer on 8-bit numbers, with a scale for each output and for each row of input."""
    levels = int8_levels()
    if levels is None or not weight.is_cpu:
        raise ValueError("int8 needs an x86 CPU, and a build of torch with oneDNN")
    return _int8_product(weight.float(), None if bias is None else bias.float(), levels)


@cache
def int8_levels() -> int | None:
    """The greatest weight that this CPU multiplies exactly, or None if it cannot use int8."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    # Without VNNI, pairs of products are summed in 16 bits, which only 7-bit weights cannot fill.
    ones = torch.ones(64, 64, dtype=torch.float32, device="cpu")
    working = (
        levels
        for levels in (127, 63)
        if _works(lambda levels=levels: _int8_product(ones, None, levels), ones)  # type: ignore[misc]
    )
    return next(working, None)


@cache
def _can_pack(dtype: torch.dtype) -> bool:
    ones = torch.ones(64, 64, dtype=dtype, device="cpu")
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and _works(lambda: _packed_product(ones, None), ones)


def _works(prepare: Callable[[], Product], ones: Tensor) -> bool:
    """The operators are private to torch, so each is tried before it is trusted."""
    try:
        return bool(((prepare()(ones) - len(ones)).abs() < 0.01).all())
    except (AttributeError, RuntimeError, TypeError):
        return False


def _packed_product(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    multiply, dtype = torch.ops.mkldnn._linear_pointwise.default, weight.dtype

    def product(rows: Tensor) -> Tensor:
        rows = rows if rows.dtype == dtype else rows.to(dtype)
        return multiply(rows.contiguous(), packed, bias, "none", [], "")

    return _in_few_shapes(product)


def _int8_product(weight: Tensor, bias: Tensor | None, levels: int) -> Product:
    peaks = _peaks(weight)
    whole = (weight * (levels / peaks)).round_().to(torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(whole, [_USUAL_ROWS, weight.shape[1]])
    steps = peaks[:, 0] / levels
    matrix = packed, steps, torch.zeros_like(steps, dtype=torch.long)
    # No bias, no scale or zero of the output, float32, and no activation.
    ending: tuple[object, ...] = None, 1.0, 0, torch.float32, "none", [], ""
    multiply = torch.ops.onednn.qlinear_pointwise.default
    # A cast cuts off the fraction, so the half makes it round.
    shift = weight.new_tensor(_ZERO + 0.5)

    def rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
        peaks = _peaks(rows)
        # The cast is three times as fast by way of int16.
        return shift.add(rows.div(peaks), alpha=127).short().byte(), peaks

    def product(rows: Tensor) -> Tensor:
        rows = rows.float().contiguous()
        if rows.numel() <= 2 * _CACHED:
            whole, peaks = rounded(rows)
        else:
            pieces = map(rounded, rows.split(max(1, _CACHED // rows.shape[1])))
            whole, peaks = map(torch.cat, zip(*pieces, strict=True))
        outputs = multiply(whole, 1 / 127, _ZERO, *matrix, *ending)
        if bias is None:
            return outputs.mul_(peaks)
        return torch.addcmul(bias, outputs, peaks, out=outputs)

    return _in_few_shapes(product)


def _peaks(rows: Tensor) -> Tensor:
    return rows.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30)


def _in_few_shapes(product: Product) -> Product:
    """Round the number of rows up, since oneDNN takes a millisecond to compile for each."""

    def padded(rows: Tensor) -> Tensor:
        count = rows.shape[0]
        sources = _repeating_the_last(count)
        return product(rows) if sources is None else product(rows.index_select(0, sources))[:count]

    return padded


@lru_cache(16)
def _repeating_the_last(count: int) -> Tensor | None:
    """Indices that fill up to a power of two, or to a multiple of a growing step."""
    power = 1 << (count - 1).bit_length()
    step = power if count <= 16 else 16 if count <= 64 else max(32, power // 16)
    missing = -count % step
    return torch.arange(count + missing, device="cpu").clamp_(max=count - 1) if missing else None
