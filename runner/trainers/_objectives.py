"""Objectives: the terms of the sum that a trainer minimises."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from torch import Tensor

from runner.arguments import Range
from runner.decoders import (
    AutoregressiveDecoder,
    BaseDecoder,
    Classifier,
    Discriminator,
    Exposed,
    TextDecoder,
)
from runner.errors import Setting, SettingError
from runner.graph import Fetch, Loss, Node, Part, parts_of

Weight = Annotated[float, Range(above=float("-inf"), below=float("inf"))]


class Objective:
    """The mean of a `Loss`, times a weight.

    Args:
        decoder: The part that it trains. The objective is logged under that part's name.
        loss: The node that gives the `Loss`.
        weight: None means 1.

    Attributes:
        companions: Other objectives, which a trainer minimises along with this one.
        without_dropout: Parts that are in evaluation mode during the updates of its trainer.
    """

    kind_description = "an objective"
    _label = "cost"
    companions: Sequence["Objective"] = ()
    without_dropout: Sequence[Part] = ()

    def __init__(self, decoder: Part, loss: Node, weight: Weight | None = None) -> None:
        self.decoder, self.loss = decoder, loss
        self.weight = 1.0 if weight is None else weight

    @property
    def name(self) -> str:
        return f"{self.decoder.name}/{self._label}"

    @property
    def counts_tokens(self) -> bool:
        """Whether its loss is a mean over tokens, and not over examples."""
        return isinstance(self.decoder, TextDecoder) and not isinstance(self.decoder, Classifier)

    def trained_parts(self) -> list[Part]:
        """The parts whose parameters its trainer updates."""
        is_discriminator = (
            isinstance(self.decoder, Discriminator) and self.loss is self.decoder.cost
        )
        return [self.decoder] if is_discriminator else parts_of([self.loss])


class CostObjective(Objective):
    """A decoder's own cost, such as its cross-entropy, times a weight."""

    def __init__(self, decoder: BaseDecoder, weight: Weight | None = None) -> None:
        super().__init__(decoder, decoder.cost, weight)


class GeneratorObjective(Objective):
    """Trains a GAN's generator to have its examples taken for real, and nothing else with it.

    Args:
        discriminator: Judges the examples of its `generator`.
        weight: None means 1.
    """

    def __init__(self, discriminator: Discriminator, weight: Weight | None = None) -> None:
        super().__init__(discriminator.generator, discriminator.generator_cost, weight)

    def trained_parts(self) -> list[Part]:
        return parts_of([self.decoder])


class ExposedValueObjective(Objective):
    """Minimises an exposed value: its sum at each position, averaged over the real positions.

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
