"""Parts that turn data into states and vectors."""

from runner.encoders._embedded import EmbeddedFactorSequence, EmbeddedSequence
from runner.encoders._modules import SequenceModule, VectorModule
from runner.encoders._pretrained import PretrainedEncoder
from runner.encoders._recurrent import FactoredEncoder, RecurrentEncoder, SentenceEncoder
from runner.encoders._transformer import TransformerEncoder

__all__ = [
    "EmbeddedFactorSequence",
    "EmbeddedSequence",
    "FactoredEncoder",
    "PretrainedEncoder",
    "RecurrentEncoder",
    "SentenceEncoder",
    "SequenceModule",
    "TransformerEncoder",
    "VectorModule",
]
