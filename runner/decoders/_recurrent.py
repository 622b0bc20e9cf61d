"""The recurrent decoder, preceded by its choices of first state and output projection."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.arguments import Fraction, NonEmpty, PositiveInt
from runner.attention import Attended, BaseAttention, Query
from runner.decoders._autoregressive import AutoregressiveDecoder
from runner.decoders._base import Trace
from runner.encoders import EmbeddedFactorSequence
from runner.errors import SettingError
from runner.graph import Part, SequencePart, VectorPart, vector_of
from runner.nn import (
    Activation,
    Cell,
    Dropout,
    LazyTensors,
    Perceptron,
    Recurrence,
    Step,
    StepLayer,
    compute_dtype,
    dense,
    recurrent_cell,
    shift_right,
)
from runner.search import Decoding
from runner.vocabulary import Vocabulary


@dataclass(frozen=True)
class EncoderProjection:
    """A way to make the recurrent decoder's first state from its encoders.

    Args:
        build: Gets the encoders and `rnn_size`. Returns a module that maps the list of the
            encoders' values to the first state, or None for a state of zeros.
    """

    kind_description = "an encoder projection"
    build: Callable[[list[Part], int], nn.Module | None]


def joined_size(encoders: list[Part]) -> int:
    """The width of the encoders' vectors side by side."""
    for encoder in encoders:
        if not isinstance(encoder, VectorPart):
            raise SettingError(
                f"the first state needs a vector from each encoder, and '{encoder.name}' has none",
                "encoders",
                hint="an attention can read it without its being listed here",
            )
    if not encoders:
        raise SettingError("this projection needs at least one encoder", "encoder_projection")
    return sum(encoder.output_size for encoder in encoders)


def _concatenation(encoders: list[Part], size: int) -> nn.Module:
    if joined_size(encoders) != size:
        raise SettingError(
            f"the encoders' vectors have a joint width of {joined_size(encoders)}, not {size}",
            "rnn_size",
        )
    return _Joined()


empty_initial_state = EncoderProjection(lambda encoders, size: None)
concat_encoder_projection = EncoderProjection(_concatenation)


def linear_encoder_projection(dropout: Fraction = 0.0) -> EncoderProjection:
    """A dense map of the encoders' vectors side by side.

    Args:
        dropout: Applies to the result.
    """
    return EncoderProjection(
        lambda encoders, size: nn.Sequential(
            _Joined(), dense(joined_size(encoders), size), Dropout(dropout)
        )
    )


def nematus_projection(dropout: Fraction = 0.0) -> EncoderProjection:
    """The tanh of a dense map of one encoder's mean state.

    Args:
        dropout: Applies to the mean state.
    """

    def build(encoders: list[Part], size: int) -> nn.Module:
        if len(encoders) != 1 or not isinstance(encoders[0], SequencePart):
            raise SettingError("nematus_projection needs exactly one sequence encoder", "encoders")
        return nn.Sequential(_Mean(), Dropout(dropout), dense(encoders[0].size, size), nn.Tanh())

    return EncoderProjection(build)


class _Joined(nn.Module):
    def forward(self, encoders: list[Any]) -> Tensor:
        return torch.cat(list(map(vector_of, encoders)), dim=1)


class _Mean(nn.Module):
    def forward(self, encoders: list[Any]) -> Tensor:
        states = encoders[0]
        return states.values.sum(dim=1) / states.mask.sum(dim=1, keepdim=True).clamp(min=1)


@dataclass(frozen=True)
class OutputProjection:
    """A way to make the recurrent decoder's vector before the logits.

    Args:
        build: Makes the module from the width of the joined inputs.
        size: The width of what the module gives.
    """

    kind_description = "an output projection"
    build: Callable[[int], nn.Module]
    size: int


def mlp_output(
    layer_sizes: Annotated[list[PositiveInt], NonEmpty()],
    activation: Activation = torch.tanh,
    dropout: Fraction = 0.0,
) -> OutputProjection:
    """Dense layers, each followed by the activation and dropout.

    Args:
        layer_sizes: The width of each layer.
        activation: Follows each layer.
        dropout: Follows each activation.
    """
    return OutputProjection(
        lambda width: Perceptron(width, layer_sizes, activation, dropout), layer_sizes[-1]
    )


def nonlinear_output(
    output_size: PositiveInt, activation_fn: Activation = torch.tanh, dropout: Fraction = 0.0
) -> OutputProjection:
    """One dense layer, the activation and dropout.

    Args:
        output_size: The width of the layer.
        activation_fn: Follows the layer.
        dropout: Follows the activation.
    """
    return mlp_output([output_size], activation_fn, dropout)


# Nematus sums a dense map of each of three inputs, which equals one dense map of them joined.
nematus_output = nonlinear_output


def maxout_output(maxout_size: PositiveInt, dropout: Fraction = 0.0) -> OutputProjection:
    """The greater of the two halves of a dense layer of twice the size.

    Args:
        maxout_size: The width of the result.
        dropout: Applies to the result.
    """
    return OutputProjection(lambda width: _Maxout(width, maxout_size, dropout), maxout_size)


class _Maxout(nn.Module):
    def __init__(self, input_size: int, size: int, dropout: float) -> None:
        super().__init__()
        self.dense, self.dropout = dense(input_size, 2 * size), Dropout(dropout)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.dropout(torch.maximum(*self.dense(inputs).chunk(2, dim=-1)))


class _RecurrentState(NamedTuple):
    """What the recurrent decoder carries from one token to the next."""

    hidden: Tensor
    # An LSTM's cell state, or the states of a user's step function by name.
    cell: Any
    contexts: Tensor | None
    attentions: list[Any]


class _Chunk(NamedTuple):
    """What one call of the cell and the attentions computed, for one or more positions."""

    features: Tensor
    stepped: Mapping[str, Tensor]
    attended: list[Attended]


class Decoder(AutoregressiveDecoder, short_rehearsal=True):
    """A GRU or LSTM that reads the previous token, and then queries its attentions.

    It exposes each attention's weights under the attention's name, and all that a step returns.

    Args:
        encoders: What the first state is made from; none for zeros.
        vocabulary: The tokens that it writes.
        data_id: The series of references.
        max_output_len: The most tokens that it writes or is trained on, `</s>` included.
        dropout: Applies to the embeddings, the contexts and the state that the output reads.
        embedding_size: The width of its embeddings.
        embeddings_source: A sequence whose table it uses; this decides that width.
        tie_embeddings: Use the table as the output layer too.
        label_smoothing: The share of each target that is spread over the vocabulary.
        rnn_size: The width of the state; by default that of the encoders' vectors, joined.
        output_projection: Makes the vector before the logits; by default one tanh layer.
        encoder_projection: Makes the first state; by default a dense map if `rnn_size` is given.
        attentions: Their contexts go to the output projection.
        attention_on_input: Feed the previous contexts to the cell too.
        rnn_cell: The kind of cell; or a function or module, `step(input, **states) -> dict`; or
            such a module's class, which is made with `(embedding_size, rnn_size)`.
        conditional_gru: Update a GRU's state a second time, from the contexts.
        suppress_unk: Never write `<unk>`.
    """

    def __init__(
        self,
        encoders: list[VectorPart | SequencePart],
        vocabulary: Vocabulary,
        data_id: str,
        max_output_len: PositiveInt,
        dropout: Fraction = 0.0,
        embedding_size: PositiveInt | None = None,
        embeddings_source: EmbeddedFactorSequence | None = None,
        tie_embeddings: bool = False,
        label_smoothing: Fraction | None = None,
        rnn_size: PositiveInt | None = None,
        output_projection: OutputProjection | None = None,
        encoder_projection: EncoderProjection | None = None,
        attentions: list[BaseAttention] | None = None,
        attention_on_input: bool = False,
        rnn_cell: Cell | Step = "GRU",
        conditional_gru: bool = False,
        suppress_unk: bool = False,
    ) -> None:
        super().__init__(
            vocabulary,
            data_id,
            max_output_len,
            embedding_size,
            embeddings_source,
            tie_embeddings,
            label_smoothing,
            suppress_unk,
            encoders=encoders,
            attentions=attentions or [],
        )
        self.encoders: list[Part] = list(encoders)
        self.attentions = attentions or []
        if rnn_size is None:
            if not encoders or encoder_projection not in (None, concat_encoder_projection):
                raise SettingError("this decoder needs rnn_size: no encoder's vector decides it")
            rnn_size, encoder_projection = joined_size(self.encoders), concat_encoder_projection
        if encoder_projection is None:
            encoder_projection = (
                linear_encoder_projection(dropout) if encoders else empty_initial_state
            )
        self.rnn_size = rnn_size
        self.initial_state = encoder_projection.build(self.encoders, rnn_size)
        self.dropout = Dropout(dropout)
        self.cell: nn.Module = (
            recurrent_cell(rnn_cell, self.embedding_size, rnn_size)
            if isinstance(rnn_cell, str)
            else StepLayer(rnn_cell, self.embedding_size, rnn_size, "rnn_cell")
        )

        for attention in self.attentions:
            attention.bind(rnn_size, self.embedding_size, self)
        self._context_size = sum(attention.size for attention in self.attentions)
        self.input_projection = self.second_cell = None
        if attention_on_input and self.attentions:
            self.input_projection = dense(
                self.embedding_size + self._context_size, self.embedding_size
            )
        if conditional_gru and self.attentions and isinstance(self.cell, nn.GRU):
            self.second_cell = recurrent_cell("GRU", self._context_size, rnn_size)

        if conditional_gru and self.second_cell is None:
            self.warn("this has no effect without both a GRU and an attention", "conditional_gru")
        if attention_on_input and not self.attentions:
            self.warn("this has no effect without an attention", "attention_on_input")

        default_size = self.embedding_size if tie_embeddings else rnn_size
        projection = output_projection or nonlinear_output(default_size)
        self.projection = projection.build(rnn_size + self.embedding_size + self._context_size)
        self.build_output(projection.size, "output_projection")

    def start(self, batch_size: int, **inputs: Any) -> tuple[list[Any], _RecurrentState]:
        zeros = self.table.weight.new_zeros
        if self.initial_state is None:
            hidden = zeros(batch_size, self.rnn_size)
        else:
            hidden = self.initial_state(inputs["encoders"]).to(self.table.weight.dtype)
        memory = inputs["attentions"]
        cell: Any = hidden if isinstance(self.cell, nn.LSTM) else None
        if isinstance(self.cell, StepLayer):
            cell = dict.fromkeys(self.cell.state_names, hidden)
        return memory, _RecurrentState(
            hidden,
            cell,
            None if self.input_projection is None else zeros(batch_size, 1, self._context_size),
            [each.initial_state(own) for each, own in zip(self.attentions, memory, strict=True)],
        )

    def step(
        self, memory: list[Any], state: _RecurrentState, tokens: Tensor
    ) -> tuple[Tensor, _RecurrentState]:
        hidden, state, _ = self._read(memory, state, tokens)
        return hidden, state

    def trace(self, decoding: Decoding, tokens: Tensor) -> Trace:
        hidden, _, chunks = self._read(decoding.memory, decoding.state, decoding.inputs_for(tokens))
        exposed = {name: partial(_stepped, chunks, name) for name in chunks[0].stepped}
        names, positions = self.weight_names(), {}
        for attention, path in _nested(self.attentions):
            exposed[names[attention]] = partial(_weights, chunks, path)
            memory = decoding.memory
            for index in path:
                memory = memory[index]
            if (mask := attention.positions(memory)) is not None:
                positions[names[attention]] = mask
        return Trace(tokens, self.pad_id, hidden, LazyTensors(exposed), positions)

    def weight_names(self) -> dict[BaseAttention, str]:
        """The name under which each attention, nested ones included, exposes its weights."""
        names: dict[BaseAttention, str] = {}
        seen: Counter[str] = Counter()
        for attention in dict(_nested(self.attentions)):
            name = attention.name
            names[attention] = f"{name}[{seen[name]}]" if seen[name] else name
            seen[name] += 1
        return names

    def _read(
        self, memory: list[Any], state: _RecurrentState, tokens: Tensor
    ) -> tuple[Tensor, _RecurrentState, list[_Chunk]]:
        embedded = self.dropout(self.embed(tokens))
        # Unless the contexts feed back into the cell, one call covers all positions.
        feeds_back = self.input_projection is not None or self.second_cell is not None
        cells = [each for each in (self.cell, self.second_cell) if isinstance(each, nn.RNNBase)]
        runs = [Recurrence(each, *tokens.shape) for each in cells]
        chunks = []
        for inputs in embedded.split(1, dim=1) if feeds_back else [embedded]:
            chunk, state = self._advance(runs, memory, state, inputs)
            chunks.append(chunk)
        return self.projection(torch.cat([each.features for each in chunks], dim=1)), state, chunks

    def _advance(
        self, runs: list[Recurrence], memory: list[Any], state: _RecurrentState, embedded: Tensor
    ) -> tuple[_Chunk, _RecurrentState]:
        # Cast the embeddings first. Under autocast, `cat` would otherwise convert everything to
        # float32, and the next layer would convert it back.
        inputs, narrow = embedded, embedded.to(compute_dtype(embedded))
        if self.input_projection is not None and state.contexts is not None:
            inputs = self.input_projection(torch.cat([narrow, state.contexts], dim=2))
        stepped: Mapping[str, Tensor] = {}
        if isinstance(self.cell, StepLayer):
            stepped = scanned = self.cell(inputs, state.cell)
            outputs, cell = scanned["output"], scanned.final
            hidden = outputs[:, -1].to(state.hidden.dtype)
        else:
            outputs, hidden, cell = runs[0](inputs, state.hidden, state.cell)
        query = Query(outputs, shift_right(outputs, state.hidden), inputs)
        attended: list[Attended] = [
            attention.attend(own, last, query)
            for attention, own, last in zip(self.attentions, memory, state.attentions, strict=True)
        ]
        contexts = [self.dropout(each.context) for each in attended]
        if self.second_cell is not None:
            outputs, hidden, _ = runs[1](torch.cat(contexts, dim=2), hidden, None)
        fed_back = None if state.contexts is None else torch.cat(contexts, dim=2)
        features = torch.cat([self.dropout(outputs.to(narrow.dtype)), narrow, *contexts], dim=2)
        following = _RecurrentState(hidden, cell, fed_back, [each.state for each in attended])
        return _Chunk(features, stepped, attended), following


def _nested(attentions: Sequence[BaseAttention]) -> Iterator[tuple[BaseAttention, list[int]]]:
    """Each attention and those that it combines, with the indices that lead to it."""
    for index, attention in enumerate(attentions):
        yield attention, [index]
        for inner, path in _nested(attention.attentions):
            yield inner, [index, *path]


def _stepped(chunks: list[_Chunk], name: str) -> Tensor:
    return torch.cat([chunk.stepped[name] for chunk in chunks], dim=1)


def _weights(chunks: list[_Chunk], path: list[int]) -> Tensor:
    attended = [chunk.attended[path[0]] for chunk in chunks]
    for index in path[1:]:
        attended = [each.inner[index] for each in attended]
    return torch.cat([each.weights for each in attended], dim=1)
