"""One term of what a trainer minimises."""

from collections.abc import Sequence
from typing import Annotated

from runner.arguments import Range
from runner.decoders import BaseDecoder
from runner.graph import Node, Part

Weight = Annotated[float, Range(above=float("-inf"), below=float("inf"))]


class Objective:
    """The mean of a `Loss`, times a weight.

    Args:
        decoder: The part that it trains, after which it is logged.
        loss: The node that gives the `Loss`.
        weight: None means 1.

    Attributes:
        companions: Other objectives, which a trainer minimises along with this one.
    """

    kind_description = "an objective"
    _label = "cost"
    companions: Sequence["Objective"] = ()

    def __init__(self, decoder: Part, loss: Node, weight: Weight | None = None) -> None:
        self.decoder, self.loss = decoder, loss
        self.weight = 1.0 if weight is None else weight

    @property
    def name(self) -> str:
        return f"{self.decoder.name}/{self._label}"


class CostObjective(Objective):
    """A decoder's own cost, such as its cross-entropy, times a weight."""

    def __init__(self, decoder: BaseDecoder, weight: Weight | None = None) -> None:
        super().__init__(decoder, decoder.cost, weight)
