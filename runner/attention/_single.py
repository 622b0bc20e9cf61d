"""Attention over one source: additive, dot-product, with coverage, or constant."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from runner.arguments import Fraction, PositiveFloat, PositiveInt
from runner.attention._base import Attended, BaseAttention, Query
from runner.graph import (
    Encoded,
    Grid,
    SequencePart,
    SpatialPart,
    States,
    VectorPart,
    require_divisible,
    require_equal_sizes,
    states_of,
    vector_of,
)
from runner.nn import Dropout, additive_energies, compute_dtype, dense, masked_softmax, scan, tanh


class Memory(NamedTuple):
    """What an attention computes once for a batch, before decoding starts."""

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
        # Cast once here, so that autocast does not do it again at every step.
        values = self.dropout(states.values.to(compute_dtype(states.values)))
        return Memory(self.key(values), values, states.mask)

    def attend(self, memory: Memory, state: Any, query: Query) -> Attended:
        rows, time, _ = query.state.shape
        # Group the rows of a beam by example: [batch, queries per example, state_size].
        queries = self.query(query.state).reshape(len(memory.keys), -1, self.state_size)
        energies = additive_energies(memory.keys, queries, self.energy.weight)
        weights = masked_softmax(energies, memory.mask[:, None])
        context = weights @ memory.values
        return Attended(context.reshape(rows, time, -1), weights.reshape(rows, time, -1))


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
        # Group the rows of a beam by example: [batch, heads, queries per example, width].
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


# Coverage is divided by a sigmoid's value, which must therefore not round to zero.
_LEAST_SHARE = 1e-4


class _CoverageMemory(NamedTuple):
    """A `Memory` with the fertility [batch, positions] of each position."""

    keys: Tensor
    values: Tensor
    mask: Tensor
    fertility: Tensor


class CoverageAttention(Attention):
    """Additive attention that also sees each position's earlier weights (Tu et al., 2016).

    Their sum is divided by the position's fertility, which is predicted from its state.

    Args:
        encoder: What it attends to.
        dropout: Applies to the encoder's states.
        state_size: The width inside the tanh; by default the encoder's.
        max_fertility: The greatest fertility.
    """

    def __init__(
        self,
        encoder: SequencePart | SpatialPart,
        dropout: Fraction = 0.0,
        state_size: PositiveInt | None = None,
        max_fertility: PositiveFloat = 5,
    ) -> None:
        super().__init__(encoder, dropout, state_size)
        self.max_fertility = max_fertility
        self.fertility = dense(self.size, 1, bias=False)
        self.coverage = dense(1, self.state_size, bias=False)

    def forward(self, encoder: States | Grid) -> _CoverageMemory:  # type: ignore[override]
        keys, values, mask = super().forward(encoder)
        share = self.fertility(values)[..., 0].float().sigmoid().clamp(min=_LEAST_SHARE)
        return _CoverageMemory(keys, values, mask, self.max_fertility * share)

    def initial_state(self, memory: _CoverageMemory) -> Tensor:
        return memory.fertility.new_zeros(memory.mask.shape)

    def attend(self, memory: Any, state: Tensor, query: Query) -> Attended:
        rows, time, _ = query.state.shape
        queries = {"query": self.query(query.state)}
        scanned = scan(self._step, queries, {"covered": state}, {"memory": memory})
        weights = scanned["weights"]
        context = weights.reshape(len(memory.keys), -1, weights.shape[2]) @ memory.values
        return Attended(context.reshape(rows, time, -1), weights, scanned.final["covered"])

    def _step(self, query: Tensor, covered: Tensor, memory: _CoverageMemory) -> dict[str, Tensor]:
        batch, positions = memory.mask.shape
        # The sum inside the tanh is [batch, rows per example, positions, state_size].
        used = covered.reshape(batch, -1, positions) / memory.fertility[:, None]
        hidden = memory.keys[:, None] + query.reshape(batch, -1, 1, self.state_size)
        energies = self.energy(tanh(hidden + self.coverage(used[..., None])))[..., 0]
        weights = masked_softmax(energies, memory.mask[:, None]).flatten(0, 1)
        return {"weights": weights, "covered": covered + weights}


class StatefulContext(BaseAttention):
    """Gives the decoder an encoder's vector at every step.

    Args:
        encoder: The part whose vector is the context.
    """

    def __init__(self, encoder: VectorPart) -> None:
        super().__init__(encoder=encoder)
        self.encoder = encoder
        self.size, self.size_source = encoder.output_size, encoder.size_source

    def forward(self, encoder: Tensor | Encoded | Grid) -> Tensor:
        return vector_of(encoder)

    def attend(self, memory: Tensor, state: Any, query: Query) -> Attended:
        rows, time, _ = query.state.shape
        context = memory.repeat_interleave(rows // len(memory), dim=0)[:, None]
        return Attended(context.expand(-1, time, -1), memory.new_ones(rows, time, 1))
