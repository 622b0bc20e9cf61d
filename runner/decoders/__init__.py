"""Parts that predict a series, and have a loss."""

from runner.decoders._alignment import WordAlignmentDecoder
from runner.decoders._autoregressive import AutoregressiveDecoder
from runner.decoders._base import BaseDecoder, TextDecoder
from runner.decoders._beam import BeamSearchDecoder
from runner.decoders._classifier import Classifier
from runner.decoders._ctc import CTCDecoder
from runner.decoders._exposed import Exposed
from runner.decoders._initial_state import (
    concat_encoder_projection,
    empty_initial_state,
    linear_encoder_projection,
    nematus_projection,
)
from runner.decoders._labeler import EmbeddingsLabeler, SequenceLabeler
from runner.decoders._module import ModuleDecoder
from runner.decoders._output_projection import (
    maxout_output,
    mlp_output,
    nematus_output,
    nonlinear_output,
)
from runner.decoders._recurrent import Decoder
from runner.decoders._regressor import SequenceRegressor
from runner.decoders._transformer import TransformerDecoder

__all__ = [
    "AutoregressiveDecoder",
    "BaseDecoder",
    "BeamSearchDecoder",
    "CTCDecoder",
    "Classifier",
    "Decoder",
    "EmbeddingsLabeler",
    "Exposed",
    "ModuleDecoder",
    "SequenceLabeler",
    "SequenceRegressor",
    "TextDecoder",
    "TransformerDecoder",
    "WordAlignmentDecoder",
    "concat_encoder_projection",
    "empty_initial_state",
    "linear_encoder_projection",
    "maxout_output",
    "mlp_output",
    "nematus_output",
    "nematus_projection",
    "nonlinear_output",
]
