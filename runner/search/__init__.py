"""Greedy search, sampling, beam search and ensembles, over one step protocol."""

from runner.search._decoding import Decoding, Hypotheses, ensemble
from runner.search._single import sample

__all__ = [
    "Decoding",
    "Hypotheses",
    "ensemble",
    "sample",
]
