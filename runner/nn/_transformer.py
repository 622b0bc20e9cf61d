"""The attention sublayers of a Transformer. They work on the rows of a `Packing`."""

from typing import NamedTuple

import torch
from torch import Tensor

from runner.nn._attention import MultiHeadProjections, attend, visible
from runner.nn._packing import Packing


class KeysValues(NamedTuple):
    """Both are [batch, heads, time, size / heads]. `mask` says which keys are visible."""

    keys: Tensor
    values: Tensor
    mask: Tensor | None = None


class TransformerAttention(MultiHeadProjections):
    """Multi-head attention whose keys are projected apart from its queries, to be kept."""

    def __init__(self, size: int, heads: int, dropout: float = 0.0, bias: bool = False) -> None:
        super().__init__(size, heads, bias)
        self.dropout = dropout

    def remember(self, rows: Tensor, packing: Packing) -> KeysValues:
        """The keys and values of these states."""
        keys, values = (self.split(packing.unpack(each(rows))) for each in (self.key, self.value))
        return KeysValues(keys, values, visible(packing.mask))

    def extend(self, past: KeysValues | None, rows: Tensor, packing: Packing) -> KeysValues:
        """The keys and values of `past` and then of these states, for causal attention."""
        keys, values = (self.split(packing.unpack(each(rows))) for each in (self.key, self.value))
        if past is None:
            return KeysValues(keys, values)
        return KeysValues(torch.cat([past.keys, keys], 2), torch.cat([past.values, values], 2))

    def forward(
        self, rows: Tensor, packing: Packing, memory: KeysValues, causal: bool = False
    ) -> Tensor:
        queries = self.split(packing.unpack(self.query(rows)))
        contexts = attend(queries, *memory, self.dropout if self.training else 0.0, causal)
        return self.output(packing.pack(contexts))
