"""Recurrent encoders, with torch's cells or with a user's step function."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
from torch import Tensor, nn

from runner.arguments import Fraction, NonEmpty, PositiveInt
from runner.encoders._inputs import EmbeddedFactorSequence, EmbeddedSequence
from runner.errors import Setting
from runner.graph import Encoded, Exposing, Initializer, SequencePart, States, VectorPart
from runner.nn import (
    Cell,
    Direction,
    Dropout,
    LayerNorm,
    LazyTensors,
    RecurrentLayer,
    Step,
    StepLayer,
    lengths_of,
)
from runner.vocabulary import Vocabulary

LayerSpec = (
    PositiveInt
    | tuple[PositiveInt]
    | tuple[PositiveInt, Direction]
    | tuple[PositiveInt, Direction, Cell]
)


class RecurrentEncoder(SequencePart, VectorPart):
    """A stack of recurrent layers. Its vector is the last layer's final state.

    Args:
        input_sequence: What it reads.
        rnn_layers: For each layer `(size, direction, cell)`, by default bidirectional and GRU.
            A bidirectional layer has twice its size as its width.
        add_residual: Add each layer's input to its output, where their widths are equal.
        add_layer_norm: Normalise each layer's input.
        include_final_layer_norm: Normalise the result.
        dropout: Applies to the input and after each layer.
    """

    def __init__(
        self,
        input_sequence: SequencePart,
        rnn_layers: Annotated[list[LayerSpec], NonEmpty()],
        add_residual: bool = False,
        add_layer_norm: bool = False,
        include_final_layer_norm: bool = True,
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__(sequence=input_sequence)
        self.input_sequence, self.add_residual = input_sequence, add_residual
        self.dropout = Dropout(dropout)
        self.norms, self.layers = nn.ModuleList(), nn.ModuleList()
        self.size, has_residual = input_sequence.size, False
        for spec in rnn_layers:
            layer = RecurrentLayer(self.size, *((spec,) if isinstance(spec, int) else spec))
            self.norms.append(LayerNorm(self.size) if add_layer_norm else nn.Identity())
            self.layers.append(layer)
            self.size, has_residual = layer.size, has_residual or layer.size == self.size
        if add_residual and not has_residual:
            self.warn("this has no effect, since no layer is as wide as its input", "add_residual")
        self.final_norm = LayerNorm(self.size) if include_final_layer_norm else nn.Identity()
        self.size_source = Setting(self, "rnn_layers", (len(rnn_layers) - 1,))

    def forward(self, sequence: States) -> Encoded:
        values, mask = self.dropout(sequence.values), sequence.mask
        final = None
        for norm, layer in zip(self.norms, self.layers, strict=True):
            states, last = map(self.dropout, layer(norm(values), mask))
            if self.add_residual and states.shape == values.shape:
                states, last = states + values, last if final is None else last + final
            values, final = states, last
        return Encoded(self.final_norm(values) * mask[..., None], mask, self.final_norm(final))


class SentenceEncoder(RecurrentEncoder):
    """An `EmbeddedSequence`, kept as `input_sequence`, and one recurrent layer.

    Args:
        vocabulary: Gives the tokens their ids.
        data_id: The series.
        embedding_size: The width of the embeddings.
        rnn_size: The size of each direction.
        rnn_cell: The kind of layer.
        rnn_direction: Which way it reads.
        add_residual: Add the embeddings to the states, if their widths are equal.
        add_layer_norm: Normalise the embeddings.
        max_input_len: Longer examples are cut.
        dropout: Applies to the embeddings and the states.
        embedding_initializer: Fills the embedding table.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        data_id: str,
        embedding_size: PositiveInt,
        rnn_size: PositiveInt,
        rnn_cell: Cell = "GRU",
        rnn_direction: Direction = "bidirectional",
        add_residual: bool = False,
        add_layer_norm: bool = False,
        max_input_len: PositiveInt | None = None,
        dropout: Fraction = 0.0,
        embedding_initializer: Initializer | None = None,
    ) -> None:
        embedded = EmbeddedSequence(vocabulary, data_id, embedding_size, max_input_len)
        layers: list[LayerSpec] = [(rnn_size, rnn_direction, rnn_cell)]
        super().__init__(embedded, layers, add_residual, add_layer_norm, dropout=dropout)
        self.adopt(embedded, "input")
        self.max_input_len = max_input_len
        self.vocabulary, self.data_id = vocabulary, data_id
        self.size_source = Setting(self, "rnn_size")
        if embedding_initializer is not None:
            embedded.initializers.append(("embeddings.0.weight", embedding_initializer))


class FactoredEncoder(RecurrentEncoder):
    """An `EmbeddedFactorSequence`, kept as `input_sequence`, and one recurrent layer.

    Args:
        vocabularies: One for each series.
        data_ids: The series. The first gives the mask.
        embedding_sizes: The width of each series' embeddings.
        rnn_size: The size of each direction.
        rnn_cell: The kind of layer.
        rnn_direction: Which way it reads.
        add_residual: Add the embeddings to the states, if their widths are equal.
        add_layer_norm: Normalise the embeddings.
        max_input_len: Longer examples are cut.
        dropout: Applies to the embeddings and the states.
        input_initializers: The `initializers` of the embedded sequence.
    """

    def __init__(
        self,
        vocabularies: list[Vocabulary],
        data_ids: Annotated[list[str], NonEmpty()],
        embedding_sizes: list[PositiveInt],
        rnn_size: PositiveInt,
        rnn_cell: Cell = "GRU",
        rnn_direction: Direction = "bidirectional",
        add_residual: bool = False,
        add_layer_norm: bool = False,
        max_input_len: PositiveInt | None = None,
        dropout: Fraction = 0.0,
        input_initializers: list[tuple[str, Initializer]] | None = None,
    ) -> None:
        embedded = EmbeddedFactorSequence(vocabularies, data_ids, embedding_sizes, max_input_len)
        layers: list[LayerSpec] = [(rnn_size, rnn_direction, rnn_cell)]
        super().__init__(embedded, layers, add_residual, add_layer_norm, dropout=dropout)
        self.adopt(embedded, "input")
        self.max_input_len = max_input_len
        self.vocabularies, self.data_ids = vocabularies, data_ids
        self.size_source = Setting(self, "rnn_size")
        embedded.initializers += input_initializers or []


class ScanEncoder(SequencePart, VectorPart):
    """Runs a step over a sequence, from states of zeros. Its vector is the last output.

    Each value that the step returns is exposed by name; the second direction's as `backward_NAME`.

    Args:
        input_sequence: What it reads.
        step: A function or module, `step(input, **states) -> dict`, or such a module's class,
            which is made with `(input_size, size)`.
        rnn_size: The width of each state and of the output; by default that of the input.
        rnn_direction: Which way it reads. Two directions have separate parameters.
        dropout: Applies to the input and the outputs.
    """

    def __init__(
        self,
        input_sequence: SequencePart,
        step: Step,
        rnn_size: PositiveInt | None = None,
        rnn_direction: Direction = "forward",
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__(sequence=input_sequence)
        self.input_sequence, self.rnn_direction = input_sequence, rnn_direction
        self.rnn_size = rnn_size or input_sequence.size
        self.dropout = Dropout(dropout)
        steps = [step, copy.deepcopy(step)] if rnn_direction == "bidirectional" else [step]
        self.layers = nn.ModuleList(
            StepLayer(each, input_sequence.size, self.rnn_size) for each in steps
        )
        self.size = self.rnn_size * len(steps)
        self.size_source = Setting(self, "rnn_size") if rnn_size else input_sequence.size_source

    def forward(self, sequence: States) -> Exposing:
        inputs, mask = self.dropout(sequence.values), sequence.mask
        zeros = torch.zeros(len(mask), self.rnn_size, device=mask.device)
        rows = torch.arange(len(mask), device=mask.device)
        outputs, finals = [], []
        exposed: dict[str, Callable[[], Tensor]] = {}
        for index, layer in enumerate(self.layers):
            is_second = index == 1
            reverse = is_second or self.rnn_direction == "backward"
            first = dict.fromkeys(layer.state_names, zeros)  # type: ignore[arg-type]
            scanned = layer(inputs, first, mask, reverse)
            last = mask.int().argmax(dim=1) if reverse else (lengths_of(mask) - 1).clamp(min=0)
            outputs.append(scanned["output"])
            finals.append(scanned["output"][rows, last])
            prefix = "backward_" if is_second else ""
            exposed |= {prefix + name: partial(scanned.__getitem__, name) for name in scanned}
        values, final = self.dropout(torch.cat(outputs, 2)), self.dropout(torch.cat(finals, 1))
        return Exposing(values, mask, final, LazyTensors(exposed))
