"""Parts that turn data into states and vectors."""

from runner.encoders._embedded import EmbeddedFactorSequence, EmbeddedSequence
from runner.encoders._recurrent import FactoredEncoder, RecurrentEncoder, SentenceEncoder
from runner.encoders._transformer import TransformerEncoder

__all__ = [
    "EmbeddedFactorSequence",
    "EmbeddedSequence",
    "FactoredEncoder",
    "RecurrentEncoder",
    "SentenceEncoder",
    "TransformerEncoder",
]
