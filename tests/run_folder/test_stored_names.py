"""Checkpoints and INI patterns name parameters by their paths, so those must never change."""

import json
from pathlib import Path

from runner import attention, decoders, encoders
from tests.support import VOCABULARY

STORED = Path(__file__).parents[1] / "stored/format-1/parameters.json"


def parts():
    text = {"vocabulary": VOCABULARY, "data_id": "text"}
    written = {**text, "max_output_len": 5, "embedding_size": 4}
    source = encoders.EmbeddedSequence(**text, embedding_size=4, max_length=7)
    encoder = encoders.RecurrentEncoder(source, [(2, "bidirectional", "LSTM"), 2], True, True)
    attentions = [
        attention.Attention(encoder),
        attention.CoverageAttention(encoder),
        attention.MultiHeadAttention(2, encoder),
        attention.FlatMultiAttention([encoder], 3, use_sentinels=True),
        attention.HierarchicalMultiAttention([attention.Attention(encoder)], 3, use_sentinels=True),
    ]
    return [
        source,
        encoder,
        encoders.AttentiveEncoder(source, 3, 2, output_size=3, state_proj_size=3),
        encoders.CNNEncoder("image", [("C", 3, 1, "same", 2), ("R", 3, 4)], 4, 4, 1, [3], True),
        encoders.ConvolutionalEncoder(source, 4, 1),
        encoders.SentenceCNNEncoder(source, 2, 1, 3, [(2, 3)]),
        encoders.SequenceCNNEncoder(**text, embedding_size=4, filters=[(2, 3)]),
        encoders.SequenceSplitter(source, 2, 6),
        encoders.SpatialFiller([2, 2, 3], "map", 4, 5),
        encoders.StatefulFiller(3, "vector", 4),
        encoders.TransformerEncoder(source, 6, 1, 2),
        decoders.Decoder([encoder], **written, attentions=attentions, conditional_gru=True),
        *attentions,
        decoders.CTCDecoder(encoder, **text),
        decoders.Classifier([encoder], **text, layers=[3]),
        decoders.EmbeddingsLabeler([encoder], source, "text", hidden_dim=3),
        decoders.SequenceLabeler(**text, encoders=[encoder], hidden_dim=3),
        decoders.SequenceRegressor([encoder], "number", [3]),
        decoders.TransformerDecoder(
            [encoder], **written, ff_hidden_size=6, n_heads_self=2, n_heads_enc=2, depth=1
        ),
    ]


def shapes():
    """Without the tensors that a later format added, which have tests of their migration."""
    return {
        f"{type(part).__name__}.{name}": "x".join(map(str, tensor.shape))
        for part in parts()
        for name, tensor in part.state_dict().items()
        if not name.startswith("scaling.")
    }


def test_parameters_keep_their_names_and_shapes():
    assert shapes() == json.loads(STORED.read_text())
