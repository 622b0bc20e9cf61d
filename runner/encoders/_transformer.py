"""The Transformer encoder."""

from typing import Annotated

import torch
from torch import Tensor, nn

from runner.arguments import Fraction, PositiveInt, Range
from runner.errors import SettingError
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
)
from runner.nn import (
    Block,
    Dropout,
    FeedForward,
    LayerNorm,
    Packing,
    TransformerAttention,
    compute_dtype,
    sinusoids,
)


class TransformerEncoder(SequencePart, VectorPart):
    """Pre-norm Transformer layers, as wide as their input. Its vector is the sum over time.

    Args:
        input_sequence: What it reads.
        ff_hidden_size: The inner width of the feed-forward sublayers.
        depth: The number of layers.
        n_heads: The heads of self-attention.
        dropout: Applies to the input, to each sublayer's output, and inside the feed-forward one.
        attention_dropout: Applies to attention weights.
        target_space_id: Adds a learned vector to every input. Encoders that share parameters
            through `reuse` tell their tasks apart by it.
        use_att_transform_bias: Give attention's projections a bias.
        use_positional_encoding: Add the sinusoidal position signal.
        input_for_cross_attention: Another part, which each layer attends to.
        n_cross_att_heads: The heads of that attention.
    """

    def __init__(
        self,
        input_sequence: SequencePart,
        ff_hidden_size: PositiveInt,
        depth: PositiveInt,
        n_heads: PositiveInt,
        dropout: Fraction = 0.0,
        attention_dropout: Fraction = 0.0,
        target_space_id: Annotated[int, Range(at_least=0, below=32)] | None = None,
        use_att_transform_bias: bool = False,
        use_positional_encoding: bool = True,
        input_for_cross_attention: SequencePart | SpatialPart | None = None,
        n_cross_att_heads: PositiveInt | None = None,
    ) -> None:
        super().__init__(sequence=input_sequence, other=input_for_cross_attention)
        self.input_sequence, self.target_space_id = input_sequence, target_space_id
        self.use_positional_encoding = use_positional_encoding
        self.size, self.size_source = input_sequence.size, input_sequence.size_source
        require_divisible(self.size, self.size_source, n_heads, "n_heads")
        if (input_for_cross_attention is None) != (n_cross_att_heads is None):
            raise SettingError(
                "input_for_cross_attention and n_cross_att_heads go together",
                "input_for_cross_attention" if n_cross_att_heads is None else "n_cross_att_heads",
            )
        if input_for_cross_attention is not None and n_cross_att_heads is not None:
            argument = "input_for_cross_attention"
            require_equal_sizes("the input's width", self.size, argument, input_for_cross_attention)
            require_divisible(self.size, self.size_source, n_cross_att_heads, "n_cross_att_heads")

        def attention(heads: int) -> TransformerAttention:
            return TransformerAttention(self.size, heads, attention_dropout, use_att_transform_bias)

        if target_space_id is not None:
            self.target_spaces = nn.Parameter(torch.randn(32, self.size) * self.size**-0.5)
        self.dropout = Dropout(dropout)
        self.layers = nn.ModuleList(
            _EncoderLayer(
                self.size,
                attention(n_heads),
                attention(n_cross_att_heads) if n_cross_att_heads else None,
                FeedForward(self.size, ff_hidden_size, dropout),
                dropout,
            )
            for _ in range(depth)
        )
        self.final_norm = LayerNorm(self.size)

    def forward(self, sequence: States, other: States | Grid | None) -> Encoded:
        values = sequence.values
        if self.target_space_id is not None:
            values = values + self.target_spaces[self.target_space_id]
        if self.use_positional_encoding:
            values = values + sinusoids(0, values.shape[1], self.size, values.device)
        attended = None
        if other is not None:
            states = states_of(other)
            other_packing = Packing(states.mask)
            attended = other_packing.pack(states.values), other_packing
        packing = Packing(sequence.mask)
        rows = self.dropout(packing.pack(values.to(compute_dtype(values))))
        for layer in self.layers:
            rows = layer(rows, packing, attended)
        values = packing.unpack(self.final_norm(rows))
        return Encoded(values, sequence.mask, values.sum(dim=1))


class _EncoderLayer(Block):
    """Self-attention, optional cross-attention and a feed-forward sublayer, on packed rows."""

    def __init__(
        self,
        size: int,
        self_attention: TransformerAttention,
        cross_attention: TransformerAttention | None,
        feed_forward: FeedForward,
        dropout: float,
    ) -> None:
        super().__init__()
        self.self_norm, self.self_attention = LayerNorm(size), self_attention
        if cross_attention is not None:
            self.cross_norm, self.cross_attention = LayerNorm(size), cross_attention
        self.feed_forward_norm, self.feed_forward = LayerNorm(size), feed_forward
        self.dropout = Dropout(dropout)

    def forward(
        self, rows: Tensor, packing: Packing, attended: tuple[Tensor, Packing] | None
    ) -> Tensor:
        rows = rows + self.dropout(self.self_attention.within(self.self_norm(rows), packing))
        if attended is not None:
            memory = self.cross_attention.remember(*attended)
            rows = rows + self.dropout(self.cross_attention(self.cross_norm(rows), packing, memory))
        return rows + self.dropout(self.feed_forward(self.feed_forward_norm(rows)))
