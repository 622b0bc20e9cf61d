"""Readers. Each is a callable from a list of paths to an iterator of examples."""

from runner.readers._arrays import (
    FloatVectorReader,
    IntVectorReader,
    from_file_list,
    get_string_vector_reader,
    single_tensor,
)
from runner.readers._audio import Audio, audio_reader
from runner.readers._conllu import conll_reader, conllu_reader
from runner.readers._images import image_reader, imagenet_reader
from runner.readers._json_lines import jsonl_reader
from runner.readers._lines import read_lines, read_text
from runner.readers._tables import column_separated_reader, csv_reader, tsv_reader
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
    "Audio",
    "FloatVectorReader",
    "IntVectorReader",
    "LineReader",
    "Reader",
    "T2TReader",
    "UtfPlainTextReader",
    "audio_reader",
    "column_separated_reader",
    "conll_reader",
    "conllu_reader",
    "csv_reader",
    "from_file_list",
    "get_string_vector_reader",
    "image_reader",
    "imagenet_reader",
    "jsonl_reader",
    "read_lines",
    "read_text",
    "single_tensor",
    "string_reader",
    "t2t_tokenized_text_reader",
    "tokenized_text_reader",
    "tsv_reader",
]
