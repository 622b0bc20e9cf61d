"""The merge tables of subword-nmt."""

import re
from typing import NamedTuple

from runner.errors import DataError, SettingError
from runner.readers._lines import excerpt, read_lines

WORD_END = "</w>"


class Merges(NamedTuple):
    pairs: list[tuple[str, str]]
    # Since format 0.2, WORD_END starts as a part of the last character, not as its own symbol.
    end_is_attached: bool


def read_merges(path: str, encoding: str) -> Merges:
    pairs: list[tuple[str, str]] = []
    version = "0.1"
    for number, line in enumerate(read_lines(path, encoding), 1):
        symbols = re.findall(r"[^ \t]+", line)
        if len(symbols) == 2 and symbols[0] == "#version:" and not pairs:
            version = symbols[1]
        elif len(symbols) == 2:
            pairs.append((symbols[0], symbols[1]))
        elif symbols:
            raise DataError(
                f"line {number} of {path} is not a pair of symbols: {excerpt(line)}",
                path,
                number,
                hint="a merge table has two symbols on each line, with a space between them",
            )
    if not pairs:
        raise SettingError(f"{path} has no merges")
    return Merges(pairs, version != "0.1")
