"""The attention sublayers of a Transformer. They work on the rows of a `Packing`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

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
        joined = packing.unpack(_project(rows, self.key, self.value))
        keys, values = map(self.split, joined.chunk(2, dim=2))
        return KeysValues(keys, values, visible(packing.mask))

    def forward(self, rows: Tensor, packing: Packing, memory: KeysValues) -> Tensor:
        """Attend to other states."""
        return self._attend(self.split(packing.spread(self.query(rows))), packing, memory)

    def within(self, rows: Tensor, packing: Packing) -> Tensor:
        """Let each position attend to all of its sequence."""
        queries, keys, values = self._project_all(rows, packing)
        return self._attend(queries, packing, KeysValues(keys, values, visible(packing.mask)))

    def causal(
        self, rows: Tensor, packing: Packing, past: KeysValues | None
    ) -> tuple[Tensor, KeysValues]:
        """Let each position attend to `past`, to those before it and to itself; keep them all."""
        queries, keys, values = self._project_all(rows, packing)
        if past is not None:
            keys, values = torch.cat([past.keys, keys], 2), torch.cat([past.values, values], 2)
        memory = KeysValues(keys, values)
        return self._attend(queries, packing, memory, causal=True), memory

    def _project_all(self, rows: Tensor, packing: Packing) -> list[Tensor]:
        joined = packing.spread(_project(rows, self.query, self.key, self.value))
        return [self.split(each) for each in joined.chunk(3, dim=2)]

    def _attend(
        self, queries: Tensor, packing: Packing, memory: KeysValues, causal: bool = False
    ) -> Tensor:
        contexts = attend(queries, *memory, self.dropout if self.training else 0.0, causal)
        return self.output(packing.pack(contexts))


def _project(rows: Tensor, *layers: nn.Module) -> Tensor:
    """The layers' outputs side by side, from one product if they are plain linear ones."""
    linear = [layer for layer in layers if type(layer) is nn.Linear]
    if len(linear) < len(layers):
        return torch.cat([layer(rows) for layer in layers], dim=1)
    bias = None if linear[0].bias is None else torch.cat([layer.bias for layer in linear])
    return nn.functional.linear(rows, torch.cat([layer.weight for layer in linear]), bias)
