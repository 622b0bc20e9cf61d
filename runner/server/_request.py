"""From a request's body to examples by series. No file and no model is touched."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from runner.errors import did_you_mean
from runner.server._inputs import Inputs
from runner.server._limits import Limits, Refusal, require_short

_MAX_AXES = 8


@dataclass(frozen=True)
class Request:
    """`is_raw`: it gave strings, so its text comes back as strings and not as tokens."""

    series: dict[str, list[Any]]
    size: int
    is_raw: bool


def parse_request(body: bytes, inputs: Inputs, limits: Limits) -> Request:
    try:
        given = json.loads(body, parse_constant=_no_constant)
    except (ValueError, RecursionError) as error:
        raise Refusal("body", f"it is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise Refusal("body", f'expected an object, such as {{"{inputs.example}": ["some text"]}}')
    for name, examples in given.items():
        if name not in inputs.known:
            hint = did_you_mean(name[:100], inputs.known) or f"it reads {', '.join(inputs.needed)}"
            raise Refusal(name[:100], f"the model reads no such series; {hint}")
        if not isinstance(examples, list):
            raise Refusal(name, "expected a list of examples")
        if len(examples) > limits.max_queue:
            raise Refusal(name, f"it has over {limits.max_queue:,} examples", 413)
        for index, example in enumerate(examples):
            _check_example(f"{name}[{index}]", example, limits)
        strings = [isinstance(each, str) for each in examples]
        if any(strings) and name in inputs.from_files:
            raise Refusal(name, "a string would name a file; send the numbers, as nested lists")
        if any(strings) and not all(strings):
            where = f"{name}[{strings.index(not strings[0])}]"
            raise Refusal(where, "a series is either all strings or all lists")
    if missing := inputs.missing(list(given)):
        raise Refusal(missing[0], "the model needs this series")
    sizes = {name: len(examples) for name, examples in given.items()}
    first, size = next(iter(sizes.items()))
    if uneven := [name for name in sizes if sizes[name] != size]:
        raise Refusal(uneven[0], f"it has {sizes[uneven[0]]} examples, and '{first}' has {size}")
    return Request(given, size, any(isinstance(each[0], str) for each in given.values() if each))


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _check_example(where: str, example: Any, limits: Limits) -> None:
    length = len(example) if isinstance(example, list) else 0
    texts = [leaf for leaf in _leaves(where, example, _MAX_AXES) if isinstance(leaf, str)]
    length = max(length, sum(map(len, texts)))
    require_short(where, length, limits.max_length)
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise Refusal(where, "it holds half of a surrogate pair") from None


def _leaves(where: str, value: Any, axes: int) -> Iterator[Any]:
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, list):
            if axes == 1:
                raise Refusal(where, f"it is nested over {_MAX_AXES} deep")
            yield from _leaves(where, item, axes - 1)
        elif isinstance(item, str):
            yield item
        elif not isinstance(item, int | float):
            raise Refusal(where, "an example is a string, a number, or a list of those")
