"""The attention sublayers of a Transformer. They work on the rows of a `Packing`."""

from typing import NamedTuple

import torch
from torch import Tensor

from runner.nn._attention import MultiHeadProjections, attend, visible
from runner.nn._linear import side_by_side
from runner.nn._packing import Packing
from runner.nn._pooled import PooledKeysValues, can_pool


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
