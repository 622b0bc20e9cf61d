"""Features of words that tell a tagger about those it has never seen."""

import re


def lower(words: list[str]) -> list[str]:
    return [word.lower() for word in words]


def prefixes(words: list[str]) -> list[str]:
    return [word[:2] for word in lower(words)]


def suffixes(words: list[str]) -> list[str]:
    return [word[-3:] for word in lower(words)]


def shapes(words: list[str]) -> list[str]:
    """Kinds of characters, and the last letter: "Kaapstad" is "Aa d"."""
    return [f"{_shape(word)} {word[-1:].lower()}" for word in words]


def _shape(word: str) -> str:
    kinds = (
        "A" if c.isupper() else "a" if c.islower() else "0" if c.isdigit() else c for c in word
    )
    return re.sub(r"(.)\1+", r"\1", "".join(kinds))
