"""A context that does not depend on the query."""

from typing import Any

from torch import Tensor

from runner.attention._base import Attended, BaseAttention, Query
from runner.graph import Encoded, Grid, VectorPart, vector_of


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
