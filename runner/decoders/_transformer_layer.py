"""One layer of the Transformer decoder. It works on the rows of a `Packing`."""

import torch
from torch import Tensor, nn

from runner.nn import Block, Dropout, FeedForward, LayerNorm, Packing, TransformerAttention
from runner.nn._attention import attend
from runner.nn._transformer import Remembered


class EncoderAttention(nn.Module):
    """The residual sublayers that read the encoders: one each if `serial`, else one for all."""

    def __init__(
        self,
        size: int,
        attentions: list[TransformerAttention],
        serial: bool,
        over_contexts: TransformerAttention | None,
        dropout: float,
    ) -> None:
        super().__init__()
        self.serial = serial
        sublayers = attentions if serial else attentions[:1]
        self.norms = nn.ModuleList(LayerNorm(size) for _ in sublayers)
        self.attentions = nn.ModuleList(attentions)
        self.over_contexts = over_contexts
        self.dropout = Dropout(dropout)

    def remember(self, sources: list[tuple[Tensor, Packing]]) -> list[Remembered]:
        pairs = zip(self.attentions, sources, strict=True)
        return [attention.remember(*source) for attention, source in pairs]  # type: ignore[operator]

    def forward(self, rows: Tensor, packing: Packing, sources: list[Remembered]) -> Tensor:
        if self.serial or not sources:
            for norm, attention, source in zip(self.norms, self.attentions, sources, strict=True):
                rows = rows + self.dropout(attention(norm(rows), packing, source))
            return rows
        normed = self.norms[0](rows)
        pairs = zip(self.attentions, sources, strict=True)
        contexts = torch.stack([self.dropout(each(normed, packing, s)) for each, s in pairs], 1)
        second = self.over_contexts
        if second is None:
            return rows + contexts.sum(dim=1)
        # Each row is a batch of its own, in which the encoders are the positions.
        projected = second.query(normed[:, None]), second.key(contexts), second.value(contexts)
        queries, keys, values = map(second.split, projected)
        return rows + self.dropout(second.output(attend(queries, keys, values)[:, 0]))


class DecoderLayer(Block):
    def __init__(
        self,
        size: int,
        self_attention: TransformerAttention,
        encoder_attention: EncoderAttention,
        feed_forward: FeedForward,
        dropout: float,
    ) -> None:
        super().__init__()
        self.self_norm, self.self_attention = LayerNorm(size), self_attention
        self.encoder_attention = encoder_attention
        self.feed_forward_norm, self.feed_forward = LayerNorm(size), feed_forward
        self.dropout = Dropout(dropout)

    def forward(
        self, rows: Tensor, packing: Packing, sources: list[Remembered], cache: Remembered | None
    ) -> tuple[Tensor, Remembered]:
        contexts, cache = self.self_attention.causal(self.self_norm(rows), packing, cache)
        rows = self.encoder_attention(rows + self.dropout(contexts), packing, sources)
        return rows + self.dropout(self.feed_forward(self.feed_forward_norm(rows))), cache
