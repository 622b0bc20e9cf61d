"""What is fetched from a model to make an output series."""

from runner.runners._base import Runner
from runner.runners._beam import BeamSearchRunner, Hypothesis, NBestRunner, beam_search_runner_range
from runner.runners._ctc import CTCDebugRunner
from runner.runners._labels import LabelRunner, LogitsRunner
from runner.runners._module import ModuleRunner
from runner.runners._numbers import PerplexityRunner, RegressionRunner
from runner.runners._sampling import SamplingRunner
from runner.runners._tensors import RepresentationRunner, TensorRunner, WordAlignmentRunner
from runner.runners._text import GreedyRunner, PlainRunner, XentRunner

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
    "RegressionRunner",
    "RepresentationRunner",
    "Runner",
    "SamplingRunner",
    "TensorRunner",
    "WordAlignmentRunner",
    "XentRunner",
    "beam_search_runner_range",
]
