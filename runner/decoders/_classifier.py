"""One label for each example."""

from typing import Annotated

import torch
from torch import Tensor, nn

from runner.arguments import Fraction, NonEmpty, PositiveInt
from runner.decoders._base import TextDecoder
from runner.decoders._labels import (
    Label,
    ensemble_logits,
    only_labels,
    require_whole_labels,
    without_symbols,
)
from runner.errors import Setting
from runner.graph import Encoded, Fetch, Grid, Loss, VectorPart, vector_of
from runner.nn import Activation, dense
from runner.nn._layers import Perceptron
from runner.vocabulary import PAD, Vocabulary
from runner.vocabulary._labels import Labels


class Classifier(TextDecoder):
    """A perceptron on the encoders' vectors, side by side. Its cost is cross-entropy an example.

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
        self.vocabulary, self.data_id = vocabulary, data_id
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
        return without_symbols(self.output(self.hidden(vectors)).float())

    def _cost(self, logits: Tensor, targets: Tensor) -> Loss:
        total = nn.functional.cross_entropy(logits, targets, ignore_index=PAD, reduction="sum")
        return Loss(total, (targets != PAD).sum())

    def _possible(self, logits: Tensor) -> Tensor:
        return only_labels(logits, self.targets)


def _likeliest(logits: Tensor) -> Tensor:
    return logits.argmax(dim=1, keepdim=True)
