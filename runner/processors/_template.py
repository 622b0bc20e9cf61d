"""A text that is put together from several series, such as a language model's prompt."""

import json
import string
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

from runner.arguments import NonEmpty
from runner.errors import Setting, SettingError
from runner.readers import excerpt


class _Text(string.Template):
    """In braces, a name may be anything that a column can be called."""

    braceidpattern = r"[^{}]+"


class Template:
    """A series of texts in which each `$name` stands for that series' example, exactly as it is.

    It is an entry of a dataset's `data` by itself, with no source series beside it.

    Args:
        text: The template, with `$$` for a dollar sign. Of a list of paragraphs, one is left out
            if all the series that it names are empty.
        separator: What comes between the paragraphs; by default a blank line.
    """

    reads_exact_text = True

    def __init__(
        self, text: str | Annotated[list[str], NonEmpty()], separator: str = "\n\n"
    ) -> None:
        self._is_list, self._separator = not isinstance(text, str), separator
        texts = [text] if isinstance(text, str) else text
        self._paragraphs = [_Text(each) for each in texts]
        self._names = [each.get_identifiers() for each in self._paragraphs]
        for index, paragraph in enumerate(self._paragraphs):
            if not paragraph.is_valid():
                raise SettingError(
                    f"{excerpt(paragraph.template)} has a $ that no name follows",
                    self._setting(None, index),
                    hint="write $$ for a dollar sign",
                )
        if not any(self._names):
            hint = 'write a series as $name, as in "Translate: $source"'
            raise SettingError("this template names no series", "text", hint=hint)

    def __call__(self, series: Mapping[str, Callable[[], Iterator[Any]]]) -> Iterator[str]:
        names = list(dict.fromkeys(name for each in self._names for name in each))
        rows = zip(*(series[name]() for name in names), strict=True)
        return (self._filled(dict(zip(names, map(_as_text, row), strict=True))) for row in rows)

    def setting_of_series(self, name: str) -> Setting:
        """Where the template names this series, for the message if a dataset lacks it."""
        return self._setting(self, next(n for n, each in enumerate(self._names) if name in each))

    def _setting(self, owner: object, index: int) -> Setting:
        return Setting(owner, "text", (index,) if self._is_list else ())

    def _filled(self, texts: dict[str, str]) -> str:
        return self._separator.join(
            paragraph.substitute(texts)
            for paragraph, names in zip(self._paragraphs, self._names, strict=True)
            if not (self._is_list and names) or any(texts[name].strip() for name in names)
        )


def _as_text(example: Any) -> str:
    """Tokens are joined by spaces, and any other value but a string is written as JSON."""
    if isinstance(example, str):
        return example
    plain = example.tolist() if hasattr(example, "tolist") else example
    if isinstance(plain, list | tuple) and all(isinstance(each, str) for each in plain):
        return " ".join(plain)
    return json.dumps(plain, ensure_ascii=False, default=str)
