"""Vocabularies from files: saved ones, word lists, other toolkits' formats and word vectors."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from runner.arguments import InputFile, PositiveInt
from runner.errors import DataError, Location, Problem, Setting, SettingError
from runner.readers import WORD_END, excerpt, filled_lines, read_lines, read_merges, read_text
from runner.vocabulary._columns import Columns
from runner.vocabulary._subwords import Subwords
from runner.vocabulary._vocabulary import (
    FORMAT_VERSION,
    SPECIAL_TOKENS,
    Characters,
    ExactCharacters,
    FirstTokenLabels,
    Labels,
    Vocabulary,
)

_SAVED_CLASSES = (
    Vocabulary,
    Characters,
    ExactCharacters,
    Subwords,
    Labels,
    FirstTokenLabels,
    Columns,
)
_KINDS = {each.saved_kind: each for each in _SAVED_CLASSES}

_COUNT = re.compile(r" *-?\d[\d.,eE+-]*")
_UNTABBED_COUNT = re.compile(r"\S+( +|[,;])\d+")

# A line's number and its text.
_Line = tuple[int, str]

_WORD2VEC_HINT = "the first line is `COUNT SIZE`, and each other line a word and its SIZE numbers"


def load(path: InputFile) -> Vocabulary:
    """The vocabulary that `Vocabulary.save` wrote, of whichever kind.

    Args:
        path: The JSON file, such as one in a run folder.
    """
    hint = "this reads the vocabularies of a run folder; vocabulary.from_wordlist reads a word list"
    document = _read_json(path, hint)
    if not isinstance(document, dict) or not isinstance(document.get("kind"), str):
        raise SettingError(f"{path} is not a saved vocabulary", "path", hint=hint)
    if document.get("format") not in range(1, FORMAT_VERSION + 1):
        raise SettingError(
            f"{path} has format {document.get('format')!r}, "
            f"and this version of runner reads formats up to {FORMAT_VERSION}",
            "path",
            hint="use the version of runner that wrote it, or a later one",
        )
    try:
        return _KINDS[document["kind"]].restore(document)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise SettingError(f"the saved vocabulary {path} is damaged", "path") from error


def load_earlier_labels(path: str, closed: bool) -> Vocabulary | None:
    """The labels of a run that was started in format 1, or None if it was started later."""
    saved = load(path)
    if isinstance(saved, FirstTokenLabels):
        return saved
    document = json.loads(read_text(path))
    if document["format"] == 1 and type(saved) is Vocabulary:
        return FirstTokenLabels.restore(document | {"closed": closed})
    return None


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
    with _blaming_path():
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
    # A lone space is kept, because it is a word in the list of a character-level model.
    return _vocabulary_of([word.strip() or word for word in words], path)


def wordlist_lines(words: Iterable[str], counts: Mapping[str, int]) -> list[str]:
    """A file that `from_wordlist` reads with its default flags."""
    return ["word\tcount", *(f"{word}\t{counts.get(word, 0)}" for word in words)]


def _is_counted(line: str) -> bool:
    word, _, count = line.rpartition("\t")
    return bool(word and _COUNT.fullmatch(count))


def _has_header(lines: list[_Line]) -> bool | None:
    """Whether the first line is a header, or None if the file does not show it."""
    first = lines[0][1]
    if _is_counted(first) or first.strip() in SPECIAL_TOKENS:
        return False
    if len(lines) > 1 and (_is_counted(lines[1][1]) or lines[1][1].strip() == "<pad>"):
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
    """Report the first line that does not agree with `contains_frequencies`."""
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


def from_t2t_vocabulary(path: InputFile, encoding: str = "utf-8") -> Vocabulary:
    """A Tensor2Tensor vocabulary: one token on each line, in quotes or not.

    Args:
        path: The vocabulary file.
        encoding: The text encoding of the file.
    """
    with _blaming_path():
        lines = [line.strip() for line in read_lines(path, encoding)]
    tokens = [_unquoted(line) for line in lines if line]
    return _vocabulary_of([token for token in tokens if token not in ("<pad>", "<EOS>")], path)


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
    ids = _read_json(path, hint)
    if not isinstance(ids, dict) or not all(type(index) is int for index in ids.values()):
        raise SettingError(f"{path} does not map words to whole numbers", "path", hint=hint)
    words = [word for word in sorted(ids, key=ids.__getitem__) if ids[word] > 1][:max_size]
    if pad_to_max_size and max_size is not None:
        words += [f"<pad_{number}>" for number in range(max_size + 2 - len(words))]
    return _vocabulary_of(words, path)


def from_bpe(path: InputFile, encoding: str = "utf-8") -> Vocabulary:
    """The pieces that a merge table names, spelled as `processors.BPEPreprocessor` gives them.

    Args:
        path: The merge table, as subword-nmt writes it.
        encoding: The text encoding of the file.
    """
    with _blaming_path():
        pairs = read_merges(path, encoding).pairs
    pieces = []
    for first, second in pairs:
        ending = second.removesuffix(WORD_END) if second.endswith(WORD_END) else f"{second}@@"
        pieces += [f"{first}@@", ending, first + ending]
    return Vocabulary(dict.fromkeys(pieces))


def _unquoted(line: str) -> str:
    return line[1:-1] if len(line) > 1 and line[0] == line[-1] and line[0] in "'\"" else line


class Word2Vec:
    """Pretrained word vectors, from a text file whose first line is their count and size.

    Args:
        path: The file. Each line after the first is a word and its numbers.
        encoding: The text encoding of the file.

    Attributes:
        vocabulary: The special tokens, then the file's other words in their order.
        embeddings: A float32 row for each id. A special token that the file lacks has zeros.
    """

    kind_description = "word vectors"

    def __init__(self, path: InputFile, encoding: str = "utf-8") -> None:
        with _blaming_path():
            size, vectors = _read_vectors(path, encoding)
        self.vocabulary = _vocabulary_of(
            [word for word in vectors if word not in SPECIAL_TOKENS], path
        )
        zeros = np.zeros(size, np.float32)
        self.embeddings = np.stack([vectors.get(word, zeros) for word in self.vocabulary.words])


def word2vec_vocabulary(w2v: Word2Vec) -> Vocabulary:
    """The vocabulary of the word vectors.

    Args:
        w2v: The word vectors.
    """
    return w2v.vocabulary


def get_word2vec_initializer(w2v: Word2Vec) -> Callable[[Any], Any]:
    """An initializer that copies the vectors into an embedding table of exactly their shape.

    Args:
        w2v: The word vectors.
    """

    def initialize(tensor: Any) -> Any:
        if tuple(tensor.shape) != (shape := w2v.embeddings.shape):
            raise ValueError(
                f"the word vectors have shape {list(shape)}; "
                f"the part needs their vocabulary, and an embedding size of {shape[1]}"
            )
        return tensor.detach().copy_(tensor.new_tensor(w2v.embeddings))

    return initialize


def _read_vectors(path: str, encoding: str) -> tuple[int, dict[str, np.ndarray]]:
    lines = filled_lines(read_lines(path, encoding))
    first, header = next(lines, (1, ""))
    if not re.fullmatch(r"\d{1,9}\s+\d{1,9}", header.strip()):
        message = f"{path} starts with {excerpt(header)}, not with a count and a size"
        raise DataError(message, path, first, hint=_WORD2VEC_HINT)
    count, size = map(int, header.split())
    vectors: dict[str, np.ndarray] = {}
    found = 0
    for number, line in lines:
        # Only a space or a tab ends the word, which may itself be some other whitespace.
        word, *numbers = re.split(r"[ \t]", line.lstrip(" \t"), maxsplit=1)
        try:
            with np.errstate(over="ignore"):
                vector = np.array("".join(numbers).split(), np.float32)
        except ValueError:
            vector = None
        if vector is None or len(vector) != size or not np.isfinite(vector).all():
            message = f"line {number} of {path} is not a word and {size} numbers: {excerpt(line)}"
            raise DataError(message, path, number, hint=_WORD2VEC_HINT)
        vectors.setdefault(word, vector)
        found += 1
    if found != count:
        message = f"{path} has {found} vectors, and its first line says {count}"
        raise DataError(message, path, first, hint="if you cut it on purpose, correct the count")
    return size, vectors


def _vocabulary_of(words: list[str], path: str) -> Vocabulary:
    vocabulary = Vocabulary(words)
    if len(vocabulary) == len(SPECIAL_TOKENS):
        raise SettingError(f"{path} has no words", "path")
    return vocabulary


def _read_json(path: str, hint: str) -> Any:
    with _blaming_path():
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
def _blaming_path() -> Iterator[None]:
    """Point at the `path` argument for a fault in its file, unless another argument is blamed."""
    try:
        yield
    except SettingError as error:
        error.problems = [
            each if each.setting.argument else replace(each, setting=Setting(argument="path"))
            for each in error.problems
        ]
        raise
