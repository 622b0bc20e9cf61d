"""The runner of a plain torch module."""

from typing import Any

import torch
from torch import Tensor, nn

from runner.decoders import ModuleDecoder
from runner.errors import Setting, SettingError
from runner.graph import Fetch
from runner.runners._base import Postprocess, Runner

# Each loss as a class and as a function, and the score at which both classes are equally likely.
_BINARY_LOSSES = (
    (nn.BCEWithLogitsLoss, nn.functional.binary_cross_entropy_with_logits, 0.0),
    (nn.BCELoss, nn.functional.binary_cross_entropy, 0.5),
)


class ModuleRunner(Runner):
    """The module's output, as an array for each example. Logs `loss`.

    An ensemble gives the mean of its modules' outputs.

    Args:
        output_series: The name of the series that it makes.
        decoder: The module.
        argmax: Give the number of the greatest class instead. Classes are on axis 1, as for
            torch's losses. Under binary cross-entropy, a single score gives 0 or 1.
        postprocess: Maps a batch of outputs to as many others.
    """

    def __init__(
        self,
        output_series: str,
        decoder: ModuleDecoder,
        argmax: bool = False,
        postprocess: Postprocess | None = None,
    ) -> None:
        fetch = Fetch.across_models(_mean, outputs=decoder)
        super().__init__(output_series, decoder, fetch, {"loss": decoder.cost}, postprocess)
        self.argmax, self._loss = argmax, decoder.loss

    def outputs(self, value: Tensor) -> list[Any]:
        if self.argmax and value.shape[1:] in ((), (1,)):
            return (value.flatten() > self._threshold()).long().tolist()
        return value.argmax(dim=1).tolist() if self.argmax else list(value.cpu().numpy())

    def _threshold(self) -> float:
        for kind, function, threshold in _BINARY_LOSSES:
            if isinstance(self._loss, kind) or self._loss is function:
                return threshold
        raise SettingError(
            "the module gives one number for an example, so there are no classes to choose from",
            Setting(self, "argmax"),
            hint="give it an output for each class, or use torch.nn.BCEWithLogitsLoss",
        )


def _mean(outputs: list[Any]) -> Tensor:
    tensors = [each[0] if isinstance(each, tuple) else each for each in outputs]
    if len(tensors) == 1 and not tensors[0].is_floating_point():
        return tensors[0]
    return torch.stack(tensors).float().mean(dim=0)
