"""Taking annotations apart, comparing them, and saying them in words."""

import inspect
import os
import types
import typing
from collections import abc
from typing import Annotated, Any, Literal, get_args, get_origin

from runner.arguments import Deferred

NONE = type(None)
SCALARS = (bool, int, float, str, NONE)
SEQUENCES = (list, tuple, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)

# In a longer description, lists and tuples are named without their items.
_MAX_DESCRIPTION = 100
_WORDS: dict[Any, str] = {
    bool: "True or False",
    int: "an int",
    float: "a float",
    str: "a string",
    NONE: "None",
    abc.Callable: "a function",
    type: "a class",
    Any: "anything",
}


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, with aliases and type variables seen through."""
    if get_origin(annotation) in (typing.Union, types.UnionType):
        return [member for item in get_args(annotation) for member in alternatives(item)]
    if isinstance(annotation, typing.TypeVar):
        return alternatives(annotation.__bound__ or Any)
    if isinstance(annotation, typing.NewType):
        return alternatives(annotation.__supertype__)
    if type(annotation).__name__ == "TypeAliasType":
        return alternatives(annotation.__value__)
    if annotation is object or isinstance(annotation, str | typing.ForwardRef):
        return [Any]
    return [NONE if annotation is None else annotation]


def bare_alternatives(annotation: Any) -> list[Any]:
    """`alternatives`, without `Annotated` around any."""
    members = []
    for member in alternatives(annotation):
        annotated = get_origin(member) is Annotated
        members += bare_alternatives(get_args(member)[0]) if annotated else [member]
    return members


def base_of(annotation: Any) -> Any:
    """`list` for `list[int]`."""
    return get_origin(annotation) or annotation


def is_plain(member: Any) -> bool:
    """Whether the language can write such a value without a section or a dotted name."""
    return base_of(member) in (*SCALARS, *SEQUENCES, *MAPPINGS, Literal)


def takes_text(annotation: Any) -> bool:
    """Whether the annotation names strings, or certain strings, among what it takes."""
    return any(
        member is str or (base_of(member) is Literal and str in map(type, get_args(member)))
        for member in bare_alternatives(annotation)
    )


def takes_only_data(annotation: Any) -> bool:
    """Whether it takes no class, function or other object that a dotted name could stand for."""
    return all(
        is_plain(member)
        or (isinstance(base := base_of(member), type) and issubclass(base, os.PathLike))
        for member in bare_alternatives(annotation)
    )


def may_hold_text(annotation: Any) -> bool:
    return any(
        member in (str, Any)
        or (
            base_of(member) in (*SEQUENCES, *MAPPINGS) and any(map(may_hold_text, get_args(member)))
        )
        for member in bare_alternatives(annotation)
    )


def may_be(given: Any, expected: Any, *, exact: bool = False) -> bool:
    """Whether an object annotated `given` can be an `expected`. In doubt, it can.

    Unless `exact`, the object may be of a subclass of `given`.
    """
    return any(
        _may_be(one, other, exact)
        for one in bare_alternatives(given)
        for other in bare_alternatives(expected)
    )


def deferred_result(annotation: Any) -> Any:
    """The `T` of `Deferred[T]` or of a subclass of that."""
    for candidate in (annotation, *getattr(base_of(annotation), "__orig_bases__", ())):
        if get_origin(candidate) is Deferred:
            return get_args(candidate)[0]
    return Any


def _may_be(given: Any, expected: Any, exact: bool) -> bool:
    cls, wanted = base_of(given), base_of(expected)
    if wanted is Literal:
        return any(_may_be(given, type(choice), exact) for choice in get_args(expected))
    if Any in (cls, wanted) or not (isinstance(cls, type) and isinstance(wanted, type)):
        return True
    if wanted is Deferred and issubclass(cls, Deferred):
        return may_be(deferred_result(given), deferred_result(expected))
    if wanted is float and cls is int:
        return True
    try:
        return issubclass(cls, wanted) or (not exact and issubclass(wanted, cls))
    except TypeError:
        # A protocol. Its methods show on the class, and its attributes only once it is built.
        methods = inspect.getmembers(wanted, inspect.isfunction)
        public = [name for name, _ in methods if not name.startswith("_")]
        return not exact or issubclass(cls, dict) or all(hasattr(cls, name) for name in public)


def in_words(annotation: Any) -> str:
    """As in "an int or None"."""
    words = [word for member in bare_alternatives(annotation) for word in _words(member)]
    if sum(map(len, words)) > _MAX_DESCRIPTION:
        words = [word.partition(" (")[0] for word in words]
    words = list(dict.fromkeys(words))
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def class_in_words(cls: type) -> str:
    """What an object of this class is."""
    return _WORDS.get(cls) or _with_article(cls.__name__)


def _words(member: Any) -> list[str]:
    base, items = base_of(member), get_args(member)
    if base is Literal:
        return [f'"{item}"' if isinstance(item, str) else str(item) for item in items]
    if base is tuple and items and items[-1] is not ...:
        return [f"a tuple ({'; '.join(map(in_words, items))})"]
    if base in SEQUENCES:
        container = "a tuple" if base is tuple else "a list"
        known = items and items[0] is not Any
        return [f"{container} (each item {in_words(items[0])})" if known else container]
    if base in MAPPINGS:
        return ["a dict"]
    if base is Deferred:
        result = deferred_result(member)
        if getattr(result, "__name__", "") == "Tensor":
            return ["an initializer"]
        return [
            "an optimizer, a scheduler or an initializer" if result is Any else in_words(result)
        ]
    if not isinstance(base, type):
        return [_WORDS.get(base) or str(member)]
    description = getattr(base, "kind_description", None)
    return [_with_article(description) if isinstance(description, str) else class_in_words(base)]


def _with_article(noun: str) -> str:
    if noun.startswith(("a ", "an ", "the ")):
        return noun
    return f"{'an' if noun[:1].lower() in 'aeiou' else 'a'} {noun}"
