"""Views that give another part's value unchanged, and stop or negate its gradient."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from runner.graph import Grid, Part, SequencePart, SpatialPart, States, VectorPart, vector_of


class _Reversal(torch.autograd.Function):
    """The identity, with a negated gradient."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return -gradient


class _View(Part):
    """Passes on another part's value. It negates the gradient, unless `blocks_gradient` is set."""

    blocks_gradient = False

    def __init__(self, viewed: Part) -> None:
        super().__init__(value=viewed)
        self.size, self.size_source = viewed.size, viewed.size_source

    def _through(self, tensor: Tensor) -> Tensor:
        return tensor.detach() if self.blocks_gradient else _Reversal.apply(tensor)


class _VectorView(_View, VectorPart):
    """A view of a part's vector."""

    def __init__(self, viewed: VectorPart) -> None:
        super().__init__(viewed)
        self.size = viewed.output_size

    def forward(self, value: Any) -> Tensor:
        return self._through(vector_of(value))


class _SequenceView(_View, SequencePart):
    """A view of a part's states."""

    def forward(self, value: States) -> States:
        return States(self._through(value.values), value.mask)


class _MapView(_View, SpatialPart, VectorPart):
    """A view of a part's spatial map and its vector."""

    def __init__(self, viewed: SpatialPart) -> None:
        super().__init__(viewed)
        self.output_size = viewed.output_size

    def forward(self, value: Grid) -> Grid:
        values, output = self._through(value.values), self._through(value.output)
        return replace(value, values=values, output=output)


class BlockedGradientVector(_VectorView):
    """The vector of `blocked_object`, which learns nothing from what reads this view.

    Args:
        blocked_object: The part that gets no gradient through this view.
    """

    blocks_gradient = True

    def __init__(self, blocked_object: VectorPart) -> None:
        super().__init__(blocked_object)
        self.blocked_object = blocked_object


class BlockedGradientSequence(_SequenceView):
    """The states of `blocked_object`, which learns nothing from what reads this view.

    Args:
        blocked_object: The part that gets no gradient through this view.
    """

    blocks_gradient = True

    def __init__(self, blocked_object: SequencePart) -> None:
        super().__init__(blocked_object)
        self.blocked_object = blocked_object


class BlockedGradientMap(_MapView):
    """The spatial map of `blocked_object`, which learns nothing from what reads this view.

    Args:
        blocked_object: The part that gets no gradient through this view.
    """

    blocks_gradient = True

    def __init__(self, blocked_object: SpatialPart) -> None:
        super().__init__(blocked_object)
        self.blocked_object = blocked_object


class ReversedGradientVector(_VectorView):
    """The vector of `reversed_object`, which learns to defeat what reads this view.

    Args:
        reversed_object: The part that gets the negated gradient through this view.
    """

    def __init__(self, reversed_object: VectorPart) -> None:
        super().__init__(reversed_object)
        self.reversed_object = reversed_object


class ReversedGradientSequence(_SequenceView):
    """The states of `reversed_object`, which learns to defeat what reads this view.

    Args:
        reversed_object: The part that gets the negated gradient through this view.
    """

    def __init__(self, reversed_object: SequencePart) -> None:
        super().__init__(reversed_object)
        self.reversed_object = reversed_object


class ReversedGradientMap(_MapView):
    """The spatial map of `reversed_object`, which learns to defeat what reads this view.

    Args:
        reversed_object: The part that gets the negated gradient through this view.
    """

    def __init__(self, reversed_object: SpatialPart) -> None:
        super().__init__(reversed_object)
        self.reversed_object = reversed_object
