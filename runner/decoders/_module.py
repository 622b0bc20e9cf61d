"""A plain torch module and a plain torch loss as the whole model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.decoders._base import BaseDecoder
from runner.encoders import ModuleInputs, call_module, input_nodes, try_module
from runner.errors import SettingError
from runner.feeding import Array, Field
from runner.graph import Fetch, Loss

# These losses take class numbers even when the targets have the shape of the output.
_CLASS_LOSSES = (nn.MultiLabelMarginLoss,)
# The targets of these losses are classes or their probabilities, and never quantities.
_CLASSIFYING_MODULES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.BCEWithLogitsLoss)
_CLASSIFYING_FUNCTIONS = (
    nn.functional.cross_entropy,
    nn.functional.nll_loss,
    nn.functional.binary_cross_entropy_with_logits,
)


class ModuleDecoder(BaseDecoder):
    """Any `nn.Module`, trained by any loss of its output and a series of targets.

    Args:
        module: It is called with the inputs, in their order.
        inputs: Names of series of arrays, parts that give vectors, or fields.
        data_id: The targets. Where they are as many numbers as the output has, they get its
            shape, and otherwise they are class numbers. A field is passed on as it is.
        loss: A module or function of the output and the targets, such as
            `torch.nn.CrossEntropyLoss`. It is taken as a mean over examples, unless its
            `reduction` is "sum".
    """

    kind_description = "a ModuleDecoder"

    def __init__(
        self,
        module: nn.Module,
        inputs: ModuleInputs,
        data_id: str | Field,
        loss: Callable[..., Any],
    ) -> None:
        nodes = input_nodes(inputs)
        super().__init__(inputs=nodes)
        self.module, self.loss = module, loss() if isinstance(loss, type) else loss
        try_module(module, nodes)
        self._targets = _ModuleTargets(data_id) if isinstance(data_id, str) else data_id
        self.cost = Fetch(self._cost, output=self, targets=self._targets)

    def tolerates_rounding(self, field: Field) -> bool:
        loss = self.loss
        classifies = isinstance(loss, _CLASSIFYING_MODULES) or loss in _CLASSIFYING_FUNCTIONS
        return classifies and field is self._targets

    def forward(self, inputs: list[Any]) -> Any:
        return call_module(self.module, inputs)

    def _cost(self, output: Any, targets: Any) -> Loss:
        if isinstance(output, Tensor):
            output = output.float() if output.is_floating_point() else output
            if isinstance(self._targets, _ModuleTargets):
                targets = self._shaped(targets, output)
        first = targets[0] if isinstance(targets, tuple) else targets
        count = len(first)
        # Some losses, such as BCELoss, refuse to run in reduced precision.
        with torch.autocast(first.device.type, enabled=False):
            value = self.loss(output, targets)
        is_sum = getattr(self.loss, "reduction", None) == "sum"
        return Loss(value if is_sum else value.mean() * count, count)

    def _shaped(self, targets: Tensor, output: Tensor) -> Tensor:
        if targets.numel() == output.numel() and not isinstance(self.loss, _CLASS_LOSSES):
            return targets.float().reshape(output.shape)
        if targets.is_floating_point():
            shapes = f"{list(output.shape[1:])}, and targets of shape {list(targets.shape[1:])}"
            raise SettingError(f"outputs have shape {shapes} are not class numbers", "data_id")
        return targets[:, 0] if targets.shape[1:] == (1,) else targets


@dataclass(frozen=True)
class _ModuleTargets(Array):
    """Targets that are quantities or class numbers. The shape of the output decides which."""

    def collate(self, encoded: list[np.ndarray]) -> Tensor:
        """Give whole numbers an integer type here, since a test on a GPU would have to wait."""
        values = super().collate(encoded)
        integers = values.long()
        return integers if torch.equal(integers.float(), values) else values

    def extremes(self, encoded: np.ndarray) -> tuple[float, ...]:
        fraction = np.abs(encoded - encoded.round())
        return encoded.max(initial=0), -encoded.min(initial=0), fraction.max(initial=0)
