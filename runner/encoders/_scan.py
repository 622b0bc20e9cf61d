"""An encoder made from a user's step function."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from runner.arguments import Fraction, PositiveInt
from runner.errors import Setting
from runner.graph import Exposing, SequencePart, States, VectorPart
from runner.nn import Direction, Dropout, Step, lengths_of
from runner.nn._scan import LazyTensors
from runner.nn._step import StepLayer


class ScanEncoder(SequencePart, VectorPart):
    """Runs a step over a sequence, from states of zeros. Its vector is the last output.

    All that the step returns is exposed; that of a second direction as `backward_NAME`.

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
        for second, layer in enumerate(self.layers):
            reverse = bool(second) or self.rnn_direction == "backward"
            first = dict.fromkeys(layer.state_names, zeros)  # type: ignore[arg-type]
            scanned = layer(inputs, first, mask, reverse)
            last = mask.int().argmax(dim=1) if reverse else (lengths_of(mask) - 1).clamp(min=0)
            outputs.append(scanned["output"])
            finals.append(scanned["output"][rows, last])
            prefix = "backward_" if second else ""
            exposed |= {prefix + name: partial(scanned.__getitem__, name) for name in scanned}
        values, final = self.dropout(torch.cat(outputs, 2)), self.dropout(torch.cat(finals, 1))
        return Exposing(values, mask, final, LazyTensors(exposed))
