"""Parts that turn data into states and vectors."""

from runner.encoders._convolutional import (
    ConvolutionalEncoder,
    SentenceCNNEncoder,
    SequenceCNNEncoder,
)
from runner.encoders._gradient_views import (
    BlockedGradientMap,
    BlockedGradientSequence,
    BlockedGradientVector,
    ReversedGradientMap,
    ReversedGradientSequence,
    ReversedGradientVector,
)
from runner.encoders._image import CNNEncoder, CNNTemporalView
from runner.encoders._imagenet import ImageNet
from runner.encoders._inputs import (
    EmbeddedFactorSequence,
    EmbeddedSequence,
    Noise,
    SpatialFiller,
    StatefulFiller,
    TemporalFiller,
)
from runner.encoders._modules import (
    ModuleInputs,
    SequenceModule,
    VectorModule,
    call_module,
    input_nodes,
    try_module,
)
from runner.encoders._pooling import (
    AttentiveEncoder,
    BagEncoder,
    SequenceAveragePooling,
    SequenceMaxPooling,
    SequenceSplitter,
)
from runner.encoders._pretrained import Pieces, PretrainedEncoder
from runner.encoders._recurrent import (
    FactoredEncoder,
    RecurrentEncoder,
    ScanEncoder,
    SentenceEncoder,
)
from runner.encoders._table import Category, Number, TableEncoder
from runner.encoders._transformer import TransformerEncoder

# What users may name. The other imports above are for runner's own packages.
__all__ = [
    "AttentiveEncoder",
    "BagEncoder",
    "BlockedGradientMap",
    "BlockedGradientSequence",
    "BlockedGradientVector",
    "CNNEncoder",
    "CNNTemporalView",
    "ConvolutionalEncoder",
    "EmbeddedFactorSequence",
    "EmbeddedSequence",
    "FactoredEncoder",
    "ImageNet",
    "Noise",
    "PretrainedEncoder",
    "RecurrentEncoder",
    "ReversedGradientMap",
    "ReversedGradientSequence",
    "ReversedGradientVector",
    "ScanEncoder",
    "SentenceCNNEncoder",
    "SentenceEncoder",
    "SequenceAveragePooling",
    "SequenceCNNEncoder",
    "SequenceMaxPooling",
    "SequenceModule",
    "SequenceSplitter",
    "SpatialFiller",
    "StatefulFiller",
    "TableEncoder",
    "TemporalFiller",
    "TransformerEncoder",
    "VectorModule",
]
