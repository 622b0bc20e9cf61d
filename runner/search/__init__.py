"""Greedy search, sampling, beam search and ensembles, over one step protocol."""

from runner.search._beam import beam_search
from runner.search._decoding import (
    Decoding,
    Hypotheses,
    after_training,
    ensemble,
    step_limit,
    token_log_probs,
)
from runner.search._single import greedy_tokens, sample

# What users may name. The other imports above are for runner's own packages.
__all__ = [
    "Decoding",
    "Hypotheses",
    "ensemble",
    "sample",
]
