"""A cost that trains a decoder's attention to follow reference word alignments."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.decoders._base import BaseDecoder, Trace
from runner.decoders._recurrent import Decoder
from runner.errors import Setting, SettingError
from runner.feeding import Array, ExampleError, Field, Tokens
from runner.graph import Fetch, Loss, SequencePart, fields_of

# Keeps the logarithm of a weight that has rounded to zero finite.
_LEAST_WEIGHT = 1e-20


class WordAlignmentDecoder(BaseDecoder):
    """Trains a decoder's attention: its cost is the cross-entropy of a reference alignment.

    The mean is over the target tokens that have a link. Links beyond the end of the source or
    the target are left out.

    Args:
        encoder: The source. A start symbol that it adds is not counted as a position.
        decoder: One of its attentions must attend to that encoder alone.
        data_id: A series of [target, source] matrices.
    """

    def __init__(self, encoder: SequencePart, decoder: Decoder, data_id: str) -> None:
        super().__init__()
        self.encoder, self.decoder, self.data_id = encoder, decoder, data_id
        found = [each for each in decoder.weight_names() if each.attends_to is encoder]
        if not found:
            raise SettingError(
                f"'{decoder.name}' has no attention over '{encoder.name}' alone",
                "encoder",
                related=[Setting(decoder, "attentions", remark="its attentions are listed here")],
            )
        self.attention = found[0]
        tokens = (each for each in fields_of([encoder]) if isinstance(each, Tokens))
        self._skipped = int(next((each.add_start for each in tokens), False))
        self.cost = Fetch(self._cost, trace=decoder.train_trace, links=_Alignments(data_id))

    def tolerates_rounding(self, field: Field) -> bool:
        return True  # The links only weigh the terms of a loss that is computed in float32.

    def forward(self) -> None:
        """The part has no value, only a cost."""

    def _cost(self, trace: Trace, links: Tensor) -> Loss:
        name = self.decoder.weight_names()[self.attention]
        weights = trace.exposed[name].float()
        _, time, length = weights.shape
        # Cut or pad the links to the shape of the weights, leaving room for a start symbol.
        links = links[:, :time, : length - self._skipped]
        spare = (self._skipped, length - self._skipped - links.shape[2], 0, time - links.shape[1])
        links = nn.functional.pad(links, spare) * trace.mask[..., None]
        if name in trace.positions:
            links = links * trace.positions[name][:, None]
        total = -(links * (weights + _LEAST_WEIGHT).log()).sum()
        return Loss(total, links.any(dim=2).sum())


@dataclass(frozen=True)
class _Alignments(Field):
    """A [target, source] matrix of any size for each example, padded with zeros."""

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        return [self._matrix(example, index) for index, example in enumerate(examples)]

    def collate(self, encoded: list[np.ndarray]) -> Tensor:
        shape = np.max([each.shape for each in encoded], axis=0)
        padded = np.zeros((len(encoded), *shape), np.float32)
        for target, matrix in zip(padded, encoded, strict=True):
            target[: len(matrix), : matrix.shape[1]] = matrix
        return torch.from_numpy(padded)

    def _matrix(self, example: Any, index: int) -> np.ndarray:
        hint = "processors.WordAlignmentPreprocessor makes such matrices from links like 0-1"
        try:
            (matrix,) = Array(self.series).encode([example])
        except ExampleError as error:
            raise ExampleError(str(error), index, hint=hint) from None
        if matrix.ndim != 2:
            message = f"expected a [target, source] matrix, found shape {list(matrix.shape)}"
            raise ExampleError(message, index, hint=hint)
        if (matrix < 0).any():
            raise ExampleError(f"expected weights of at least 0, found {matrix.min()}", index)
        return matrix
