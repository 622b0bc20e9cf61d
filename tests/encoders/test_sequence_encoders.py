import pytest
import torch

from runner import encoders as e
from runner.dataset import Dataset
from runner.decoders import Classifier, SequenceLabeler
from runner.encoders._convolutional import NoisyActivation
from runner.errors import SettingError
from runner.feeding._corpus import Corpus
from runner.graph import Graph, States
from runner.graph._graph import fields_of
from runner.runners import GreedyRunner, LabelRunner
from tests.support import VOCABULARY, accuracy_after_training, compute, sentences

FILTERS = [(1, 12), (2, 12), (3, 4)]
RAGGED = {"source": [list("abcdefa"), [], ["c"], list("fed")]}


def embedded(**options):
    return e.EmbeddedSequence(VOCABULARY, "source", 16, **options)


def splitter():
    return e.SequenceSplitter(embedded(), 2, 32, torch.tanh)


ENCODERS = {
    "max": lambda: e.SequenceMaxPooling(embedded()),
    "mean": lambda: e.SequenceAveragePooling(embedded()),
    "attentive": lambda: e.AttentiveEncoder(embedded(), 8, 3, 10, 6),
    "convolutional": lambda: e.ConvolutionalEncoder(
        embedded(max_length=7, add_start_symbol=True), 16, 2, 4
    ),
    "sentence": lambda: e.SentenceCNNEncoder(embedded(), 2, 2, 8, FILTERS),
    "noisy": lambda: e.SentenceCNNEncoder(embedded(), 3, 0, 8, FILTERS, use_noisy_activations=True),
    "sequence": lambda: e.SequenceCNNEncoder(VOCABULARY, "source", 16, FILTERS),
    "split": lambda: e.SequenceMaxPooling(splitter()),
}


@pytest.mark.parametrize("kind", ENCODERS)
def test_it_learns_to_spot_a_letter(kind):
    def task(count):
        source = sentences(count, count)
        return {"source": source, "target": [["a" if "c" in each else "b"] for each in source]}

    decoder = Classifier([ENCODERS[kind]()], VOCABULARY, "target", [], dropout=0.0)
    runner = GreedyRunner("target", decoder)
    assert accuracy_after_training(decoder, runner, task(256), task(50), 60, 3e-2) >= 0.96


@pytest.mark.parametrize("make", [*ENCODERS.values(), splitter])
def test_padding_changes_nothing(make):
    graph = Graph([part := make()])
    for parameter in graph.parameters():  # With biases of zero, padding could leak unseen.
        torch.nn.init.normal_(parameter, std=0.3)
    (together,) = compute([part], RAGGED, graph=graph)
    for row in range(4):
        (alone,) = compute([part], RAGGED, [row], graph)
        if isinstance(alone, States):
            real = together.mask[row]
            torch.testing.assert_close(together.values[row, real], alone.values[alone.mask])
            assert not together.values[row, ~real].any()
            assert alone.values.shape[2] == part.size
        if type(alone) is not States:
            one, all_ = (getattr(each, "output", each) for each in (alone, together))
            torch.testing.assert_close(all_[row], one[0])
            assert one.shape == (1, part.output_size)


@pytest.mark.parametrize("kind", ENCODERS)
def test_gradients_are_finite_in_bfloat16_and_a_replica_agrees(kind):
    decoder = Classifier([ENCODERS[kind]()], VOCABULARY, "target", [])
    graph, data = Graph([decoder.cost]), RAGGED | {"target": [["a"]] * 4}
    batch = Corpus(Dataset("data", data), fields_of([decoder.cost])).take(range(4))
    with torch.autocast("cpu", torch.bfloat16):
        (loss,) = graph(batch, [decoder.cost])
    loss.total.backward()
    assert all(each.grad.isfinite().all() for each in graph.parameters())
    graph.eval()
    torch.testing.assert_close(
        graph(batch, [decoder.cost], [graph.replica()]), graph(batch, [decoder.cost])
    )


def test_pooling_and_attention_follow_their_formulas():
    source = embedded()
    attentive = e.AttentiveEncoder(source, 8, 3)
    parts = [source, e.SequenceMaxPooling(source), e.SequenceAveragePooling(source), attentive]
    inputs, greatest, mean, attended = compute(parts, RAGGED)
    states = inputs.values[3, :3]
    weights = (attentive.energy.weight @ (attentive.hidden.weight @ states.T).tanh()).softmax(1)
    torch.testing.assert_close(greatest[3], states.amax(0))
    torch.testing.assert_close(mean[3], states.mean(0))
    torch.testing.assert_close(attended.output[3], (weights @ states).flatten())


def test_the_sequence_cnn_takes_the_best_whole_window():
    encoder = e.SequenceCNNEncoder(VOCABULARY, "source", 4, [(2, 5)])
    inputs, output = compute([encoder.input_sequence, encoder], RAGGED)
    (layer,) = encoder.convolutions
    windows = [inputs.values[3, start : start + 2].T for start in (0, 1)]
    scores = torch.stack([(layer.weight * each).sum((1, 2)) + layer.bias for each in windows])
    torch.testing.assert_close(output[3], scores.relu().amax(0))


def test_segments_round_the_length_up():
    (encoded,) = compute([e.SentenceCNNEncoder(embedded(), 3, 1, 4, FILTERS)], RAGGED)
    assert encoded.mask.sum(1).tolist() == [3, 0, 1, 1]


def test_noise_touches_only_saturated_units():
    activation, inputs = NoisyActivation(1, -1, 1), torch.tensor([0.5, 3.0])
    first, second = activation(inputs).tolist(), activation(inputs).tolist()
    assert first[0] == second[0] == pytest.approx(0.5)
    assert first[1] != second[1]


def test_split_states_take_two_labels_a_token():
    def task(count):
        source = sentences(count, count)
        return {"source": source, "target": [[y for x in s for y in (x, "a")] for s in source]}

    decoder = SequenceLabeler(VOCABULARY, "target", [splitter()])
    runner = LabelRunner("target", decoder)
    assert accuracy_after_training(decoder, runner, task(128), task(20), 50, 3e-2) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: e.SequenceSplitter(embedded(), 3), "16 cannot be split evenly into 3"),
        (lambda: e.SequenceSplitter(embedded(), 2, None, torch.relu), "no projection"),
        (lambda: e.ConvolutionalEncoder(embedded(), 8, 1), "needs a max_length"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(SettingError, match=message):
        make()
