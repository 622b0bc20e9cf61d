"""One context from several sources (Libovický and Helcl, 2017)."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from runner.arguments import NonEmpty, PositiveInt
from runner.attention._base import Attended, BaseAttention, Query
from runner.attention._single import Memory
from runner.errors import Setting, SettingError
from runner.graph import Grid, Part, SequencePart, SpatialPart, States, states_of
from runner.nn import additive_energies, dense, masked_softmax, tanh


class _SourceProjection(nn.Module):
    """Projects one source's vectors to keys and values. `bias` is added to their energies."""

    def __init__(self, input_size: int, size: int, shared: bool) -> None:
        super().__init__()
        self.key = dense(input_size, size)
        self.value = None if shared else dense(input_size, size)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        keys = self.key(vectors)
        return keys, keys if self.value is None else self.value(vectors)


class _Combination(BaseAttention):
    """Additive attention over several sources.

    A sentinel is one more candidate, made from the decoder's own state. Giving it weight lets the
    decoder ignore the sources.
    """

    def __init__(
        self, sources: Sequence[Part], size: int, shared: bool, sentinel: bool, **edges: Any
    ) -> None:
        super().__init__(**edges)
        self.size = self.attention_state_size = size
        self.size_source = Setting(self, "attention_state_size")
        self.share_attn_projections, self.use_sentinels = shared, sentinel
        self.sources = nn.ModuleList(_SourceProjection(each.size, size, shared) for each in sources)
        self.energy = dense(size, 1, bias=False)

    def bind(self, query_size: int, input_size: int, decoder: Part) -> None:
        super().bind(query_size, input_size, decoder)
        if self.use_sentinels and self.sentinel_gate.in_features != query_size + input_size:
            raise SettingError(
                f"the sentinel of '{self.name}' reads embeddings of width {input_size} here, and "
                f"of width {self.sentinel_gate.in_features - query_size} in another decoder",
                "attentions",
                hint="give the decoders one embedding_size, or an attention each",
            )

    def build(self, query_size: int, input_size: int) -> None:
        self.query = dense(query_size, self.size, bias=False)
        if self.use_sentinels:
            self.sentinel_gate = dense(query_size + input_size, query_size)
            self.sentinel = _SourceProjection(query_size, self.size, self.share_attn_projections)

    def _candidate(self, source: Any, vectors: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Score one vector for each query. Returns the energies [rows, time, 1] and the values."""
        keys, values = source(vectors)
        return self.energy(tanh(keys + queries)) + source.bias, values

    def _sentinel(self, query: Query, queries: Tensor) -> tuple[Tensor, Tensor]:
        gate = self.sentinel_gate(torch.cat([query.previous_state, query.input], dim=2)).sigmoid()
        return self._candidate(self.sentinel, gate * query.state, queries)


class FlatMultiAttention(_Combination):
    """One softmax over the positions of all encoders. A sentinel's weight comes last.

    Args:
        encoders: What it attends to.
        attention_state_size: The width to which each is projected, and so that of the context.
        share_attn_projections: Use one projection for both keys and values, not one for each.
        use_sentinels: Add a candidate made from the decoder's state, so it can ignore the sources.
    """

    def __init__(
        self,
        encoders: Annotated[list[SequencePart | SpatialPart], NonEmpty()],
        attention_state_size: PositiveInt,
        share_attn_projections: bool = False,
        use_sentinels: bool = False,
    ) -> None:
        super().__init__(
            encoders, attention_state_size, share_attn_projections, use_sentinels, encoders=encoders
        )
        self.encoders = encoders

    def forward(self, encoders: list[States | Grid]) -> tuple[Memory, Tensor]:
        columns = []
        source: Any
        for source, states in zip(self.sources, map(states_of, encoders), strict=True):
            columns.append((*source(states.values), states.mask, source.bias * states.mask))
        keys, values, mask, biases = (torch.cat(each, dim=1) for each in zip(*columns, strict=True))
        if self.use_sentinels:
            mask = nn.functional.pad(mask, (0, 1), value=True)
        return Memory(keys, values, mask), biases

    def positions(self, memory: tuple[Memory, Tensor]) -> Tensor:
        return memory[0].mask

    def attend(self, memory: tuple[Memory, Tensor], state: Any, query: Query) -> Attended:
        (keys, values, mask), biases = memory
        (rows, time, _), (batch, length, _) = query.state.shape, keys.shape
        queries = self.query(query.state)
        by_example = queries.reshape(batch, -1, self.size)
        energies = additive_energies(keys, by_example, self.energy.weight) + biases[:, None]
        if self.use_sentinels:
            energy, sentinel = self._sentinel(query, queries)
            energies = torch.cat([energies, energy.reshape(batch, -1, 1)], dim=2)
        weights = masked_softmax(energies, mask[:, None])
        context = (weights[..., :length] @ values).reshape(rows, time, -1)
        weights = weights.reshape(rows, time, -1)
        if self.use_sentinels:
            context = context + weights[..., length:] * sentinel
        return Attended(context, weights)


class HierarchicalMultiAttention(_Combination):
    """Attention over the contexts of other attentions. A sentinel's weight comes last.

    Args:
        attentions: Each gets the decoder's query.
        attention_state_size: The width to which each context is projected, and that of its own.
        use_sentinels: Add a candidate made from the decoder's state, so it can ignore the sources.
        share_attn_projections: Use one projection for both keys and values, not one for each.
    """

    def __init__(
        self,
        attentions: Annotated[list[BaseAttention], NonEmpty()],
        attention_state_size: PositiveInt,
        use_sentinels: bool = False,
        share_attn_projections: bool = False,
    ) -> None:
        super().__init__(
            attentions,
            attention_state_size,
            share_attn_projections,
            use_sentinels,
            attentions=attentions,
        )
        self.attentions = attentions

    def bind(self, query_size: int, input_size: int, decoder: Part) -> None:
        super().bind(query_size, input_size, decoder)
        for attention in self.attentions:
            attention.bind(query_size, input_size, decoder)

    def forward(self, attentions: list[Any]) -> list[Any]:
        return attentions

    def initial_state(self, memory: list[Any]) -> list[Any]:
        return [each.initial_state(own) for each, own in zip(self.attentions, memory, strict=True)]

    def attend(self, memory: list[Any], state: list[Any], query: Query) -> Attended:
        inner = [
            attention.attend(own, last, query)
            for attention, own, last in zip(self.attentions, memory, state, strict=True)
        ]
        queries = self.query(query.state)
        candidates = [
            self._candidate(source, each.context, queries)
            for source, each in zip(self.sources, inner, strict=True)
        ]
        if self.use_sentinels:
            candidates.append(self._sentinel(query, queries))
        energies, values = zip(*candidates, strict=True)
        weights = torch.cat(energies, dim=2).softmax(dim=2)
        context = (torch.stack(values, dim=3) * weights[:, :, None]).sum(dim=3)
        return Attended(context, weights, [each.state for each in inner], inner)
