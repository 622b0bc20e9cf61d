"""Scaled dot-product attention for the recurrent decoder."""

from typing import Any

from torch import Tensor, nn

from runner.arguments import Fraction, PositiveInt
from runner.attention._base import Attended, BaseAttention, Query
from runner.attention._feed_forward import Memory
from runner.graph import Grid, SequencePart, SpatialPart, States, states_of
from runner.graph._sizes import require_divisible, require_equal_sizes
from runner.nn import Dropout, dense, masked_softmax


class MultiHeadAttention(BaseAttention):
    """Scaled dot-product attention. Its weights are the mean of its heads'.

    One head has no projections, so the decoder must then be as wide as the keys.

    Args:
        n_heads: It must divide the widths of the keys and the values.
        keys_encoder: What the query is compared with.
        values_encoder: What is summed; by default the keys. A key past its end has a value of zero.
        dropout: Applies to the weights.
    """

    def __init__(
        self,
        n_heads: PositiveInt,
        keys_encoder: SequencePart | SpatialPart,
        values_encoder: SequencePart | SpatialPart | None = None,
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__(keys=keys_encoder, values=values_encoder)
        values_encoder = keys_encoder if values_encoder is None else values_encoder
        for encoder in keys_encoder, values_encoder:
            require_divisible(encoder.size, encoder.size_source, n_heads, "n_heads")
        self.n_heads, self.attends_to = n_heads, keys_encoder
        self.keys_encoder, self.values_encoder = keys_encoder, values_encoder
        self.size, self.size_source = values_encoder.size, values_encoder.size_source
        self.dropout = Dropout(dropout)
        self.key = self._projection(keys_encoder.size, keys_encoder.size)
        self.value = self._projection(self.size, self.size)
        self.output = self._projection(self.size, self.size)

    def build(self, query_size: int, input_size: int) -> None:
        if self.n_heads == 1:
            what = f"the state that queries '{self.name}'"
            require_equal_sizes(f"the width of {what}", query_size, "rnn_size", self.keys_encoder)
        self.query = self._projection(query_size, self.keys_encoder.size)

    def forward(self, keys: States | Grid, values: States | Grid | None) -> Memory:
        states = states_of(keys)
        summed = states.values if values is None else states_of(values).values
        summed = nn.functional.pad(summed, (0, 0, 0, states.mask.shape[1] - summed.shape[1]))
        compared, summed = self._split(self.key(states.values)), self._split(self.value(summed))
        return Memory(compared.contiguous(), summed.contiguous(), states.mask)

    def attend(self, memory: Memory, state: Any, query: Query) -> Attended:
        rows, time, _ = query.state.shape
        # [batch, heads, queries of the example, width]
        queries = self._split(
            self.query(query.state).reshape(len(memory.keys), -1, self.keys_encoder.size)
        )
        energies = queries @ memory.keys.mT * queries.shape[3] ** -0.5
        weights = masked_softmax(energies, memory.mask[:, None, None])
        context = (self.dropout(weights) @ memory.values).transpose(1, 2).reshape(rows, time, -1)
        return Attended(self.output(context), weights.mean(dim=1).reshape(rows, time, -1))

    def _projection(self, input_size: int, size: int) -> nn.Module:
        return dense(input_size, size, bias=False) if self.n_heads > 1 else nn.Identity()

    def _split(self, states: Tensor) -> Tensor:
        return states.unflatten(2, (self.n_heads, -1)).transpose(1, 2)


class ScaledDotProdAttention(MultiHeadAttention):
    """A `MultiHeadAttention` with one head, and so without parameters."""

    def __init__(
        self,
        keys_encoder: SequencePart | SpatialPart,
        values_encoder: SequencePart | SpatialPart | None = None,
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__(1, keys_encoder, values_encoder, dropout)
