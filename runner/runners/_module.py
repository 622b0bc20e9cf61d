"""The runner of a plain torch module."""

from typing import Any

from torch import Tensor

from runner.decoders import ModuleDecoder
from runner.runners._base import Postprocess, Runner


class ModuleRunner(Runner):
    """The module's output, as an array for each example. Logs `loss`.

    Args:
        output_series: The name of the series that it makes.
        decoder: The module.
        argmax: Give the number of the greatest class instead. Classes are on axis 1, as for
            torch's losses.
        postprocess: Maps a batch of outputs to as many others.
    """

    def __init__(
        self,
        output_series: str,
        decoder: ModuleDecoder,
        argmax: bool = False,
        postprocess: Postprocess | None = None,
    ) -> None:
        super().__init__(output_series, decoder, decoder, {"loss": decoder.cost}, postprocess)
        self.argmax = argmax

    def outputs(self, value: Any) -> list[Any]:
        output: Tensor = value[0] if isinstance(value, tuple) else value
        if self.argmax:
            return output.argmax(dim=1).tolist()
        return list((output.float() if output.is_floating_point() else output).cpu().numpy())
