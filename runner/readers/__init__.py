"""Readers. Each is a callable from a list of paths to an iterator of examples."""

from runner.readers._lines import lines_of, read_lines, read_text
from runner.readers._text import (
    LineReader,
    Reader,
    T2TReader,
    UtfPlainTextReader,
    string_reader,
    t2t_tokenized_text_reader,
    tokenized_text_reader,
)

__all__ = [
    "LineReader",
    "Reader",
    "T2TReader",
    "UtfPlainTextReader",
    "lines_of",
    "read_lines",
    "read_text",
    "string_reader",
    "t2t_tokenized_text_reader",
    "tokenized_text_reader",
]
