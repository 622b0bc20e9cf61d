"""Processors. A preprocessor takes one example; a postprocessor takes a list of them."""

from runner.processors._alignment import WordAlignmentPreprocessor
from runner.processors._bpe import BPEPostprocessor, BPEPreprocessor
from runner.processors._edits import EditsPostprocessor, EditsPreprocessor
from runner.processors._german import GermanPostprocessor, GermanPreprocessor
from runner.processors._helpers import (
    as_label,
    pipeline,
    postprocess_char_based,
    preprocess_add_noise,
    preprocess_char_based,
    untruecase,
)
from runner.processors._speech import SpeechFeaturesPreprocessor
from runner.processors._wordpiece import WordpiecePreprocessor, postprocess_wordpieces

__all__ = [
    "BPEPostprocessor",
    "BPEPreprocessor",
    "EditsPostprocessor",
    "EditsPreprocessor",
    "GermanPostprocessor",
    "GermanPreprocessor",
    "SpeechFeaturesPreprocessor",
    "WordAlignmentPreprocessor",
    "WordpiecePreprocessor",
    "as_label",
    "pipeline",
    "postprocess_char_based",
    "postprocess_wordpieces",
    "preprocess_add_noise",
    "preprocess_char_based",
    "untruecase",
]
