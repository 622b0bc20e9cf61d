"""Additive attention."""

from typing import Any, NamedTuple

from torch import Tensor

from runner.arguments import Fraction, PositiveInt
from runner.attention._base import Attended, BaseAttention, Query
from runner.graph import Grid, SequencePart, SpatialPart, States, states_of
from runner.nn import Dropout, dense, masked_softmax
from runner.nn._additive import additive_energies
from runner.nn._tensors import compute_dtype


class Memory(NamedTuple):
    keys: Tensor
    values: Tensor
    mask: Tensor


class Attention(BaseAttention):
    """Bahdanau's attention: the energy of a position is v · tanh(W key + U query + b).

    Args:
        encoder: What it attends to.
        dropout: Applies to the encoder's states.
        state_size: The width inside the tanh; by default the encoder's.
    """

    def __init__(
        self,
        encoder: SequencePart | SpatialPart,
        dropout: Fraction = 0.0,
        state_size: PositiveInt | None = None,
    ) -> None:
        super().__init__(encoder=encoder)
        self.encoder = self.attends_to = encoder
        self.size, self.size_source = encoder.size, encoder.size_source
        self.state_size = state_size or encoder.size
        self.dropout = Dropout(dropout)
        self.key = dense(self.size, self.state_size)
        self.energy = dense(self.state_size, 1, bias=False)

    def build(self, query_size: int, input_size: int) -> None:
        self.query = dense(query_size, self.state_size, bias=False)

    def forward(self, encoder: States | Grid) -> Memory:
        states = states_of(encoder)
        # Cast here, or each step would.
        values = self.dropout(states.values.to(compute_dtype(states.values)))
        return Memory(self.key(values), values, states.mask)

    def attend(self, memory: Memory, state: Any, query: Query) -> Attended:
        rows, time, _ = query.state.shape
        # [batch, queries of the example, state_size]
        queries = self.query(query.state).reshape(len(memory.keys), -1, self.state_size)
        energies = additive_energies(memory.keys, queries, self.energy.weight)
        weights = masked_softmax(energies, memory.mask[:, None])
        context = weights @ memory.values
        return Attended(context.reshape(rows, time, -1), weights.reshape(rows, time, -1))
