"""A sequence made longer and narrower."""

from dataclasses import replace

from torch import nn

from runner.arguments import PositiveInt
from runner.errors import Setting, SettingError
from runner.graph import SequencePart, States
from runner.nn import Activation, dense


class SequenceSplitter(SequencePart):
    """Cuts each state into `factor` consecutive ones, as CTC needs for outputs longer than inputs.

    Args:
        parent: What it reads.
        factor: How many times longer and narrower the result is.
        projection_size: The width of a dense layer before the split.
        projection_activation: Follows that layer.
    """

    def __init__(
        self,
        parent: SequencePart,
        factor: PositiveInt,
        projection_size: PositiveInt | None = None,
        projection_activation: Activation | None = None,
    ) -> None:
        super().__init__(sequence=parent)
        if projection_activation is not None and projection_size is None:
            message = "there is no projection for this activation to follow"
            raise SettingError(message, "projection_activation", hint="set projection_size")
        width = projection_size or parent.size
        source = Setting(self, "projection_size") if projection_size else parent.size_source
        if width % factor:
            raise SettingError(
                f"a width of {width} cannot be split evenly into {factor} states",
                "factor",
                hint=f"set projection_size to a multiple of {factor}",
                related=[replace(source, remark="the width is set here")],
            )
        self.parent, self.factor, self.activation = parent, factor, projection_activation
        self.states_per_input = factor
        self.projection = dense(parent.size, width) if projection_size else nn.Identity()
        self.size, self.size_source = width // factor, source

    def forward(self, sequence: States) -> States:
        values = self.projection(sequence.values)
        if self.activation is not None:
            values = self.activation(values)
        mask = sequence.mask.repeat_interleave(self.factor, dim=1)
        return States(values.reshape(*mask.shape, self.size) * mask[..., None], mask)
