"""Labelers, which predict a label for each token, and how they match states to input tokens."""

import math
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from runner.arguments import Fraction, NonEmpty, PositiveInt
from runner.decoders._base import TextDecoder
from runner.decoders._classifier import Tags, ensemble_logits, only_labels, require_whole_labels
from runner.encoders import (
    AttentiveEncoder,
    CNNTemporalView,
    EmbeddedFactorSequence,
    SentenceCNNEncoder,
    SequenceSplitter,
)
from runner.errors import Setting, SettingError
from runner.feeding import Field, Tokens
from runner.graph import Fetch, Loss, Part, SequencePart, States, fields_of
from runner.nn import Activation, Packing, Perceptron, dense, lengths_of, projected_cross_entropy
from runner.vocabulary import Vocabulary


class _Labeler(TextDecoder):
    """A labeler without its output layer. The part's value is the states that the layer reads."""

    kind_description = "a labeler"

    def __init__(
        self,
        encoders: list[SequencePart],
        labels: Tokens,
        hidden_dim: int | None,
        activation: Activation,
        dropout: float,
    ) -> None:
        super().__init__(sequences=encoders)
        self.vocabulary, self.data_id = labels.vocabulary, labels.series
        self.max_output_len, self.pad_id = labels.max_length, labels.vocabulary.special.pad
        width = sum(encoder.size for encoder in encoders)
        self.hidden = Perceptron(width, [hidden_dim] if hidden_dim else [], activation, dropout)
        self.projection: nn.Module = nn.Identity()
        self.size = self.hidden.size
        if hidden_dim:
            self.size_source = Setting(self, "hidden_dim")
        elif dropout:
            self.warn("this has no effect without hidden_dim", "dropout")

        inputs, per_token = aligned_inputs(encoders)
        text = inputs[0] if inputs and type(inputs[0]) is Tokens else None
        limit = getattr(inputs[0], "max_length", None) if inputs else None
        self.targets = Tags(**vars(labels), text=text, per_token=per_token, input_limit=limit)
        self.aligned_fields = [*inputs, self.targets]
        # A pretrained encoder keeps a state of zeros for each word that it cuts off.
        self._padded_input: Any = next((x for x in inputs if getattr(x, "cuts", False)), None)
        self.cost = Fetch(self._cost, states=self, targets=self.targets, cut=self._padded_input)
        self.train_loss = self.runtime_loss = self.cost
        self.logits = Fetch.across_models(ensemble_logits, logits=Fetch(self._logits, states=self))
        self.xents = Fetch(self._xents, states=self, logits=self.logits, targets=self.targets)
        uncut = text and Tokens(text.series, text.vocabulary)
        self.decoded = Fetch(self._decoded, states=self, logits=self.logits, tokens=uncut)

    def forward(self, sequences: list[States]) -> States:
        mask = sequences[0].mask
        if any(each.mask.shape != mask.shape for each in sequences):
            raise ValueError("its encoders give sequences of different lengths")
        values = torch.cat([each.values for each in sequences], dim=2)
        return States(self.projection(self.hidden(values)) * mask[..., None], mask)

    def _output_layer(self) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def _logits(self, states: States) -> Tensor:
        return nn.functional.linear(states.values, *self._output_layer()).float()

    def _cost(self, states: States, targets: Tensor, cut: tuple[Tensor, ...] | None) -> Loss:
        targets = _fit_to_states(states, targets, self.pad_id)
        if cut is not None:
            unread = self._padded_input.unread(cut).repeat_interleave(self.targets.per_token, 1)
            targets = targets.masked_fill(unread, self.pad_id)
        mask = targets != self.pad_id
        rows, targets, scales = map(Packing(mask).pack, (states.values, targets, mask))
        total = projected_cross_entropy(rows, *self._output_layer(), targets, scales)
        return Loss(total, mask.sum())

    def _xents(self, states: States, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        targets = _fit_to_states(states, targets, self.pad_id)
        xents = nn.functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=self.pad_id, reduction="none"
        )
        return xents.view_as(targets), targets != self.pad_id

    def _decoded(self, states: States, logits: Tensor, tokens: Tensor | None) -> Tensor:
        labels = only_labels(logits, self.targets).argmax(dim=2)
        text, per_token = self.targets.text, self.targets.per_token
        if text is None or tokens is None:
            return labels.masked_fill(~states.mask, self.pad_id)
        labels = labels[:, text.add_start * per_token :]
        # Tokens that were cut off get a placeholder. The example is later tagged in pieces.
        width = tokens.shape[1] * per_token
        unknown = self.vocabulary.special.unknown
        labels = nn.functional.pad(labels, (0, width), value=unknown)[:, :width]
        lengths = lengths_of(tokens != text.vocabulary.special.pad) * per_token
        return labels.masked_fill(
            torch.arange(width, device=labels.device) >= lengths[:, None], self.pad_id
        )


class SequenceLabeler(_Labeler):
    """Labels each token from the encoders' states, side by side.

    The labels `<pad>` and -100 are not trained on. Labels skip the start and end symbols of a text
    input. Training cuts them where the input is cut; for outputs, a longer example is tagged in
    pieces.

    Args:
        vocabulary: The labels.
        data_id: The series of labels.
        encoders: What it reads; they must give equally many states.
        max_output_len: Later labels are not trained on.
        hidden_dim: The size of a hidden layer, if there is to be one.
        activation: Follows the hidden layer.
        dropout: Follows the hidden layer.
        add_start_symbol: Learn to label the input's start symbol `<s>`.
        add_end_symbol: Learn to label the input's end symbol `</s>`.
        encoder: In place of `encoders`: one encoder, and its `input_sequence` beside it.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        data_id: str,
        encoders: Annotated[list[SequencePart], NonEmpty()] | None = None,
        max_output_len: PositiveInt | None = None,
        hidden_dim: PositiveInt | None = None,
        activation: Activation = torch.relu,
        dropout: Fraction = 0.0,
        add_start_symbol: bool = False,
        add_end_symbol: bool = False,
        encoder: SequencePart | None = None,
    ) -> None:
        if encoder is not None:
            if encoders is not None:
                raise SettingError("give either encoders or encoder, not both", "encoder")
            if not isinstance(embedded := getattr(encoder, "input_sequence", None), SequencePart):
                raise SettingError(
                    f"this form also reads the encoder's input, and '{encoder.name}' has none",
                    "encoder",
                    hint="list it in encoders",
                )
            encoders = [encoder, embedded]
        if not encoders:
            raise SettingError("a labeler needs encoders")
        require_whole_labels(vocabulary)
        labels = Tokens(data_id, vocabulary, max_output_len, add_start_symbol, add_end_symbol, True)
        super().__init__(encoders, labels, hidden_dim, activation, dropout)
        self.output = dense(self.size, len(vocabulary))

    def _output_layer(self) -> tuple[Tensor, Tensor | None]:
        return self.output.weight, self.output.bias


class EmbeddingsLabeler(_Labeler):
    """A `SequenceLabeler` whose labels are words, scored by their embeddings, as in BERT.

    States of another width are projected to that of the embeddings.

    Args:
        encoders: What it reads; they must give equally many states.
        embedded_sequence: Has the table and the vocabulary; of several factors, the first.
        data_id: The series of labels.
        max_output_len: Later labels are not trained on.
        hidden_dim: The size of a hidden layer, if there is to be one.
        activation: Follows the hidden layer.
        train_embeddings: Whether the table also learns from being the output layer.
        dropout: Follows the hidden layer.
        add_start_symbol: Learn to label the input's start symbol `<s>`.
        add_end_symbol: Learn to label the input's end symbol `</s>`.
    """

    def __init__(
        self,
        encoders: Annotated[list[SequencePart], NonEmpty()],
        embedded_sequence: EmbeddedFactorSequence,
        data_id: str,
        max_output_len: PositiveInt | None = None,
        hidden_dim: PositiveInt | None = None,
        activation: Activation = torch.relu,
        train_embeddings: bool = True,
        dropout: Fraction = 0.0,
        add_start_symbol: bool = False,
        add_end_symbol: bool = False,
    ) -> None:
        vocabulary, width = embedded_sequence.vocabularies[0], embedded_sequence.embedding_sizes[0]
        require_whole_labels(vocabulary, "embedded_sequence")
        labels = Tokens(data_id, vocabulary, max_output_len, add_start_symbol, add_end_symbol)
        super().__init__(encoders, labels, hidden_dim, activation, dropout)
        self.embedded_sequence, self.train_embeddings = embedded_sequence, train_embeddings
        if self.size != width:
            self.projection = dense(self.size, width)
        self.size, self.size_source = width, embedded_sequence.size_source

    def _output_layer(self) -> tuple[Tensor, Tensor | None]:
        table = self.embedded_sequence.tables[0].weight
        return table if self.train_embeddings else table.detach(), None


def aligned_inputs(encoders: list[SequencePart]) -> tuple[list[Field], int]:
    """The input fields that the encoders' states line up with, and the states per position."""
    fields: list[Field] = []
    ratios = set()
    for encoder in encoders:
        chain: list[Part] = [encoder]
        while (source := _main_input(chain[-1])) is not None:
            chain.append(source)
        if ratio := math.prod(map(_states_per_input, chain)):
            fields += fields_of(chain[-1:])
            ratios.add(ratio)
    if len(ratios) > 1:
        counts = " and ".join(map(str, sorted(ratios)))
        raise SettingError(f"its encoders give {counts} states for a token; they must agree")
    return list(dict.fromkeys(fields)), max(ratios, default=1)


def positions_read_by(part: Part) -> tuple[list[Field], int]:
    """`aligned_inputs` of the part's first input, or no fields if none decides its length."""
    if (source := _main_input(part)) is None:
        return fields_of([part]), 1
    try:
        return aligned_inputs([source]) if isinstance(source, SequencePart) else ([], 1)
    except SettingError:
        return [], 1


def _states_per_input(part: Part) -> int:
    """How many states the part gives for each that it reads, or 0 if that is not fixed."""
    pools = isinstance(part, SentenceCNNEncoder) and part.segment_size > 1
    if pools or isinstance(part, AttentiveEncoder | CNNTemporalView):
        raise SettingError(
            f"a labeler needs a state for each token, which '{part.name}' does not give",
            related=[Setting(part, remark="it is defined here")],
        )
    if isinstance(part, SequenceSplitter):
        return part.factor
    return getattr(part, "states_per_input", 1) or 0


def _main_input(part: Part) -> Part | None:
    """The first input, if it is a part. Only that one decides the length of the output."""
    edge = next((each for each in part.edges.values() if each is not None), None)
    first = edge[0] if isinstance(edge, list | tuple) and edge else edge
    return first if isinstance(first, Part) else None


def _fit_to_states(states: States, targets: Tensor, pad: int) -> Tensor:
    """The targets, cut or padded to the length of the states. No real label may be lost."""
    time = states.mask.shape[1]
    if targets.shape[1] != time:
        positions = int(lengths_of(states.mask).max())
        if targets.shape[1] < positions or bool((targets[:, time:] != pad).any()):
            raise ValueError(f"it has {targets.shape[1]} labels for {positions} states")
        targets = nn.functional.pad(targets, (0, time), value=pad)[:, :time]
    return targets.masked_fill(~states.mask, pad)
