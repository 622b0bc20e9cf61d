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
    """Entries [slots, 2, heads, size / heads]. It only grows, so earlier states stay valid."""

    def __init__(self, entries: Tensor) -> None:
        self.entries, self._used = entries, len(entries)

    def add(self, entries: Tensor) -> Tensor:
        start, self._used = self._used, self._used + entries.shape[0]
        if self._used > self.entries.shape[0]:
            room = max(start, len(entries) * _STEPS_AHEAD)
            old, self.entries = (
                self.entries,
                self.entries.new_empty(self._used + room, *entries.shape[1:]),
            )
            self.entries[:start] = old[:start]
        self.entries[start : self._used] = entries
        return torch.arange(start, self._used)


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
        batch, time, _ = joined.shape
        entries = joined.to(torch.promote_types(joined.dtype, torch.float32)).contiguous()
        pool = _Pool(entries.view(batch * time, 2, heads, -1))
        offsets = None if mask is None else torch.where(mask[:, 0], 0.0, -torch.inf).to(entries)
        return cls(pool, torch.arange(batch * time).view(batch, time), offsets)

    def extended(self, joined: Tensor) -> "PooledKeysValues":
        """With one more position, [batch, 1, 2 * size]."""
        added = self.pool.add(joined.view(-1, *self.pool.entries.shape[1:]))
        return PooledKeysValues(self.pool, torch.cat([self.slots, added[:, None]], dim=1))

    def gathered(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
        """The keys, values and mask as `attend` takes them."""
        entries = self.pool.entries.index_select(0, self.slots.flatten()).to(dtype)
        keys, values = entries.unflatten(0, self.slots.shape).permute(2, 0, 3, 1, 4)
        return keys, values, None if self.offsets is None else self.offsets[:, None] == 0

    def attend(self, queries: Tensor) -> Tensor:
        """Contexts for one position, [rows, 1, size]. Consecutive rows may share their keys."""
        _, _, heads, width = self.pool.entries.shape
        vectors = self.pool.entries.view(-1, width)
        (batch, time), count = self.slots.shape, queries.shape[0] * heads
        # Each head of each row reads its own `time` vectors: a sparse matrix, by rows.
        own_heads = _heads_of_rows(count // batch, heads)
        columns = own_heads.add(self.slots.unsqueeze(1), alpha=2 * heads).view(-1)
        starts = torch.arange(0, count * time + 1, time)
        if self.offsets is None:
            offsets = vectors.new_zeros(count * time)
        else:
            offsets = self.offsets.expand(-1, count // batch, -1).contiguous().view(-1)
        _accept_sparse_tensors()
        pattern = torch.sparse_csr_tensor(
            starts, columns, offsets, (count, vectors.shape[0]), check_invariants=False
        )
        queries = queries.to(vectors.dtype).reshape(count, width)
        energies = torch.sparse.sampled_addmm(pattern, queries, vectors.T, alpha=width**-0.5)
        weights = _softmax(energies.values().view(count, time)).reshape(-1)
        contexts = nn.functional.embedding_bag(
            columns,
            vectors[heads:],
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
    """Torch says once in a process that they are in beta, which is nothing a user can act on."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1).to_sparse_csr()
