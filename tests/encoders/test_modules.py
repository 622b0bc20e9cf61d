"""Plain torch modules, losses and datasets, named in an INI."""

import pytest
import torch
from torch import nn

from runner import Experiment
from runner.dataset import Dataset
from runner.decoders import Classifier, ModuleDecoder, SequenceLabeler
from runner.encoders import EmbeddedSequence, SentenceEncoder, SequenceModule, VectorModule
from runner.errors import SettingError
from runner.feeding import Array, Tokens
from runner.feeding._corpus import Corpus
from runner.graph import Graph, States
from runner.graph._graph import fields_of
from runner.nn import RecurrentLayer
from runner.nn._recurrent import guard_recurrent_layers
from runner.runners import GreedyRunner, LabelRunner, ModuleRunner
from runner.trainers import CrossEntropyTrainer
from tests.support import (
    VOCABULARY,
    accuracy_after_training,
    adam,
    assert_padding_changes_nothing,
    compute,
    fit,
    sentences,
)

POINTS = """
import torch

class Points(torch.utils.data.Dataset):
    def __init__(self, count: int, stray=None):
        self.points = torch.randn(count, 2, generator=torch.Generator().manual_seed(count))
        self.stray = stray

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        label = int(self.points[index].prod() > 0)
        return self.points[index], self.stray if index == 77 and self.stray else label
"""
INI = """
[main]
output="out"
train_dataset=<train>
val_dataset=<validation>
trainer=<trainer>
runners=[<runner>]
evaluation=[("y", evaluators.Accuracy)]
batch_size=32
epochs=10
validation_period=100
[many]
class=points.Points
count=513
[few]
class=points.Points
count=100
[train]
class=dataset.from_torch
dataset=<many>
series=["x", "y"]
[validation:train]
dataset=<few>
[first]
class=torch.nn.Linear
in_features=2
out_features=32
[norm]
class=torch.nn.BatchNorm1d
num_features=32
[relu]
class=torch.nn.ReLU
[last:first]
in_features=32
out_features=2
[network]
class=torch.nn.Sequential
args=[<first>, <norm>, <relu>, <last>]
[model]
class=decoders.ModuleDecoder
module=<network>
inputs=["x"]
data_id="y"
loss=torch.nn.functional.cross_entropy
[trainer]
class=trainers.CrossEntropyTrainer
decoders=[<model>]
optimizer=<sgd>
[sgd]
class=torch.optim.SGD
lr=0.1
momentum=0.9
[runner]
class=runners.ModuleRunner
decoder=<model>
output_series="y"
argmax=True
"""


@pytest.fixture
def plain(project):
    project.write("points.py", [POINTS])
    project.ini.write_text(INI)
    return project


def test_a_sequential_learns_and_survives_a_last_batch_of_one(plain):
    plain.experiment().train()
    points = [[1.0, 1.0], [-1.0, 1.0], [-1.0, -1.0], [1.0, -1.0]]
    assert Experiment.load("out").predict(points) == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("first.in_features=3", "running 'model' failed"),
        ("many.stray=2", "out of bounds"),
        ("many.stray=-1", "out of bounds"),
        ("many.stray=0.5", "not class numbers"),
    ],
)
def test_it_is_checked_like_the_rest(plain, change, words):
    (found,) = plain.diagnostics(change)
    assert found.severity == "error" and words in found.message


@pytest.mark.parametrize(
    ("loss", "mean_of"),
    [
        (nn.MSELoss, torch.square),
        (nn.L1Loss(reduction="sum"), abs),
        (nn.L1Loss(reduction="none"), abs),
    ],
)
def test_a_loss_is_a_sum_over_examples(loss, mean_of):
    layer, inputs, targets = nn.Linear(2, 1), torch.randn(5, 2), torch.randn(5)
    decoder = ModuleDecoder(layer, ["x"], "y", loss)
    (found,) = compute([decoder.cost], {"x": inputs.tolist(), "y": targets.tolist()})
    torch.testing.assert_close(
        found.total / found.size, mean_of(layer(inputs)[:, 0] - targets).mean()
    )


def test_a_lazy_regression_recovers_its_coefficients():
    inputs = torch.randn(200, 2)
    data = {"x": inputs.tolist(), "y": (inputs @ torch.tensor([2.0, -1.0])).tolist()}
    decoder = ModuleDecoder(nn.LazyLinear(1), [Array("x", (2,))], "y", nn.MSELoss())
    trainer = CrossEntropyTrainer([decoder]).configure(optimizer=adam(0.1))
    outputs, _ = fit(trainer, [ModuleRunner("y", decoder)], data, {"x": [[1, 0], [0, 1]]})
    assert [each.item() for each in outputs["y"]] == pytest.approx([2, -1], abs=0.01)


def labelled(count, seed, label):
    source = sentences(count, seed)
    return {"source": source, "target": list(map(label, source))}


def test_a_module_between_an_encoder_and_a_classifier():
    encoder = SentenceEncoder(VOCABULARY, "source", 8, 8)
    between = VectorModule(nn.Sequential(nn.Linear(16, 11), nn.Tanh()), [encoder])
    decoder = Classifier([between], VOCABULARY, "target")
    train, test = (labelled(n, n, lambda words: words[:1]) for n in (300, 40))
    assert between.size == 11
    assert accuracy_after_training(decoder, GreedyRunner("target", decoder), train, test, 60) == 1
    with pytest.raises(SettingError, match="width 16"):
        VectorModule(nn.Linear(15, 3), [encoder])


@pytest.mark.parametrize(
    ("make", "label"),
    [
        (lambda: nn.LSTM(16, 24, batch_first=True), lambda words: words[:1] + words[:-1]),
        (
            lambda: nn.GRU(16, 24, batch_first=True, bidirectional=True),
            lambda words: words[1:] + words[-1:],
        ),
        (
            lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True),
            lambda words: [min(words)] * len(words),
        ),
    ],
)
def test_a_module_over_a_sequence(make, label):
    part = SequenceModule(make(), EmbeddedSequence(VOCABULARY, "source", 16))
    decoder = SequenceLabeler(VOCABULARY, "target", [part])
    train, test = (labelled(n, n, label) for n in (500, 40))
    assert_padding_changes_nothing(decoder.cost, {key: [[], *each] for key, each in test.items()})
    assert accuracy_after_training(decoder, LabelRunner("target", decoder), train, test) >= 0.95


def test_a_module_that_takes_time_first_is_refused():
    with pytest.raises(SettingError, match="batch_first=True"):
        SequenceModule(nn.GRU(4, 4), EmbeddedSequence(VOCABULARY, "source", 4))


@pytest.mark.filterwarnings("error")
def test_torchs_transformer_is_evaluated_in_reduced_precision():
    module = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    part = SequenceModule(module, EmbeddedSequence(VOCABULARY, "source", 4)).eval()
    states = States(torch.randn(2, 3, 4), torch.tensor([[True] * 3, [True, False, False]]))
    with torch.no_grad():
        exact = part(states).values
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(part(states).values.float(), exact, atol=0.1, rtol=0.1)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("is_plain", [False, True])
def test_an_lstm_runs_in_a_precision_that_the_cpu_may_lack(is_plain, both_ways, dtype):
    source = EmbeddedSequence(VOCABULARY, "source", 4)
    if is_plain:
        part = SequenceModule(nn.LSTM(4, 4, batch_first=True, bidirectional=both_ways), source)
    else:
        part = RecurrentLayer(4, 4, "bidirectional" if both_ways else "forward", "LSTM")
    values = torch.randn(2, 3, 4, requires_grad=True)
    states = States(values, torch.tensor([[True] * 3, [True, False, False]]))
    results = []
    for reduced in (False, True):
        with torch.autocast("cpu", dtype, enabled=reduced):
            output = part(states).values if is_plain else part(values, states.mask)[0]
        results.append([output.float(), *torch.autograd.grad(output.sum(), values)])
    torch.testing.assert_close(*results, atol=0.03, rtol=0.03)


@pytest.mark.parametrize(
    ("loss", "scores"),
    [(nn.BCEWithLogitsLoss, [-0.2, 0.2]), (nn.functional.binary_cross_entropy, [0.2, 0.8])],
)
def test_one_score_chooses_between_two_classes(loss, scores):
    runner = ModuleRunner("y", ModuleDecoder(nn.Identity(), ["x"], "y", loss), argmax=True)
    scores = torch.tensor(scores)
    assert runner.outputs(scores) == runner.outputs(scores[:, None]) == [0, 1]
    runner = ModuleRunner("y", ModuleDecoder(nn.Identity(), ["x"], "y", nn.MSELoss), argmax=True)
    with pytest.raises(SettingError, match="no classes"):
        runner.outputs(scores[:, None])


def test_a_table_too_short_for_the_vocabulary_is_refused():
    inputs, count = [Tokens("source", VOCABULARY)], len(VOCABULARY)
    assert VectorModule(nn.EmbeddingBag(count, 4), inputs, 4).module.training
    with pytest.raises(SettingError, match=f"all {count} ids"):
        VectorModule(nn.EmbeddingBag(count - 1, 4), inputs, 4)


def test_a_misspelt_dtype_is_blamed():
    with pytest.raises(SettingError, match="'flaot' is not a NumPy type"):
        Array("x", (2,), "flaot")


def test_an_ensemble_gives_the_mean_of_its_modules():
    decoder = ModuleDecoder(nn.Linear(1, 1, bias=False), ["x"], "y", nn.MSELoss)
    runner = ModuleRunner("y", decoder)
    graph = Graph([runner.fetch])
    other = graph.replica()
    for model, weight in (graph, 1.0), (other, 3.0):
        nn.init.constant_(*model.parameters(), weight)
    batch = Corpus(Dataset("data", {"x": [[1.0], [2.0]]}), fields_of([runner.fetch])).take([0, 1])
    with torch.no_grad():
        (value,) = graph(batch, [runner.fetch], replicas=[other])
    assert [each.item() for each in runner.outputs(value)] == [2, 4]


class BothWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(4, 3, batch_first=True, bidirectional=True)

    def forward(self, values):
        return self.layer(values)[0]


def test_a_module_that_looks_ahead_never_sees_padding():
    module, embedded = BothWays(), EmbeddedSequence(VOCABULARY, "words", 4)
    data = {"words": [["a", "b"], ["c", "d", "e", "f"], [], ["b", "a"]]}
    inputs, found = compute([embedded, SequenceModule(module, embedded)], data)
    for row, length in (0, 2), (1, 4), (3, 2):
        alone = module(inputs.values[None, row, :length])[0]
        torch.testing.assert_close(found.values[row, :length], alone)
    assert not found.values[~found.mask].any()


def test_a_layer_inside_a_module_is_kept_from_a_gpus_autocast(monkeypatch):
    module, seen, forward = BothWays(), [], nn.GRU.forward

    def spy(layer, values):
        seen.append((torch.is_autocast_enabled("cuda"), values.dtype))
        return forward(layer, values)

    monkeypatch.setattr(nn.GRU, "forward", spy)
    guard_recurrent_layers(module)
    before = torch.get_autocast_dtype("cuda")
    # Without a GPU, `torch.autocast` refuses to turn this on.
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    try:
        module(torch.ones(1, 2, 4, dtype=torch.bfloat16))
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
    assert seen == [(False, torch.float32)]
