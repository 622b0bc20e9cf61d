"""Processors. A preprocessor takes one example; a postprocessor takes a list of them."""

from runner.processors._speech import SpeechFeaturesPreprocessor
from runner.processors._subwords import (
    BPEPostprocessor,
    BPEPreprocessor,
    WordpiecePreprocessor,
    postprocess_wordpieces,
)
from runner.processors._template import Template
from runner.processors._text import (
    EditsPostprocessor,
    EditsPreprocessor,
    GermanPostprocessor,
    GermanPreprocessor,
    WordAlignmentPreprocessor,
    as_label,
    lowercase,
    pipeline,
    postprocess_char_based,
    preprocess_add_noise,
    preprocess_char_based,
    untruecase,
    word_prefixes,
    word_shapes,
    word_suffixes,
)

__all__ = [
    "BPEPostprocessor",
    "BPEPreprocessor",
    "EditsPostprocessor",
    "EditsPreprocessor",
    "GermanPostprocessor",
    "GermanPreprocessor",
    "SpeechFeaturesPreprocessor",
    "Template",
    "WordAlignmentPreprocessor",
    "WordpiecePreprocessor",
    "as_label",
    "lowercase",
    "pipeline",
    "postprocess_char_based",
    "postprocess_wordpieces",
    "preprocess_add_noise",
    "preprocess_char_based",
    "untruecase",
    "word_prefixes",
    "word_shapes",
    "word_suffixes",
]
