"""Word lists, and what is wrong with one whose flags do not fit it."""

import re
from collections.abc import Iterable, Mapping

from runner.arguments import InputFile
from runner.errors import Location, Problem, Setting, SettingError
from runner.readers import read_lines
from runner.readers._lines import excerpt
from runner.vocabulary._lists import blaming_path, listed
from runner.vocabulary._vocabulary import PAD, SPECIAL_TOKENS, Vocabulary

_COUNT = re.compile(r" *-?\d[\d.,eE+-]*")
_UNTABBED_COUNT = re.compile(r"\S+( +|[,;])\d+")

_Line = tuple[int, str]


def from_wordlist(
    path: InputFile,
    encoding: str = "utf-8",
    contains_header: bool | None = None,
    contains_frequencies: bool = True,
) -> Vocabulary:
    """A vocabulary from a file with one word on each line. Blank lines are skipped.

    Args:
        path: The word list.
        encoding: The text encoding of the file.
        contains_header: The first line is not a word. By default the file must show which it is.
        contains_frequencies: Each word is followed by a tab and a count, which is not used.
    """
    with blaming_path():
        numbered = enumerate(read_lines(path, encoding), 1)
        lines = [(number, line.rstrip()) for number, line in numbered if line.strip()]
    has_header = _has_header(lines) if lines else False
    skips_first = has_header if contains_header is None else contains_header
    entries = lines[1:] if skips_first else lines
    problems = []
    if skips_first is None:
        problems.append(_unclear_header_problem(path, lines[0]))
        problems += _count_problems(path, lines[1:], contains_frequencies)
    elif entries:
        if has_header not in (None, skips_first):
            problems.append(_header_problem(path, lines[0], bool(has_header)))
        body = lines[1:] if has_header else entries
        problems += _count_problems(path, body, contains_frequencies)
    if problems:
        raise SettingError.gather(problems)
    words = [line.rpartition("\t")[0] if contains_frequencies else line for _, line in entries]
    # Before a tab, a space can be a word: that of a character-level model.
    return listed([word.strip() or word for word in words], path)


def wordlist_lines(words: Iterable[str], counts: Mapping[str, int]) -> list[str]:
    """A file that `from_wordlist` reads with its default flags."""
    return ["word\tcount", *(f"{word}\t{counts.get(word, 0)}" for word in words)]


def _is_counted(line: str) -> bool:
    word, _, count = line.rpartition("\t")
    return bool(word and _COUNT.fullmatch(count))


def _has_header(lines: list[_Line]) -> bool | None:
    """None where the file does not tell."""
    first = lines[0][1]
    if _is_counted(first) or first.strip() in SPECIAL_TOKENS:
        return False
    if len(lines) > 1 and (_is_counted(lines[1][1]) or lines[1][1].strip() == SPECIAL_TOKENS[PAD]):
        # A list may also start with another toolkit's special token, such as <blank>.
        return None if re.fullmatch(r"<\S+>|\[\S+\]", first) else True
    return None


def _unclear_header_problem(path: str, line: _Line) -> Problem:
    number, text = line
    return Problem(
        f"the first line of {path}, {excerpt(text)}, may be a word or a header",
        Setting(argument="contains_header"),
        "set contains_header=False if it is a word, or contains_header=True to leave it out",
        location=Location(path, number),
    )


def _header_problem(path: str, line: _Line, has_header: bool) -> Problem:
    number, text = line
    return Problem(
        f"{path} starts with {'a header' if has_header else 'a word'}, {excerpt(text)}, "
        f"but contains_header is {not has_header}",
        Setting(argument="contains_header"),
        f"set contains_header={has_header}",
        location=Location(path, number),
    )


def _count_problems(path: str, lines: list[_Line], contains_frequencies: bool) -> list[Problem]:
    misfits = [line for line in lines if _is_counted(line[1]) != contains_frequencies]
    argument = "contains_frequencies"
    if len(lines) > 1 and all(_UNTABBED_COUNT.fullmatch(text) for _, text in lines):
        misfits, argument = lines, "path"
        fault = "has no tab between its word and its count"
        hint = "separate them with a tab, and use contains_frequencies=True"
    elif not misfits:
        return []
    elif not contains_frequencies:
        fault = "has a count after its word, but contains_frequencies is False"
        hint = "set contains_frequencies=True"
    elif not any("\t" in text for _, text in lines):
        fault = "has no count after its word, but contains_frequencies is True"
        hint = "set contains_frequencies=False"
    else:
        argument, fault = "path", "is not a word, a tab and a count"
        hint = "with contains_frequencies=True, every line has that form"
    number, text = misfits[0]
    message = f"line {number} of {path}, {excerpt(text)}, {fault}"
    return [Problem(message, Setting(argument=argument), hint, location=Location(path, number))]
