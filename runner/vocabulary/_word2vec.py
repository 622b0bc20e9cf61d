"""Word vectors in word2vec's text format."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from runner.arguments import InputFile
from runner.errors import DataError
from runner.readers import read_lines
from runner.readers._lines import excerpt
from runner.readers._records import filled_lines
from runner.vocabulary._lists import blaming_path, listed
from runner.vocabulary._vocabulary import SPECIAL_TOKENS, Vocabulary

_FORMAT = "the first line is `COUNT SIZE`, and each other line a word and its SIZE numbers"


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
        with blaming_path():
            size, vectors = _read(path, encoding)
        self.vocabulary = listed([word for word in vectors if word not in SPECIAL_TOKENS], path)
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


def _read(path: str, encoding: str) -> tuple[int, dict[str, np.ndarray]]:
    lines = filled_lines(read_lines(path, encoding))
    first, header = next(lines, (1, ""))
    if not re.fullmatch(r"\d{1,9}\s+\d{1,9}", header.strip()):
        message = f"{path} starts with {excerpt(header)}, not with a count and a size"
        raise DataError(message, path, first, hint=_FORMAT)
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
            raise DataError(message, path, number, hint=_FORMAT)
        vectors.setdefault(word, vector)
        found += 1
    if found != count:
        message = f"{path} has {found} vectors, and its first line says {count}"
        raise DataError(message, path, first, hint="if you cut it on purpose, correct the count")
    return size, vectors
