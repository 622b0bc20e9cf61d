"""Scaled dot-product attention with several heads."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.nn._layers import dense

# Beyond this many keys, the memory of the weights matters more than speed.
_LONGEST_PLAIN = 512
# A softmax along rows that fill no vector register is four times slower than one across them.
_VECTOR_LANES = 32
# All but cuDNN's, which builds a new plan for each shape, and text has a new shape at each step.
_GPU_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class MultiHeadProjections(nn.Module):
    """The four projections around `attend`."""

    def __init__(self, size: int, heads: int, bias: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (dense(size, size, bias) for _ in range(4))
        for layer in self.query, self.key, self.value:
            # As if the three were one matrix; attention then starts out less peaked.
            nn.init.xavier_uniform_(layer.weight, gain=0.5**0.5)
        if heads == 1:
            # Weights of format 1 have no projections for a single head. They load as identities.
            for layer in self.query, self.key, self.value, self.output:
                vars(layer)["added_in_format"] = 2

    def split(self, states: Tensor) -> Tensor:
        """[batch, time, size] as [batch, heads, time, size / heads]."""
        return states.unflatten(2, (self.heads, -1)).transpose(1, 2)


def visible(mask: Tensor) -> Tensor:
    """A mask [batch, time] of keys in the form that `attend` takes."""
    # Some fused kernels give NaN where nothing is visible. Padding is zeros, so show one of those.
    first = mask[:, :1] | ~mask.any(dim=1, keepdim=True)
    return torch.cat([first, mask[:, 1:]], dim=1)[:, None, None, :]


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
) -> Tensor:
    """Contexts [rows, time, size] from inputs of [batch, heads, time, size / heads].

    The queries may have several consecutive rows for each row of keys, as a beam does. With
    `causal` they are the last positions of the keys, and see nothing later than themselves.
    `mask`, [batch, 1, 1, keys], is true for the visible keys. Each query must see at least one.
    """
    rows, heads, time, width = queries.shape
    group = rows // keys.shape[0]  # `len` would fix the batch size of an export.
    if group > 1:
        queries = queries.unflatten(0, (-1, group)).transpose(1, 2).flatten(2, 3)
    length = keys.shape[2]
    # On a CPU the fused kernel is up to seven times slower than plain products in bfloat16.
    plain = keys.is_cpu and keys.dtype != torch.float32 and length <= _LONGEST_PLAIN
    if time == 1:
        causal = False
    elif causal and (plain or time < length or mask is not None or group > 1):
        past = torch.ones(time, length, dtype=torch.bool, device=keys.device).tril(length - time)
        past = past.repeat(group, 1) if group > 1 else past
        mask, causal = past if mask is None else mask & past, False
    if plain:
        contexts = _plain_attention(queries, keys, values, mask, dropout)
    else:
        with sdpa_kernel(_GPU_KERNELS) if keys.is_cuda else nullcontext():
            contexts = nn.functional.scaled_dot_product_attention(
                queries, keys, values, mask, dropout, is_causal=causal
            )
    return contexts.transpose(1, 2).reshape(rows, time, heads * width)


def _plain_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, dropout: float
) -> Tensor:
    energies = (queries.contiguous() @ keys.contiguous().mT).mul_(keys.shape[3] ** -0.5)
    if mask is not None:
        energies += torch.where(mask, 0.0, -torch.inf).to(energies.dtype)
    if keys.shape[2] < _VECTOR_LANES:
        weights = energies.movedim(3, 0).softmax(dim=0).movedim(0, 3).contiguous()
    else:
        weights = energies.softmax(dim=3)
    return (nn.functional.dropout(weights, dropout) if dropout else weights) @ values
