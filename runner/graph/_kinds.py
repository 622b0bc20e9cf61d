"""Kinds of part, for annotations. A part is of a kind by what its `forward` says it returns."""

import typing
from abc import ABC
from typing import Any, ClassVar

from torch import Tensor

from runner.graph._part import Part
from runner.graph._values import Encoded, Grid, States


class _Kind(Part, ABC):
    _returns: ClassVar[tuple[type, ...]]

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        if "_returns" not in vars(cls) or Part not in other.__mro__ or cls in other.__mro__:
            return NotImplemented
        if _Kind in other.__mro__:  # It has named its kinds itself.
            return False
        try:
            returned = typing.get_type_hints(other.forward).get("return")  # type: ignore[attr-defined]
        except NameError:
            returned = None
        # Without a usable annotation only blessing can tell.
        return not isinstance(returned, type) or issubclass(returned, cls._returns)


class SequencePart(_Kind):
    """A part that gives `States`."""

    kind_description = "a part that gives a sequence of states"
    _returns: ClassVar[tuple[type, ...]] = (States,)


class VectorPart(_Kind):
    """A part that gives one vector an example: a tensor, or a value with an `output`."""

    kind_description = "a part that gives one vector for each example"
    _returns: ClassVar[tuple[type, ...]] = (Tensor, Encoded, Grid)


class SpatialPart(_Kind):
    """A part that gives a `Grid`."""

    kind_description = "a part that gives a spatial map"
    _returns: ClassVar[tuple[type, ...]] = (Grid,)
