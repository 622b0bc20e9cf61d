"""`SequenceRegressor`, which predicts numbers for each example."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from torch import Tensor, nn

from runner.arguments import Fraction, NonEmpty, PositiveInt
from runner.decoders._base import BaseDecoder
from runner.errors import Setting
from runner.feeding import Array, Corpus, ExampleError
from runner.graph import Encoded, Fetch, Grid, Loss, VectorPart, vector_of
from runner.nn import Activation, Perceptron, dense


class SequenceRegressor(BaseDecoder):
    """A perceptron on the encoders' vectors, side by side. Its cost is the mean squared error.

    Args:
        encoders: What it reads.
        data_id: The series of targets, as numbers or numerals.
        layers: The sizes of the hidden layers, if any.
        activation_fn: Follows each hidden layer.
        dropout: Follows each hidden layer.
        dimension: How many numbers an example has.
        standardize: Learn and compute the cost on targets of mean 0 and variance 1, by the figures
            of the training data. Predictions are in the targets' own unit all the same.

    Attributes:
        squared_error: Gives the `Loss` in the targets' own unit.
        predictions: Gives [batch, dimension]; for an ensemble, the mean.
    """

    kind_description = "a regressor"

    def __init__(
        self,
        encoders: Annotated[list[VectorPart], NonEmpty()],
        data_id: str,
        layers: list[PositiveInt] | None = None,
        activation_fn: Activation = torch.relu,
        dropout: Fraction = 0.0,
        dimension: PositiveInt = 1,
        standardize: bool = True,
    ) -> None:
        super().__init__(encoded=encoders)
        self.data_id = data_id
        self.size, self.size_source = dimension, Setting(self, "dimension")
        width = sum(encoder.output_size for encoder in encoders)
        self.hidden = Perceptron(width, layers or [], activation_fn, dropout)
        if not layers and (dropout or activation_fn is not torch.relu):
            idle = "dropout" if activation_fn is torch.relu else "activation_fn"
            self.warn("this has no effect without layers", idle)
        self.output = dense(self.hidden.size, dimension)
        self.scaling, self._learns_scale = _Scaling(dimension), standardize

        self.targets = _RegressionTargets(data_id, (dimension,))
        self.cost = Fetch(self._cost, predictions=self, targets=self.targets)
        self.squared_error = Fetch(_squared_error, predictions=self, targets=self.targets)
        self.predictions = Fetch.across_models(_mean, predictions=self)

    def forward(self, encoded: list[Tensor | Encoded | Grid]) -> Tensor:
        vectors = [vector_of(each).to(self.output.weight.dtype) for each in encoded]
        # Autocast is off because bfloat16 keeps fewer than three digits of a prediction.
        with torch.autocast(vectors[0].device.type, enabled=False):
            standard = self.output(self.hidden(torch.cat(vectors, dim=1)))
        return self.scaling.mean + standard * self.scaling.log_deviation.exp()

    def learn_from(self, corpus: Corpus) -> None:
        if not self._learns_scale or self.targets not in corpus.fields:
            return
        targets = torch.cat([each.collate([self.targets])[self.targets] for each in corpus.kept()])
        deviation, mean = torch.std_mean(targets.double(), dim=0, correction=0)
        self.scaling.mean.copy_(mean)
        self.scaling.log_deviation.copy_(deviation.where(deviation > 0, 1).log())

    def note_loaded(self, tensor: Tensor) -> None:
        self._learns_scale = False  # Trained weights fit only the scale that they came with.

    def _cost(self, predictions: Tensor, targets: Tensor) -> Loss:
        errors = (predictions - targets) / self.scaling.log_deviation.exp()
        return Loss(errors.square().sum(), targets.numel())


class _Scaling(nn.Module):
    """The targets' mean and deviation. Zeros, as weights of format 1 get, change nothing."""

    added_in_format = 2
    mean: Tensor
    log_deviation: Tensor

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dimension))
        self.register_buffer("log_deviation", torch.zeros(dimension))


def _squared_error(predictions: Tensor, targets: Tensor) -> Loss:
    return Loss((predictions - targets).square().sum(), targets.numel())


@dataclass(frozen=True)
class _RegressionTargets(Array):
    """An `Array` that explains what to do when an example has too many numbers."""

    def _shaped(self, array: np.ndarray, index: int) -> np.ndarray:
        (dimension,) = self.shape or ()
        if not array.size:
            hint = "leave such rows out; dataset.from_file does with `required`"
            raise ExampleError("there is no number", index, hint=hint)
        if array.size > dimension:
            raise ExampleError(
                f"it has {array.size} numbers, and the regressor's dimension is {dimension}",
                index,
                hint=f"set dimension={array.size} to learn them all, or read fewer columns; "
                "one number must be written without spaces",
            )
        return super()._shaped(array, index)


def _mean(predictions: list[Tensor]) -> Tensor:
    return torch.stack(predictions).mean(dim=0)
