"""Walking the lists, tuples and dicts of a value. A dict's values count by position."""

from collections.abc import Callable, Iterator
from typing import Any

from runner.config.values import ObjectRef

Index = tuple[int, ...]


def leaves(value: Any, index: Index = ()) -> Iterator[tuple[Index, Any]]:
    if type(value) not in (list, tuple, dict):
        yield index, value
        return
    for position, item in enumerate(value.values() if type(value) is dict else value):
        yield from leaves(item, (*index, position))


def references(value: Any) -> list[tuple[Index, ObjectRef]]:
    return [(index, leaf) for index, leaf in leaves(value) if isinstance(leaf, ObjectRef)]


def map_leaves(value: Any, change: Callable[[Index, Any], Any], index: Index = ()) -> Any:
    if type(value) is dict:
        return {
            key: map_leaves(item, change, (*index, position))
            for position, (key, item) in enumerate(value.items())
        }
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, change, (*index, at)) for at, item in enumerate(value))
    return change(index, value)


def item_at(value: Any, index: Index) -> tuple[Any, Index]:
    """The deepest item on the way to `index`, and the rest of the way."""
    while index and type(value) in (list, tuple, dict):
        value, index = list(value.values() if type(value) is dict else value)[index[0]], index[1:]
    return value, index
