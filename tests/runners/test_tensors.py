import numpy as np
import pytest
import torch
from torch.testing import assert_close

from runner.attention import Attention, FlatMultiAttention
from runner.dataset import Dataset
from runner.decoders import Decoder, TransformerDecoder
from runner.encoders import EmbeddedSequence, SentenceEncoder
from runner.errors import SettingError
from runner.feeding._corpus import Corpus
from runner.graph import Graph, Grid, Part
from runner.graph._graph import fields_of
from runner.runners import RepresentationRunner, TensorRunner, WordAlignmentRunner, XentRunner
from tests.support import VOCABULARY, compute

DATA = {"source": ["a b c", "d", ""], "target": ["a", "b c d", "e f"]}
PASS = ["logits", "logprobs", "output_states", "mask"]


def model():
    encoder = SentenceEncoder(VOCABULARY, "source", 6, 4)
    attentions = [Attention(encoder), FlatMultiAttention([encoder] * 2, 3, use_sentinels=True)]
    decoder = Decoder([encoder], VOCABULARY, "target", 6, 0.0, 5, attentions=attentions)
    encoder.name, decoder.name = "encoder", "decoder"
    return encoder, decoder


def run(runner, indices=None):
    return runner.outputs(*compute([runner.fetch], DATA, indices))


def test_every_attribute_comes_without_padding():
    encoder, decoder = model()
    of_encoder = ["output", "temporal_states", "temporal_mask", "lengths"]
    time_major = ["decoded", *(f"{run}_{name}" for run in ("train", "runtime") for name in PASS)]
    others = ["train_xents", "Attention", "train_FlatMultiAttention"]
    names = of_encoder + time_major + others
    runner = TensorRunner("t", [encoder] * 4 + [decoder] * 12, names, [0] * 4 + [1] * 9 + [0] * 3)
    together = run(runner)
    for index, example in enumerate(together):
        assert_close(example, run(runner, [index])[0], atol=1e-5, rtol=1e-4)
    first = together[0]
    assert first["encoder.lengths"] == 3
    assert first["encoder.temporal_states"].shape == (3, 8)
    assert first["decoder.train_logits"].shape == (2, len(VOCABULARY))
    assert first["decoder.train_FlatMultiAttention"].shape == (2, 3 + 3 + 1)
    assert first["decoder.Attention"].shape == (len(first["decoder.decoded"]), 3)
    assert np.exp(first["decoder.runtime_logprobs"]).sum(axis=1) == pytest.approx(1, abs=1e-5)


def test_train_xents_are_the_xent_runners_for_a_transformer_too():
    source = EmbeddedSequence(VOCABULARY, "source", 8)
    decoder = TransformerDecoder([source], VOCABULARY, "target", 8, 2, 2, 1, 6, embedding_size=8)
    found = run(RepresentationRunner("t", decoder, "train_xents"))
    for own, expected in zip(found, run(XentRunner("t", decoder)), strict=True):
        assert own == pytest.approx(expected, abs=1e-5)


def test_a_spatial_map_is_cropped():
    class Map(Part):
        def forward(self) -> Grid:
            mask = torch.zeros(1, 3, 4, dtype=torch.bool)
            mask[:, :2, :3] = True
            return Grid(torch.ones(1, 3, 4, 5, dtype=torch.bfloat16), mask, torch.ones(1, 5))

    (found,) = run(TensorRunner("t", [Map()] * 2, ["spatial_states", "spatial_mask"]), [0])
    assert [each.shape for each in found.values()] == [(2, 3, 5), (2, 3)]


def test_an_ensemble_gives_the_selected_model_or_all():
    encoder, _ = model()
    runners = [RepresentationRunner("t", encoder, select_session=each) for each in (0, 1, None)]
    graph = Graph([encoder])
    replica = graph.replica()
    torch.nn.init.ones_(replica.weights()["encoder.final_norm.bias"])
    batch = Corpus(Dataset("data", DATA), fields_of([encoder])).take(range(3))
    values = graph(batch, [each.fetch for each in runners], [replica])
    first, second, both = (np.array(r.outputs(v)) for r, v in zip(runners, values, strict=True))
    assert_close(second, first + 1)
    assert_close(both, np.stack([first, second], axis=1))


def test_alignments_are_source_by_target():
    encoder, decoder = model()
    aligned = run(WordAlignmentRunner("t", decoder.attentions[0], decoder))
    decoded = run(RepresentationRunner("t", decoder, "decoded"))
    assert [each.shape for each in aligned] == list(zip([3, 1, 0], map(len, decoded), strict=True))
    assert aligned[0].sum(axis=0) == pytest.approx(1)
    with pytest.raises(SettingError, match="does not use"):
        WordAlignmentRunner("t", Attention(encoder), decoder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensors_by_name": ["encoder/add:0"]}, "attribute or exposed value"),
        ({"batch_dims": [1, 0]}, "axis 1 of 'output' is not its batch axis"),
        ({"batch_dims": [0]}, "2 tensors need as many batch_dims"),
        ({"single_tensor": True}, "one tensor, not 2"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(SettingError, match=message):
        TensorRunner("t", [model()[0]] * 2, ["output", "lengths"], **options)
