"""Runners, which turn the values of a model into output series."""

from runner.runners._base import Runner
from runner.runners._predictions import (
    CTCDebugRunner,
    LabelRunner,
    LogitsRunner,
    ModuleRunner,
    PerplexityRunner,
    ProbabilityRunner,
    RegressionRunner,
)
from runner.runners._preferences import PreferenceRunner
from runner.runners._tensors import RepresentationRunner, TensorRunner, WordAlignmentRunner
from runner.runners._text import (
    BeamSearchRunner,
    GreedyRunner,
    Hypothesis,
    NBestRunner,
    PlainRunner,
    SamplingRunner,
    XentRunner,
    beam_search_runner_range,
)

__all__ = [
    "BeamSearchRunner",
    "CTCDebugRunner",
    "GreedyRunner",
    "Hypothesis",
    "LabelRunner",
    "LogitsRunner",
    "ModuleRunner",
    "NBestRunner",
    "PerplexityRunner",
    "PlainRunner",
    "PreferenceRunner",
    "ProbabilityRunner",
    "RegressionRunner",
    "RepresentationRunner",
    "Runner",
    "SamplingRunner",
    "TensorRunner",
    "WordAlignmentRunner",
    "XentRunner",
    "beam_search_runner_range",
]
