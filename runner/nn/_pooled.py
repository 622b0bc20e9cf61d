"""Keys and values that stay where they were written, however a search reorders or drops rows."""

import warnings
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

# Torch's softmax is five times slower on rows that do not fill one vector register.
_SHORTEST_SOFTMAX, _FEWEST_PADDED = 16, 128
# A pool that must grow makes room for this many more steps at least.
_STEPS_AHEAD = 15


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
