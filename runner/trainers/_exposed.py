"""An objective on a value that a part exposes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from runner.decoders import AutoregressiveDecoder, Exposed
from runner.errors import Setting, SettingError
from runner.graph import Fetch, Loss, Part
from runner.trainers._objective import Objective, Weight


class ExposedValueObjective(Objective):
    """An exposed value, summed at each position and averaged over those that are not padding.

    Args:
        part: An encoder, or a decoder, which then reads the reference.
        value: The value's name. An attention's weights have the attention's name.
        function: Applies to each number first, such as `torch.square` or `torch.special.entr`.
        weight: None means 1. A negative weight makes the value grow.
    """

    def __init__(
        self,
        part: Part,
        value: str,
        function: Callable[..., Tensor] | None = None,
        weight: Weight | None = None,
    ) -> None:
        source = part.train_trace if isinstance(part, AutoregressiveDecoder) else part
        super().__init__(part, Fetch(self._loss, source=source), weight)
        self.function, self._label = function, value

    def _loss(self, source: Any) -> Loss:
        exposed = Exposed.find(source, self._label, Setting(self, "value"))
        values = exposed.or_zero(exposed.values.float())
        if self.function is not None:
            mapped = self.function(values)
            if getattr(mapped, "shape", None) != values.shape:
                message = f"this must give a tensor of its argument's shape, {list(values.shape)}"
                raise SettingError(message, Setting(self, "function"))
            values = exposed.or_zero(mapped)
        return Loss(values.sum(), exposed.mask.sum())
