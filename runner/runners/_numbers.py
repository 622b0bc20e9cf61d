"""Runners whose outputs are numbers."""

from torch import Tensor

from runner.decoders import SequenceRegressor
from runner.runners._base import Postprocess, Runner
from runner.runners._text import XentRunner


class RegressionRunner(Runner):
    """A regressor's numbers, as a list for each example. Logs their mean squared error as `mse`.

    Args:
        output_series: The name of the series that it makes.
        decoder: The regressor.
        postprocess: Maps a batch of outputs to as many others.
    """

    def __init__(
        self, output_series: str, decoder: SequenceRegressor, postprocess: Postprocess | None = None
    ) -> None:
        losses = {"mse": decoder.cost}
        super().__init__(output_series, decoder, decoder.predictions, losses, postprocess)

    def outputs(self, value: Tensor) -> list[list[float]]:
        return value.tolist()


class PerplexityRunner(XentRunner):
    """For each reference, e to the mean cross-entropy of its tokens. Logs `xent`.

    Args:
        output_series: The name of the series that it makes.
        decoder: An autoregressive decoder or a labeler.
    """

    def outputs(self, value: tuple[Tensor, Tensor]) -> list[float]:  # type: ignore[override]
        xents, mask = value
        return ((xents * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)).exp().tolist()
