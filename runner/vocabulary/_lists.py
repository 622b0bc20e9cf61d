"""Vocabularies from the files of other toolkits."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from runner.arguments import InputFile, PositiveInt
from runner.errors import DataError, Setting, SettingError
from runner.readers import read_lines, read_text
from runner.readers._merges import WORD_END, read_merges
from runner.vocabulary._vocabulary import UNKNOWN, Vocabulary


def from_t2t_vocabulary(path: InputFile, encoding: str = "utf-8") -> Vocabulary:
    """A Tensor2Tensor vocabulary: one token on each line, in quotes or not.

    Args:
        path: The vocabulary file.
        encoding: The text encoding of the file.
    """
    with blaming_path():
        lines = [line.strip() for line in read_lines(path, encoding)]
    tokens = [_unquoted(line) for line in lines if line]
    return listed([token for token in tokens if token not in ("<pad>", "<EOS>")], path)


def from_nematus_json(
    path: InputFile, max_size: PositiveInt | None = None, pad_to_max_size: bool = False
) -> Vocabulary:
    """A Nematus vocabulary: a JSON object from words to ids. Its ids 0 and 1 are left out.

    Args:
        path: The JSON file.
        max_size: How many words to take, not counting the special tokens.
        pad_to_max_size: Add placeholders until there are `max_size` + 2 words.
    """
    if pad_to_max_size and max_size is None:
        raise SettingError("pad_to_max_size needs max_size", "pad_to_max_size")
    hint = 'a Nematus vocabulary looks like {"eos": 0, "UNK": 1, "the": 2}'
    ids = read_json(path, hint)
    if not isinstance(ids, dict) or not all(type(index) is int for index in ids.values()):
        raise SettingError(f"{path} does not map words to whole numbers", "path", hint=hint)
    words = [word for word in sorted(ids, key=ids.__getitem__) if ids[word] > 1][:max_size]
    if pad_to_max_size and max_size is not None:
        words += [f"<pad_{number}>" for number in range(max_size + 2 - len(words))]
    return listed(words, path)


def from_bpe(path: InputFile, encoding: str = "utf-8") -> Vocabulary:
    """The pieces that a merge table names, spelled as `processors.BPEPreprocessor` gives them.

    Args:
        path: The merge table, as subword-nmt writes it.
        encoding: The text encoding of the file.
    """
    with blaming_path():
        pairs = read_merges(path, encoding).pairs
    pieces = []
    for first, second in pairs:
        ending = second.removesuffix(WORD_END) if second.endswith(WORD_END) else f"{second}@@"
        pieces += [f"{first}@@", ending, first + ending]
    return Vocabulary(dict.fromkeys(pieces))


def listed(words: list[str], path: str) -> Vocabulary:
    vocabulary = Vocabulary(words)
    if len(vocabulary) == UNKNOWN + 1:
        raise SettingError(f"{path} has no words", "path")
    return vocabulary


def read_json(path: str, hint: str) -> Any:
    with blaming_path():
        text = read_text(path)
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            message = f"{path} is not valid JSON at line {error.lineno}: {error.msg}"
            raise DataError(message, path, error.lineno, hint=hint) from None
        except (ValueError, RecursionError):
            message = f"{path} is nested too deeply, or has a number that is too long"
            raise SettingError(message, hint=hint) from None


@contextmanager
def blaming_path() -> Iterator[None]:
    """Point at the `path` argument for a fault in its file, unless another argument is blamed."""
    try:
        yield
    except SettingError as error:
        error.problems = [
            each if each.setting.argument else replace(each, setting=Setting(argument="path"))
            for each in error.problems
        ]
        raise


def _unquoted(line: str) -> str:
    return line[1:-1] if len(line) > 1 and line[0] == line[-1] and line[0] in "'\"" else line
