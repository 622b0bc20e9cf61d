"""Keys and values that stay where they were written, however a search reorders or drops rows."""

import warnings
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

# Torch's softmax is five times slower on rows that do not fill one vector register.
_SHORTEST_SOFTMAX = 16
# A pool that must grow makes room for this many more steps at least.
_STEPS_AHEAD = 15


class _Pool:
    """Entries [slots, 2, heads, size / heads]. It only grows, so earlier states stay valid."""

    def __init__(self, entries: Tensor) -> None:
        self.entries, self._used = entries, len(entries)

    def add(self, entries: Tensor) -> Tensor:
        start, self._used = self._used, self._used + len(entries)
        if self._used > len(self.entries):
            room = max(start, len(entries) * _STEPS_AHEAD)
            old, self.entries = (
                self.entries,
                self.entries.new_empty(self._used + room, *entries.shape[1:]),
            )
            self.entries[:start] = old[:start]
        self.entries[start : self._used] = entries
        return torch.arange(start, self._used)


class PooledKeysValues(NamedTuple):
    """As a tree of tensors it is only `slots` and `mask`, so that is all that a search moves.

    Attributes:
        pool: The keys and values.
        slots: [batch, time]; where each position is in the pool.
        mask: [batch, 1, 1, time]; which keys are visible.
    """

    pool: _Pool
    slots: Tensor
    mask: Tensor | None = None

    @classmethod
    def of(cls, joined: Tensor, heads: int, mask: Tensor | None = None) -> "PooledKeysValues":
        """From keys and values side by side, [batch, time, 2 * size]."""
        batch, time, _ = joined.shape
        entries = joined.to(torch.promote_types(joined.dtype, torch.float32)).contiguous()
        pool = _Pool(entries.view(batch * time, 2, heads, -1))
        return cls(pool, torch.arange(batch * time).view(batch, time), mask)

    def extended(self, joined: Tensor) -> "PooledKeysValues":
        """With one more position, [batch, 1, 2 * size]."""
        added = self.pool.add(joined.view(len(joined), *self.pool.entries.shape[1:]))
        return PooledKeysValues(self.pool, torch.cat([self.slots, added[:, None]], dim=1))

    def gathered(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
        """The keys, values and mask as `attend` takes them."""
        entries = self.pool.entries.index_select(0, self.slots.flatten()).to(dtype)
        keys, values = entries.unflatten(0, self.slots.shape).permute(2, 0, 3, 1, 4)
        return keys, values, self.mask

    def attend(self, queries: Tensor) -> Tensor:
        """Contexts for one position, [rows, 1, size]. Consecutive rows may share their keys."""
        _, _, heads, width = self.pool.entries.shape
        vectors = self.pool.entries.view(-1, width)
        (batch, time), count = self.slots.shape, len(queries) * heads
        # Each head of each row reads its own `time` vectors: a sparse matrix, by rows.
        own_head = (torch.arange(count // batch) % heads)[:, None]
        columns = own_head.add(self.slots[:, None], alpha=2 * heads).view(-1)
        starts = torch.arange(0, count * time + 1, time)
        offsets = vectors.new_zeros(batch, count // batch, time)
        if self.mask is not None:
            offsets += torch.where(self.mask[:, 0], 0.0, -torch.inf)
        _accept_sparse_tensors()
        pattern = torch.sparse_csr_tensor(
            starts, columns, offsets.view(-1), (count, len(vectors)), check_invariants=False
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


def _softmax(energies: Tensor) -> Tensor:
    time = energies.shape[1]
    if time >= _SHORTEST_SOFTMAX:
        return energies.softmax(dim=1)
    padded = nn.functional.pad(energies, (0, _SHORTEST_SOFTMAX - time), value=-torch.inf)
    return padded.softmax(dim=1)[:, :time]


@cache
def _accept_sparse_tensors() -> None:
    """Torch says once in a process that they are in beta, which is nothing a user can act on."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1).to_sparse_csr()
