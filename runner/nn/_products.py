"""Products with a matrix that does not change, which can therefore be laid out in advance."""

from collections.abc import Callable
from functools import cache, lru_cache

import torch
from torch import Tensor, nn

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
