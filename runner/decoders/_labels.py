"""What decoders of labels share: their fields, and the choice of a label."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.errors import SettingError
from runner.feeding import ExampleError, Tokens
from runner.vocabulary import END, PAD, START, UNKNOWN, Vocabulary

# Finite, so that it can be written and read as a number.
IMPOSSIBLE = -1e9


@dataclass(frozen=True)
class Label(Tokens):
    """The first token of each example, as ids [batch]. Training never hides one as `<unk>`.

    Until it is collated, an example has a PAD for each further token, so that a check can warn.
    """

    closed: bool = True

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        labels = super().encode(examples)
        for index, label in enumerate(labels):
            if not len(label):
                raise ExampleError("there is no label", index)
            if label[0] < UNKNOWN:
                token = self.vocabulary.words[label[0]]
                raise ExampleError(f"'{token}' is reserved, and cannot be a label", index)
            label[1:] = PAD
        return labels

    def collate(self, encoded: list[np.ndarray]) -> Tensor:
        return super().collate(encoded)[:, 0]

    def length(self, encoded: np.ndarray) -> None:  # type: ignore[override]
        return None


@dataclass(frozen=True)
class Tags(Tokens):
    """Labels laid over the positions of an input, with PAD wherever nothing is to be learnt.

    Attributes:
        text: The input, if it is plain text. The labels make room for its start and end symbols,
            and are cut where it is.
        per_token: How many labels each token of the input has.
    """

    text: Tokens | None = None
    per_token: int = 1

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        rows = Tokens(self.series, self.vocabulary).encode(examples)
        for index, row in enumerate(rows):
            if len(row) % self.per_token:
                message = f"{len(row)} labels cannot give {self.per_token} to each input token"
                raise ExampleError(message, index)
        return [self._lay_out(row) for row in rows]

    def length(self, encoded: np.ndarray) -> int:
        return len(encoded) // self.per_token

    def _lay_out(self, row: np.ndarray) -> np.ndarray:
        text = self.text
        row = np.concatenate([row, self._symbol(END, self.add_end, bool(text and text.add_end))])
        if text is None:
            row = row[: self.max_length]
        else:
            row = row[: text.max_length and text.max_length * self.per_token]
            row[self.max_length or len(row) :] = PAD
        return np.concatenate(
            [self._symbol(START, self.add_start, bool(text and text.add_start)), row]
        )

    def _symbol(self, symbol: int, learnt: bool, in_input: bool) -> np.ndarray:
        count = self.per_token if learnt or in_input else 0
        return np.full(count, symbol if learnt else PAD, np.int64)


def require_whole_labels(vocabulary: Vocabulary, argument: str = "vocabulary") -> None:
    if vocabulary.segments:
        raise SettingError(
            "this vocabulary splits tokens into pieces, but a label must be one entry",
            argument,
            hint="use a vocabulary of words, such as vocabulary.from_dataset",
        )


def without_symbols(logits: Tensor) -> Tensor:
    """Logits [..., vocabulary] that give `<pad>`, `<s>` and `</s>` no chance."""
    symbols = torch.arange(logits.shape[-1], device=logits.device) < UNKNOWN
    return logits.masked_fill(symbols, IMPOSSIBLE)


def ensemble_logits(logits: list[Tensor]) -> Tensor:
    """One model's logits, or the logarithm of several models' mean probabilities."""
    if len(logits) == 1:
        return logits[0]
    return torch.stack(logits).log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(logits))
