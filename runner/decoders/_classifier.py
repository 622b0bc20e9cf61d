"""`Classifier`, and the fields and masks of logits that it shares with the labelers and CTC."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.arguments import Fraction, NonEmpty, PositiveInt
from runner.decoders._base import TextDecoder
from runner.errors import Setting, SettingError
from runner.feeding import ExampleError, Tokens, text_tokens
from runner.graph import Encoded, Fetch, Grid, Loss, VectorPart, vector_of
from runner.nn import Activation, Perceptron, dense
from runner.readers import excerpt
from runner.vocabulary import IGNORED, FirstTokenLabels, Labels, SpecialIds, Vocabulary, whole_label

# The logit of what must not be predicted. It is finite so that outputs can hold it as a number.
IMPOSSIBLE = -1e9


class Classifier(TextDecoder):
    """Predicts one label with a perceptron on the encoders' joined vectors, by cross-entropy.

    Args:
        encoders: What it reads.
        vocabulary: The labels. With `vocabulary.labels`, it predicts nothing else.
        data_id: The series of labels; each whole example is one, and -100 is ignored.
        layers: The sizes of the hidden layers, if any.
        activation_fn: Follows each hidden layer.
        dropout: Follows each hidden layer.

    Attributes:
        logits: Gives [batch, vocabulary]; for an ensemble, the log of the mean probabilities.
    """

    kind_description = "a classifier"

    def __init__(
        self,
        encoders: Annotated[list[VectorPart], NonEmpty()],
        vocabulary: Vocabulary,
        data_id: str,
        layers: list[PositiveInt] | None = None,
        activation_fn: Activation = torch.relu,
        dropout: Fraction = 0.5,
    ) -> None:
        super().__init__(encoded=encoders)
        require_whole_labels(vocabulary)
        if isinstance(vocabulary, Labels):
            vocabulary = vocabulary.classes_of(data_id)
        self.vocabulary, self.data_id, self.pad_id = vocabulary, data_id, vocabulary.special.pad
        self.size, self.size_source = len(vocabulary), Setting(self, "vocabulary")
        width = sum(encoder.output_size for encoder in encoders)
        self.hidden = Perceptron(width, layers or [], activation_fn, dropout)
        if not layers and (dropout not in (0, 0.5) or activation_fn is not torch.relu):
            idle = "dropout" if activation_fn is torch.relu else "activation_fn"
            self.warn("this has no effect without layers", idle)
        self.output = dense(self.hidden.size, self.size)

        self.targets = Label(data_id, vocabulary)
        self.cost = Fetch(self._cost, logits=self, targets=self.targets)
        self.train_loss = self.runtime_loss = self.cost
        possible = Fetch(self._possible, logits=self)
        self.logits = Fetch.across_models(ensemble_logits, logits=possible)
        self.decoded = Fetch(_likeliest, logits=self.logits)

    def forward(self, encoded: list[Tensor | Encoded | Grid]) -> Tensor:
        vectors = torch.cat([vector_of(each) for each in encoded], dim=1)
        return without_symbols(self.output(self.hidden(vectors)).float(), self.vocabulary.special)

    def _cost(self, logits: Tensor, targets: Tensor) -> Loss:
        total = nn.functional.cross_entropy(
            logits, targets, ignore_index=self.pad_id, reduction="sum"
        )
        return Loss(total, (targets != self.pad_id).sum())

    def _possible(self, logits: Tensor) -> Tensor:
        return only_labels(logits, self.targets)


def _likeliest(logits: Tensor) -> Tensor:
    return logits.argmax(dim=1, keepdim=True)


@dataclass(frozen=True)
class Label(Tokens):
    """A field that reads each whole example as one label id, or as padding if it is ignored.

    Training never replaces a label with `<unk>`. Some saved runs know a class only by its first
    token. Such a label is encoded with padding after it, so that a check can find it and warn.
    """

    closed: bool = True

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        labels = (whole_label(text_tokens(each, index)) for index, each in enumerate(examples))
        return [np.array(self._ids(label, index)) for index, label in enumerate(labels)]

    def _ids(self, label: str, index: int) -> list[int]:
        vocabulary, special, words = self.vocabulary, self.vocabulary.special, label.split()
        if not label:
            raise ExampleError("there is no label", index, hint=f"write {IGNORED} to ignore it")
        if label in [vocabulary.words[id_] for id_ in (special.pad, special.start, special.end)]:
            raise ExampleError(f"'{label}' is reserved, and cannot be a label", index)
        if label == IGNORED:
            return [special.pad]
        if label not in vocabulary and len(words) > 1:
            if isinstance(vocabulary, FirstTokenLabels):
                return [*vocabulary.encode(words[:1]), special.pad]
            if not vocabulary.closed and words[0] in vocabulary:
                raise ExampleError(
                    f"the label is {excerpt(label)}, which the vocabulary has split at its spaces",
                    index,
                    hint="use vocabulary.labels, or a word list that has the whole label",
                )
        return vocabulary.encode([label])

    def collate(self, encoded: list[np.ndarray]) -> Tensor:
        return super().collate(encoded)[:, 0]

    def length(self, encoded: np.ndarray) -> None:  # type: ignore[override]
        return None


@dataclass(frozen=True)
class Tags(Tokens):
    """A field with a label for each position of an input, and padding where nothing is learnt.

    Attributes:
        text: The input, if it is plain text. The labels make room for its start and end symbols,
            and are cut where it is.
        per_token: How many labels each token of the input has.
        input_limit: The number of positions at which the input is cut.
    """

    text: Tokens | None = None
    per_token: int = 1
    input_limit: int | None = None

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        if self.closed:
            tags = (text_tokens(each, index) for index, each in enumerate(examples))
            pad = self.vocabulary.words[self.vocabulary.special.pad]
            examples = [[pad if tag == IGNORED else tag for tag in each] for each in tags]
        rows = Tokens(self.series, self.vocabulary).encode(examples)
        for index, row in enumerate(rows):
            if len(row) % self.per_token:
                message = f"{len(row)} labels cannot give {self.per_token} to each input token"
                raise ExampleError(message, index)
        return [self._lay_out(row) for row in rows]

    def collate(self, encoded: list[np.ndarray]) -> Tensor:
        return super().collate([self._learnt(row) for row in encoded])

    def length(self, encoded: np.ndarray) -> int:
        return len(self._learnt(encoded)) // self.per_token

    def is_cut(self, encoded: np.ndarray) -> bool:
        return self._end is not None and len(encoded) > self._end

    @property
    def _end(self) -> int | None:
        """How many labels are trained on: `max_length`, plus those of a start symbol."""
        starts = self.add_start or bool(self.text and self.text.add_start)
        return self.max_length and self.max_length + starts * self.per_token

    def _learnt(self, row: np.ndarray) -> np.ndarray:
        if not self.is_cut(row):
            return row
        kept = row[: self._end]
        if self.text is None and self.input_limit is None:
            return kept
        # Keep the labels as long as their input, so that a check can compare the two lengths.
        return np.pad(kept, (0, len(row) - len(kept)), constant_values=self.vocabulary.special.pad)

    def _lay_out(self, row: np.ndarray) -> np.ndarray:
        """Add a label for the input's start and end symbols, and cut where the input is cut."""
        text, special = self.text, self.vocabulary.special
        start = self._symbol(special.start, self.add_start, bool(text and text.add_start))
        end = self._symbol(special.end, self.add_end, bool(text and text.add_end))
        row = np.concatenate([row, end])[: self.input_limit and self.input_limit * self.per_token]
        return np.concatenate([start, row])

    def _symbol(self, symbol: int, learnt: bool, in_input: bool) -> np.ndarray:
        count = self.per_token if learnt or in_input else 0
        return np.full(count, symbol if learnt else self.vocabulary.special.pad, np.int64)


def require_whole_labels(vocabulary: Vocabulary, argument: str = "vocabulary") -> None:
    if vocabulary.segments:
        raise SettingError(
            "this vocabulary splits tokens into pieces, but a label must be one entry",
            argument,
            hint="use a vocabulary of words, such as vocabulary.from_dataset",
        )


def is_symbol(ids: Tensor, special: SpecialIds) -> Tensor:
    """Which of the ids are `<pad>`, `<s>` or `</s>`."""
    return (ids == special.pad) | (ids == special.start) | (ids == special.end)


def without_symbols(logits: Tensor, special: SpecialIds) -> Tensor:
    """Logits [..., vocabulary] that give `<pad>`, `<s>` and `</s>` no chance."""
    ids = torch.arange(logits.shape[-1], device=logits.device)
    return logits.masked_fill(is_symbol(ids, special), IMPOSSIBLE)


def only_labels(logits: Tensor, field: Tokens) -> Tensor:
    """Logits that give no chance to what the model must not predict.

    Losses do not use this mask, so that an unknown label in a reference has a moderate cost.
    """
    vocabulary, ids = field.vocabulary, torch.arange(logits.shape[-1], device=logits.device)
    banned = is_symbol(ids, vocabulary.special)
    if vocabulary.closed:
        banned = banned | (ids == vocabulary.special.unknown)
    if field.closed and IGNORED in vocabulary:
        banned = banned | (ids == vocabulary.encode([IGNORED])[0])
    return logits.masked_fill(banned, IMPOSSIBLE)


def ensemble_logits(logits: list[Tensor]) -> Tensor:
    """One model's logits, or the logarithm of several models' mean probabilities."""
    if len(logits) == 1:
        return logits[0]
    return torch.stack(logits).log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(logits))
