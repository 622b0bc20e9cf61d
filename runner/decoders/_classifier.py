"""`Classifier`, and the fields and masks of logits that it shares with the labelers and CTC."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from runner.arguments import Fraction, NonEmpty, NonNegativeFloat, PositiveInt
from runner.decoders._base import TextDecoder
from runner.errors import Setting, SettingError, did_you_mean
from runner.feeding import Corpus, ExampleError, Tokens, text_tokens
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
        class_weights: How much each class counts in training, as {"rare": 5}; others count 1. With
            "balanced", all classes count the same in total.
        multi_label: An example has any number of labels, each of them a token or an item of a list.
            Those with a probability above a half are predicted.

    Attributes:
        probabilities: Gives [batch, vocabulary]; for an ensemble, the mean.
        logits: Gives [batch, vocabulary]; for an ensemble, the log of the mean probabilities.
    """

    kind_description = "a classifier"
    class_weights: Tensor | None

    def __init__(
        self,
        encoders: Annotated[list[VectorPart], NonEmpty()],
        vocabulary: Vocabulary,
        data_id: str,
        layers: list[PositiveInt] | None = None,
        activation_fn: Activation = torch.relu,
        dropout: Fraction = 0.5,
        class_weights: Literal["balanced"] | dict[str | int, NonNegativeFloat] | None = None,
        multi_label: bool = False,
    ) -> None:
        super().__init__(encoded=encoders)
        require_whole_labels(vocabulary)
        if isinstance(vocabulary, Labels) and not multi_label:
            vocabulary = vocabulary.classes_of(data_id)
        self.vocabulary, self.data_id, self.pad_id = vocabulary, data_id, vocabulary.special.pad
        self.size, self.size_source = len(vocabulary), Setting(self, "vocabulary")
        width = sum(encoder.output_size for encoder in encoders)
        self.hidden = Perceptron(width, layers or [], activation_fn, dropout)
        if not layers and (dropout not in (0, 0.5) or activation_fn is not torch.relu):
            idle = "dropout" if activation_fn is torch.relu else "activation_fn"
            self.warn("this has no effect without layers", idle)
        self.output = dense(self.hidden.size, self.size)

        self.multi_label, self._is_balanced = multi_label, class_weights == "balanced"
        self.register_buffer("class_weights", self._given_weights(class_weights), persistent=False)

        self.targets = (LabelList if multi_label else Label)(data_id, vocabulary)
        self.cost = self.train_loss = Fetch(self._loss, logits=self, targets=self.targets)
        if class_weights is not None:
            self.cost = Fetch(self._weighted_loss, logits=self, targets=self.targets)
        self.runtime_loss = self.train_loss
        possible = Fetch(self._possible, logits=self)
        joined = _ensemble_odds if multi_label else ensemble_logits
        self.logits = Fetch.across_models(joined, logits=possible)
        self.probabilities = Fetch(self._probabilities, logits=self.logits)
        self.decoded = Fetch(self._decoded, logits=self.logits)

    def forward(self, encoded: list[Tensor | Encoded | Grid]) -> Tensor:
        vectors = torch.cat([vector_of(each) for each in encoded], dim=1)
        return without_symbols(self.output(self.hidden(vectors)).float(), self.vocabulary.special)

    @property
    def classes(self) -> dict[str, int]:
        """The id of each label that it can predict."""
        allowed = only_labels(torch.zeros(self.size), self.targets) == 0
        return {self.vocabulary.words[id_]: id_ for id_ in allowed.nonzero()[:, 0].tolist()}

    def learn_from(self, corpus: Corpus) -> None:
        if not self._is_balanced or self.targets not in corpus.fields:
            return
        counts, examples = torch.zeros(self.size), 0
        for window in corpus.kept():
            ids = window.collate([self.targets])[self.targets]
            counts, examples = (
                counts + ids.flatten().bincount(minlength=self.size),
                examples + len(ids),
            )
        counts[self.pad_id] = 0
        # Where each label is a yes or a no, its yeses are made to count as much as its noes.
        wanted = examples - counts if self.multi_label else counts.sum() / counts.count_nonzero()
        assert self.class_weights is not None
        self.class_weights.copy_(torch.where((counts > 0) & (wanted > 0), wanted / counts, 1))

    def _given_weights(self, given: str | dict[str | int, float] | None) -> Tensor | None:
        if given is None:
            return None
        weights = torch.ones(self.size)
        for label, weight in () if isinstance(given, str) else given.items():
            if str(label) not in self.vocabulary:
                hint = did_you_mean(str(label), self.vocabulary.words)
                raise SettingError(f"there is no class '{label}'", "class_weights", hint=hint)
            weights[self.vocabulary.encode([str(label)])] = weight
        return weights

    def _loss(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Loss:
        if self.multi_label:
            wanted = torch.zeros_like(logits).scatter(1, targets, 1)
            losses = nn.functional.binary_cross_entropy_with_logits(
                logits, wanted, pos_weight=weights, reduction="none"
            )
            is_label = self._possible(torch.zeros_like(logits[0])) == 0
            return Loss(losses.where(is_label, 0).sum(), len(targets))
        total = nn.functional.cross_entropy(
            logits, targets, weights, ignore_index=self.pad_id, reduction="sum"
        )
        counted = targets != self.pad_id
        return Loss(total, (counted if weights is None else counted * weights[targets]).sum())

    def _weighted_loss(self, logits: Tensor, targets: Tensor) -> Loss:
        return self._loss(logits, targets, self.class_weights)

    def _possible(self, logits: Tensor) -> Tensor:
        return only_labels(logits, self.targets)

    def _probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.multi_label else logits.softmax(dim=1)

    def _decoded(self, logits: Tensor) -> Tensor:
        if not self.multi_label:
            return logits.argmax(dim=1, keepdim=True)
        return torch.arange(self.size, device=logits.device).where(logits > 0, self.pad_id)


def _ensemble_odds(logits: list[Tensor]) -> Tensor:
    """One model's logits of yes or no, or those of several models' mean probabilities."""
    if len(logits) == 1:
        return logits[0]
    yes, no = (nn.functional.logsigmoid(x * torch.stack(logits)).logsumexp(dim=0) for x in (1, -1))
    return yes - no


@dataclass(frozen=True)
class LabelList(Tokens):
    """A field with the ids of each example's labels, padded to [batch, labels]."""

    closed: bool = True

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        known = self.vocabulary.known_spelling
        lists = (set(map(known, text_tokens(each, index))) for index, each in enumerate(examples))
        return [np.array(self.vocabulary.encode(sorted(each)), np.int64) for each in lists]

    def length(self, encoded: np.ndarray) -> None:  # type: ignore[override]
        return None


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
            hint = f"write {IGNORED} to ignore it; dataset.from_file leaves it out with `required`"
            raise ExampleError("there is no label", index, hint=hint)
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
        return vocabulary.encode([vocabulary.known_spelling(label)])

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
