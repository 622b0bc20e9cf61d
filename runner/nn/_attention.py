"""Attention with several heads, and the attention sublayers of a Transformer."""

import warnings
from contextlib import nullcontext
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.nn._cpu import Packing
from runner.nn._layers import dense, side_by_side

# Beyond this many keys, the memory of the weights matters more than speed.
_LONGEST_PLAIN = 512
# A softmax along rows that fill no vector register is four times slower than one across them.
_VECTOR_LANES = 32
# All but cuDNN's, which builds a new plan for each shape, and text has a new shape at each step.
_GPU_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Torch's softmax is five times slower on rows that do not fill one vector register.
_SHORTEST_SOFTMAX, _FEWEST_PADDED = 16, 128
# A pool that must grow makes room for this many more steps at least.
_STEPS_AHEAD = 15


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


class _Pool:
    """Entries [2, heads, slots, size / heads]. It only grows, so earlier states stay valid."""

    def __init__(self, joined: Tensor, heads: int) -> None:
        dtype = torch.promote_types(joined.dtype, torch.float32)
        self.entries = joined.new_empty(2, heads, 0, joined.shape[2] // (2 * heads), dtype=dtype)
        self._used = 0

    def add(self, joined: Tensor) -> Tensor:
        """Keep keys and values [batch, time, 2 * size], and give their slots [batch, time]."""
        (batch, time, _), (_, heads, room, width) = joined.shape, self.entries.shape
        start, self._used = self._used, self._used + batch * time
        if self._used > room:
            # What is added to once will be added to again.
            spare = max(start, batch * _STEPS_AHEAD) if start else 0
            old = self.entries
            self.entries = old.new_empty(2, heads, self._used + spare, width)
            self.entries[:, :, :start] = old[:, :, :start]
        added = joined.reshape(-1, 2, heads, width).permute(1, 2, 0, 3)
        self.entries.narrow(2, start, batch * time).copy_(added)
        return torch.arange(start, self._used).view(batch, time)


class PooledKeysValues(NamedTuple):
    """As a tree of tensors it is only `slots` and `offsets`, so that is all that a search moves.

    Attributes:
        pool: The keys and values.
        slots: [batch, time]; where each position is in the pool.
        offsets: [batch, 1, time]; -inf for the keys that are hidden, and else 0.
    """

    pool: _Pool
    slots: Tensor
    offsets: Tensor | None = None

    @classmethod
    def of(cls, joined: Tensor, heads: int, mask: Tensor | None = None) -> "PooledKeysValues":
        """From keys and values side by side, [batch, time, 2 * size], and `visible`'s mask."""
        pool = _Pool(joined, heads)
        slots = pool.add(joined)
        if mask is None:
            return cls(pool, slots)
        return cls(pool, slots, torch.where(mask[:, 0], 0.0, -torch.inf).to(pool.entries))

    def extended(self, joined: Tensor) -> "PooledKeysValues":
        """With one more position, [batch, 1, 2 * size]."""
        return PooledKeysValues(self.pool, torch.cat([self.slots, self.pool.add(joined)], dim=1))

    def gathered(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
        """The keys, values and mask as `attend` takes them."""
        entries = self.pool.entries.index_select(2, self.slots.flatten()).to(dtype)
        keys, values = entries.unflatten(2, self.slots.shape).transpose(1, 2)
        return keys, values, None if self.offsets is None else self.offsets[:, None] == 0

    def attend(self, queries: Tensor) -> Tensor:
        """Contexts for one position, [rows, 1, size]. Consecutive rows may share their keys."""
        _, heads, room, width = self.pool.entries.shape
        keys, values = self.pool.entries.view(2, -1, width).unbind()
        (batch, time), count = self.slots.shape, queries.shape[0] * heads
        # Each head of each row reads its own `time` vectors: a sparse matrix, by rows.
        own_heads = _heads_of_rows(count // batch, heads)
        columns = self.slots.unsqueeze(1).add(own_heads, alpha=room).view(-1)
        starts = torch.arange(0, count * time + 1, time)
        if self.offsets is None:
            offsets = keys.new_zeros(count * time)
        else:
            offsets = self.offsets.expand(-1, count // batch, -1).contiguous().view(-1)
        _accept_sparse_tensors()
        pattern = torch.sparse_csr_tensor(
            starts, columns, offsets, (count, heads * room), check_invariants=False
        )
        queries = queries.to(keys.dtype).reshape(count, width)
        energies = torch.sparse.sampled_addmm(pattern, queries, keys.T, alpha=width**-0.5)
        weights = _softmax(energies.values().view(count, time)).reshape(-1)
        contexts = nn.functional.embedding_bag(
            columns,
            values,
            starts,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )
        return contexts.view(-1, 1, heads * width)


def can_pool(tensor: Tensor) -> bool:
    """A pool passes no gradient, and a GPU copies its keys faster than it launches more kernels."""
    return not torch.is_grad_enabled() and tensor.is_cpu and not torch.compiler.is_compiling()


@cache
def _heads_of_rows(count: int, heads: int) -> Tensor:
    return (torch.arange(count, device="cpu") % heads)[:, None]


def _softmax(energies: Tensor) -> Tensor:
    rows, time = energies.shape
    if time >= _SHORTEST_SOFTMAX or rows < _FEWEST_PADDED:
        return energies.softmax(dim=1)
    padded = nn.functional.pad(energies, (0, _SHORTEST_SOFTMAX - time), value=-torch.inf)
    return padded.softmax(dim=1)[:, :time]


@cache
def _accept_sparse_tensors() -> None:
    """Torch says once in a process that they are in beta and unchecked. No user can act on it."""
    with warnings.catch_warnings(action="ignore"):
        torch.sparse_csr_tensor([0, 1], [0], [0.0], (1, 1), check_invariants=False)


class KeysValues(NamedTuple):
    """Both are [batch, heads, time, size / heads]. `mask` says which keys are visible."""

    keys: Tensor
    values: Tensor
    mask: Tensor | None = None


# What `TransformerAttention` keeps: a tree of batch-first tensors, in the form that is quickest.
Remembered = KeysValues | PooledKeysValues


class TransformerAttention(MultiHeadProjections):
    """Multi-head attention whose keys are projected apart from its queries, to be kept."""

    def __init__(self, size: int, heads: int, dropout: float = 0.0, bias: bool = False) -> None:
        super().__init__(size, heads, bias)
        self.dropout = dropout

    def remember(self, rows: Tensor, packing: Packing) -> Remembered:
        """The keys and values of these states."""
        joined = packing.unpack(side_by_side(rows, self.key, self.value))
        if can_pool(joined):
            return PooledKeysValues.of(joined, self.heads, visible(packing.mask))
        keys, values = map(self.split, joined.chunk(2, dim=2))
        return KeysValues(keys, values, visible(packing.mask))

    def forward(self, rows: Tensor, packing: Packing, memory: Remembered) -> Tensor:
        """Attend to other states."""
        return self._attend(packing.spread(self.query(rows)), packing, memory)

    def within(self, rows: Tensor, packing: Packing) -> Tensor:
        """Let each position attend to all of its sequence."""
        queries, keys, values = self._project_all(rows, packing).chunk(3, dim=2)
        memory = KeysValues(self.split(keys), self.split(values), visible(packing.mask))
        return self._attend(queries, packing, memory)

    def causal(
        self, rows: Tensor, packing: Packing, past: Remembered | None
    ) -> tuple[Tensor, Remembered]:
        """Let each position attend to `past`, to those before it and to itself; keep them all."""
        joined, size = self._project_all(rows, packing), rows.shape[1]
        memory: Remembered
        if can_pool(joined) and joined.shape[1] == 1 and not isinstance(past, KeysValues):
            queries, new = joined.split([size, 2 * size], dim=2)
            memory = PooledKeysValues.of(new, self.heads) if past is None else past.extended(new)
        else:
            queries, keys, values = joined.chunk(3, dim=2)
            keys, values = self.split(keys), self.split(values)
            if past is not None:
                past = _unpooled(past, keys.dtype)
                keys, values = torch.cat([past.keys, keys], 2), torch.cat([past.values, values], 2)
            memory = KeysValues(keys, values)
        return self._attend(queries, packing, memory, causal=True), memory

    def _project_all(self, rows: Tensor, packing: Packing) -> Tensor:
        return packing.spread(side_by_side(rows, self.query, self.key, self.value))

    def _attend(
        self, queries: Tensor, packing: Packing, memory: Remembered, causal: bool = False
    ) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        is_pooled = isinstance(memory, PooledKeysValues) and can_pool(queries)
        if is_pooled and queries.shape[1] == 1 and not dropout:
            contexts = memory.attend(queries)  # type: ignore[union-attr]
        else:
            keys_values = _unpooled(memory, queries.dtype)
            contexts = attend(self.split(queries), *keys_values, dropout, causal)
        return self.output(packing.pack(contexts))


def _unpooled(memory: Remembered, dtype: torch.dtype) -> KeysValues:
    return memory if isinstance(memory, KeysValues) else KeysValues(*memory.gathered(dtype))
