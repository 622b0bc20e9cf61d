"""Attention that knows what it has already read."""

from typing import Any, NamedTuple

from torch import Tensor

from runner.arguments import Fraction, PositiveFloat, PositiveInt
from runner.attention._base import Attended, Query
from runner.attention._feed_forward import Attention
from runner.graph import Grid, SequencePart, SpatialPart, States
from runner.nn import dense, masked_softmax, scan, tanh

# A sigmoid can round to zero, and coverage is divided by it.
_LEAST_SHARE = 1e-4


class _Memory(NamedTuple):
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

    def forward(self, encoder: States | Grid) -> _Memory:  # type: ignore[override]
        keys, values, mask = super().forward(encoder)
        share = self.fertility(values)[..., 0].float().sigmoid().clamp(min=_LEAST_SHARE)
        return _Memory(keys, values, mask, self.max_fertility * share)

    def initial_state(self, memory: _Memory) -> Tensor:
        return memory.fertility.new_zeros(memory.mask.shape)

    def attend(self, memory: Any, state: Tensor, query: Query) -> Attended:
        rows, time, _ = query.state.shape
        queries = {"query": self.query(query.state)}
        scanned = scan(self._step, queries, {"covered": state}, {"memory": memory})
        weights = scanned["weights"]
        context = weights.reshape(len(memory.keys), -1, weights.shape[2]) @ memory.values
        return Attended(context.reshape(rows, time, -1), weights, scanned.final["covered"])

    def _step(self, query: Tensor, covered: Tensor, memory: _Memory) -> dict[str, Tensor]:
        batch, positions = memory.mask.shape
        # [batch, rows of the example, positions, state_size]
        used = covered.reshape(batch, -1, positions) / memory.fertility[:, None]
        hidden = memory.keys[:, None] + query.reshape(batch, -1, 1, self.state_size)
        energies = self.energy(tanh(hidden + self.coverage(used[..., None])))[..., 0]
        weights = masked_softmax(energies, memory.mask[:, None]).flatten(0, 1)
        return {"weights": weights, "covered": covered + weights}
