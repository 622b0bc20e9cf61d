"""Processors. A preprocessor takes one example; a postprocessor takes a list of them."""

from runner.processors._bpe import BPEPostprocessor, BPEPreprocessor
from runner.processors._helpers import (
    pipeline,
    postprocess_char_based,
    preprocess_add_noise,
    preprocess_char_based,
    untruecase,
)
from runner.processors._speech import SpeechFeaturesPreprocessor

__all__ = [
    "BPEPostprocessor",
    "BPEPreprocessor",
    "SpeechFeaturesPreprocessor",
    "pipeline",
    "postprocess_char_based",
    "preprocess_add_noise",
    "preprocess_char_based",
    "untruecase",
]
