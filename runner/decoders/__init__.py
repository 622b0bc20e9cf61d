"""Parts that predict a series, and have a loss."""

from runner.decoders._adversarial import Discriminator
from runner.decoders._alignment import WordAlignmentDecoder
from runner.decoders._autoregressive import AutoregressiveDecoder, BeamSearchDecoder
from runner.decoders._base import BaseDecoder, Exposed, TextDecoder, Trace
from runner.decoders._classifier import Classifier, only_labels
from runner.decoders._ctc import CTCDecoder
from runner.decoders._labeler import (
    EmbeddingsLabeler,
    SequenceLabeler,
    aligned_inputs,
    positions_read_by,
)
from runner.decoders._module import Member, ModuleDecoder
from runner.decoders._pretrained import PretrainedDecoder
from runner.decoders._recurrent import (
    Decoder,
    concat_encoder_projection,
    empty_initial_state,
    linear_encoder_projection,
    maxout_output,
    mlp_output,
    nematus_output,
    nematus_projection,
    nonlinear_output,
)
from runner.decoders._regressor import SequenceRegressor
from runner.decoders._transformer import TransformerDecoder

# What users may name. The other imports above are for runner's own packages.
__all__ = [
    "AutoregressiveDecoder",
    "BaseDecoder",
    "BeamSearchDecoder",
    "CTCDecoder",
    "Classifier",
    "Decoder",
    "Discriminator",
    "EmbeddingsLabeler",
    "Exposed",
    "ModuleDecoder",
    "PretrainedDecoder",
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
