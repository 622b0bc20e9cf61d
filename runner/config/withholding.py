"""Takes the secrets out of an experiment's values, and leaves variables in their place."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from runner import secrets
from runner.config.document import Document, OutsideValue
from runner.config.values import WithSecrets


@dataclass
class Withheld:
    """An experiment's values as they may be stored or shown.

    Attributes:
        sections: As `Document.plain()`, with a `WithSecrets` for each value that held a secret.
        secrets: The text of each secret, by the name of the variable that stands for it.
    """

    sections: dict[str, dict[str, Any]] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)


def withhold_secrets(document: Document) -> Withheld:
    """A secret from a variable keeps its name. One in a text gets a name like `DB_URL_SECRET`."""
    # A variable that is a secret in one place is a secret everywhere, so look twice.
    return _withhold(document, set(_withhold(document, set()).secrets.values()))


def _withhold(document: Document, known: set[str]) -> Withheld:
    result = Withheld()
    for name, section in (document.sections | document.set_aside).items():
        result.sections[name] = {}
        for key, entry in section.entries.items():
            new_name = re.sub(r"\W|^(?=\d)", "_", f"{name}_{key}_secret").upper()
            withholder = _Withholder(entry.outside_values, new_name, known, result.secrets)
            result.sections[name][key] = withholder.withhold(key, entry.value)
    result.sections = {name: result.sections[name] for name in document.sections}
    return result


@dataclass
class _Withholder:
    """Works on the value of one entry, and adds the secrets that it takes out to `found`."""

    outside_values: tuple[OutsideValue, ...]
    new_name: str
    known: set[str]
    found: dict[str, str]

    def withhold(self, key: str, value: Any) -> Any:
        hidden = [
            each for each in self.outside_values if each.text in self.known or _is_secret(each, key)
        ]
        if isinstance(value, str | PurePath):
            return self._withhold_in_text(key, value, hidden)
        for each in reversed(hidden):
            if type(each.value) is type(value) and each.value == value:
                return WithSecrets(("", self._name(each.text, each.name), ""), is_text=False)
        if type(value) is dict:
            return {
                name: self.withhold(str(name) if secrets.is_secret_name(str(name)) else key, item)
                for name, item in value.items()
            }
        if type(value) in (list, tuple):
            return type(value)(self.withhold(key, item) for item in value)
        return value

    def _withhold_in_text(self, key: str, value: str | PurePath, hidden: list[OutsideValue]) -> Any:
        text = str(value)
        spans = [
            match.span() for each in hidden for match in re.finditer(re.escape(each.text), text)
        ]
        if not spans and secrets.is_secret(key, text):
            spans = [(0, len(text))]
        names = {each.text: each.name for each in self.outside_values}
        parts, done = [], 0
        # Of two secrets that start together, the longer one holds the other.
        for start, end in sorted(spans + secrets.find(text), key=lambda span: (span[0], -span[1])):
            if start >= done:
                secret = text[start:end]
                parts += [text[done:start], self._name(secret, names.get(secret, self.new_name))]
                done = end
        return WithSecrets((*parts, text[done:])) if parts else value

    def _name(self, secret: str, wanted: str) -> str:
        """The wanted name, with a number if another secret has it already."""
        name, number = wanted, 1
        while self.found.setdefault(name, secret) != secret:
            number += 1
            name = f"{wanted}_{number}"
        return name


def _is_secret(variable: OutsideValue, key: str) -> bool:
    names = variable.name, key
    if not variable.text or variable.value is None or isinstance(variable.value, bool):
        return False
    if secrets.HIDDEN in variable.text:  # This stands in for a secret that was not given again.
        return True
    if secrets.find(variable.text) or any(map(secrets.is_certain_name, names)):
        return True
    # `MAX_TOKEN=512` and `sort_key=$COLUMN_NUMBER` are settings.
    is_small_number = isinstance(variable.value, int | float) and len(variable.text) < 8
    return any(map(secrets.is_secret_name, names)) and not is_small_number
