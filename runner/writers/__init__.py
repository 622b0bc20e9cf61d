"""Writers. Each is a callable that takes a path and the examples to write there."""

from runner.writers._arrays import numpy_array_writer, numpy_dict_writer
from runner.writers._auto import AutoWriter, auto_writer
from runner.writers._files import Writer
from runner.writers._text import (
    T2TWriter,
    UtfPlainTextWriter,
    t2t_tokenized_text_writer,
    text_writer,
    tokenized_text_writer,
)

__all__ = [
    "AutoWriter",
    "T2TWriter",
    "UtfPlainTextWriter",
    "Writer",
    "auto_writer",
    "numpy_array_writer",
    "numpy_dict_writer",
    "t2t_tokenized_text_writer",
    "text_writer",
    "tokenized_text_writer",
]
