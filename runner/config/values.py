"""The values of the language that plain Python has no type for."""

import enum
from dataclasses import dataclass
from typing import Final


@dataclass(frozen=True)
class ObjectRef:
    """`<section>` or `<section.attribute>`: the object that another section builds."""

    expression: str

    @property
    def name(self) -> str:
        return self.expression.partition(".")[0]

    @property
    def attributes(self) -> tuple[str, ...]:
        return tuple(self.expression.split(".")[1:])

    def __str__(self) -> str:
        return f"<{self.expression}>"


@dataclass(frozen=True)
class ClassSymbol:
    """A dotted name, such as `torch.optim.AdamW`, that is not imported yet."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class WithSecrets:
    """A value whose secrets are replaced by variables, as in `"db://me:{PASSWORD}@host"`.

    `parts` has the texts and the variables' names in turns, with a text first and last.
    A value that is not a text is one whole variable, as in `$PIN`.
    """

    parts: tuple[str, ...]
    is_text: bool = True


class _Invalid(enum.Enum):
    INVALID = enum.auto()

    def __repr__(self) -> str:
        return "INVALID"


# Stands for a value whose mistake is already reported, so that its users stay silent.
INVALID: Final = _Invalid.INVALID
