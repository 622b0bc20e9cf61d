"""That the outputs agree is checked by the `decoding` row, which has CTranslate2."""

import numpy as np
import pytest

from benchmarks.peers.ctranslate2_export import write_description
from runner.decoders import TransformerDecoder
from runner.encoders import EmbeddedSequence, TransformerEncoder
from tests.support import VOCABULARY


def model(heads=4, **options):
    source = EmbeddedSequence(VOCABULARY, "source", 16)
    encoder = TransformerEncoder(source, 24, 2, heads, **options)
    decoder = TransformerDecoder(
        [encoder], VOCABULARY, "target", 24, 4, 4, 1, 8, embedding_size=16, tie_embeddings=False
    )
    return source, encoder, decoder


def test_each_weight_is_written_once(tmp_path):
    parts = model(use_att_transform_bias=True)
    weights = {weight.data.normal_() for part in parts for weight in part.parameters()}
    write_description(parts[-1], tmp_path)
    with np.load(tmp_path / "variables.npz") as file:
        written = [array.ravel() for path, array in file.items() if "position" not in path]
    expected = np.concatenate([each.numpy().ravel() for each in weights])
    assert np.array_equal(np.sort(np.concatenate(written)), np.sort(expected))


@pytest.mark.parametrize("options", [{"heads": 2}, {"target_space_id": 1}])
def test_what_the_spec_cannot_express_is_refused(tmp_path, options):
    with pytest.raises(ValueError, match="cannot be converted"):
        write_description(model(**options)[-1], tmp_path)
