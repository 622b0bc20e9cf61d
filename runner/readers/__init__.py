"""Readers. Each is a callable from a list of paths to an iterator of examples."""

from runner.readers._arrays import (
    FloatVectorReader,
    IntVectorReader,
    ListedFiles,
    from_file_list,
    get_string_vector_reader,
    number_type,
    single_tensor,
)
from runner.readers._cells import (
    MISSING,
    as_number,
    cell_text,
    is_missing,
    plain_number,
    written_list,
)
from runner.readers._json import conversation_reader, jsonl_reader
from runner.readers._lines import (
    MAX_LINE_LENGTH,
    LineReader,
    Reader,
    RecordReader,
    T2TReader,
    UtfPlainTextReader,
    at_line,
    check_encoding,
    excerpt,
    filled_lines,
    line_blocks,
    lines_of,
    read_lines,
    read_text,
    string_reader,
    t2t_tokenized_text_reader,
    tokenized_text_reader,
)
from runner.readers._media import Audio, audio_reader, image_reader, imagenet_reader
from runner.readers._structured import (
    WORD_END,
    conll_reader,
    conllu_reader,
    read_merges,
)
from runner.readers._tables import column_separated_reader, csv_reader, tsv_reader
from runner.readers._whole_files import (
    FileReader,
    Format,
    Table,
    format_of_name,
    items_of,
    replaced,
)

# What users may name. The other imports above are for runner's own packages.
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
    "conversation_reader",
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
