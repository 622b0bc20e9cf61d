"""A part of one's own, and made-up data to try it on. own_part.ini names both."""

import random

from torch import nn

from runner.arguments import PositiveInt
from runner.dataset import Dataset
from runner.graph import Part, SequencePart, States
from runner.monitoring import record


class GatedConvolution(Part):
    """Reads each token with the `window - 1` before it, through a gate."""

    def __init__(self, input_sequence: SequencePart, size: PositiveInt, window: PositiveInt):
        super().__init__(inputs=input_sequence)
        self.size, self.window = size, window
        self.convolution = nn.Conv1d(input_sequence.size, 2 * size, window)

    def forward(self, inputs: States) -> States:
        padded = nn.functional.pad(inputs.values.mT, (self.window - 1, 0))
        content, energies = self.convolution(padded).mT.chunk(2, dim=-1)
        gates = energies.sigmoid()
        record(f"{self.name}/gate", gates, inputs.mask)
        return States(content * gates * inputs.mask[..., None], inputs.mask)


def echoes(name: str, count: PositiveInt) -> Dataset:
    """Random letters, each labelled by whether it repeats one of the three before it."""
    draw = random.Random(name)
    letters = [draw.choices("abcdef", k=draw.randint(12, 20)) for _ in range(count)]
    labels = [
        ["echo" if each in row[max(0, at - 3) : at] else "new" for at, each in enumerate(row)]
        for row in letters
    ]
    return Dataset(name, {"letters": letters, "labels": labels})
