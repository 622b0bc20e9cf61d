"""`Discriminator`, which makes a GAN of two plain torch modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from runner.decoders._base import BaseDecoder
from runner.decoders._module import ModuleDecoder
from runner.encoders import call_module
from runner.errors import Setting
from runner.feeding import AsGiven
from runner.graph import Fetch, Loss
from runner.monitoring import record


class Discriminator(BaseDecoder):
    """The discriminator of a GAN. Its cost is the loss on real examples plus that on made ones.

    Give it a trainer of its own, and another trainer its `trainers.GeneratorObjective`.

    Args:
        module: It is called with examples, and then any conditions, and gives a score for each.
        generator: Makes the examples.
        data_id: The series of real examples.
        loss: A function of the scores and of targets of their shape, which are 1 for real examples
            and 0 for made ones, such as `torch.nn.functional.binary_cross_entropy_with_logits`.
        conditions: Series that it reads beside each example, such as their class.

    Attributes:
        generator_cost: Gives the `Loss` of the made examples against targets of 1.
    """

    kind_description = "a discriminator"

    def __init__(
        self,
        module: nn.Module,
        generator: ModuleDecoder,
        data_id: str,
        loss: Callable[..., Tensor],
        conditions: list[str] | None = None,
    ) -> None:
        super().__init__(real=AsGiven(data_id), conditions=list(map(AsGiven, conditions or ())))
        self.module, self.generator, self.data_id = module, generator, data_id
        self.loss = loss() if isinstance(loss, type) else loss
        made = {"made": generator, "conditions": self.edges["conditions"]}
        self.cost = Fetch(self._cost, real_scores=self, **made)
        self.generator_cost = Fetch(self._generator_cost, **made)

    def forward(self, real: Tensor, conditions: list[Tensor]) -> Tensor:
        return call_module(self.module, [real.float(), *conditions])

    def _cost(self, real_scores: Tensor, made: Any, conditions: list[Tensor]) -> Loss:
        scores = self(self._examples(made).detach(), conditions)
        record(f"{self.name}/real_score", real_scores)
        record(f"{self.name}/made_score", scores)
        return Loss(self._total(real_scores, 1) + self._total(scores, 0), len(scores))

    def _generator_cost(self, made: Any, conditions: list[Tensor]) -> Loss:
        scores = self(self._examples(made), conditions)
        return Loss(self._total(scores, 1), len(scores))

    def _examples(self, made: Any) -> Tensor:
        return self.generator.prediction(made, None, Setting(self.generator, "output"))

    def _total(self, scores: Tensor, target: float) -> Tensor:
        with torch.autocast(scores.device.type, enabled=False):
            value = self.loss(scores.float(), torch.full_like(scores, target, dtype=torch.float32))
        is_sum = getattr(self.loss, "reduction", None) == "sum"
        return value if is_sum else value.mean() * len(scores)
