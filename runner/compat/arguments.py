"""Old argument spellings. One applies to a built-in that has the new argument and not the old."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from runner.arguments import Range

_KeepProbability = Annotated[float, Range(above=0, at_most=1)]


@dataclass(frozen=True)
class OldArgument:
    new_name: str
    # What the old value must be. None: the same as the new one.
    annotation: Any = None
    convert: Callable[[Any], Any] = lambda value: value


def _drop_probability(keep: float | list[float]) -> float | list[float]:
    return [1.0 - item for item in keep] if isinstance(keep, list) else 1.0 - keep


OLD_ARGUMENTS = {
    "dropout_keep_prob": OldArgument("dropout", _KeepProbability, _drop_probability),
    "attention_dropout_keep_prob": OldArgument(
        "attention_dropout", _KeepProbability | list[_KeepProbability], _drop_probability
    ),
    "self_attention_dropout_keep_prob": OldArgument(
        "self_attention_dropout", _KeepProbability, _drop_probability
    ),
    "supress_unk": OldArgument("suppress_unk"),
}
