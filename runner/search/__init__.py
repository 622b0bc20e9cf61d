"""Greedy search, sampling, beam search and ensembles, over one step protocol."""

from runner.search._beam import beam_search
from runner.search._decoding import Decoding, Hypotheses, Stepper, ensemble, token_log_probs
from runner.search._single import greedy_search, greedy_tokens, sample

__all__ = [
    "Decoding",
    "Hypotheses",
    "Stepper",
    "beam_search",
    "ensemble",
    "greedy_search",
    "greedy_tokens",
    "sample",
    "token_log_probs",
]
