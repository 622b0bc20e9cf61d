"""Post-editing as a script of edits."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from runner.errors import SettingError, did_you_mean
from runner.processors._helpers import tokens_of

KEEP, DELETE = "<keep>", "<delete>"
# The table of one pair of sentences has the product of their lengths.
_MAX_TOKENS = 5000


class EditsPreprocessor:
    """A series of the shortest scripts of `<keep>`, `<delete>` and tokens to insert.

    It is an entry of a dataset's `data` by itself, with no source series beside it.

    Args:
        source_id: The series to edit.
        target_id: What the edits must make of it.
    """

    def __init__(self, source_id: str, target_id: str) -> None:
        self.source_id, self.target_id = source_id, target_id

    def __call__(self, series: Mapping[str, Callable[[], Iterator[Any]]]) -> Iterator[list[str]]:
        pairs = zip(series[self.source_id](), series[self.target_id](), strict=True)
        return (
            _script(tokens_of(source), tokens_of(target), number)
            for number, (source, target) in enumerate(pairs, 1)
        )


class EditsPostprocessor:
    """Applies scripts of edits, for `[main] postprocess`. What a script does not reach is kept.

    Args:
        source_id: The series to edit.
        edits_id: The series of scripts. A runner's output goes before the dataset's own.
    """

    def __init__(self, source_id: str, edits_id: str) -> None:
        self.source_id, self.edits_id = source_id, edits_id

    def __call__(
        self, inputs: Mapping[str, Iterable[Any]], outputs: Mapping[str, Iterable[Any]]
    ) -> list[list[str]]:
        known = list(dict.fromkeys([*inputs, *outputs]))
        for argument, name in ("source_id", self.source_id), ("edits_id", self.edits_id):
            if name not in known:
                hint = did_you_mean(name, known) or f"the series are {known}"
                raise SettingError(f"there is no series '{name}'", argument, hint=hint)
        sources = (inputs if self.source_id in inputs else outputs)[self.source_id]
        scripts = (outputs if self.edits_id in outputs else inputs)[self.edits_id]
        pairs = zip(sources, scripts, strict=True)
        return [_applied(tokens_of(source), tokens_of(script)) for source, script in pairs]


def _script(source: list[str], target: list[str], number: int) -> list[str]:
    # rapidfuzz breaks ties in another way, which would change what a model has to learn.
    if (longest := max(len(source), len(target))) > _MAX_TOKENS:
        raise SettingError(f"example {number} has {longest} tokens; the limit is {_MAX_TOKENS}")
    if reserved := {KEEP, DELETE}.intersection(target):
        raise SettingError(f"target {number} has the token {min(reserved)}, which is an edit")
    # kept[i, j] is the most tokens that source[:i] and target[:j] share, in order.
    kept = np.zeros((len(source) + 1, len(target) + 1), np.int16)
    wanted = np.array(target, object)
    for i, token in enumerate(source):
        kept[i + 1, 1:] = np.maximum.accumulate(
            np.maximum(kept[i, 1:], kept[i, :-1] + (wanted == token))
        )
    script, i, j = [], len(source), len(target)
    while i or j:
        if i and j and source[i - 1] == target[j - 1]:
            script.append(KEEP)
            i, j = i - 1, j - 1
        elif i and kept[i - 1, j] == kept[i, j]:
            script.append(DELETE)
            i -= 1
        else:
            script.append(target[j - 1])
            j -= 1
    return script[::-1]


def _applied(source: list[str], script: Sequence[str]) -> list[str]:
    result, done = [], 0
    for edit in script:
        if edit == KEEP:
            result += source[done : done + 1]
        elif edit != DELETE:
            result.append(edit)
        done += edit in (KEEP, DELETE)
    return result + source[done:]
