"""Toy tasks, and the checks that every part must pass."""

import json
import random
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from runner import Experiment
from runner.arguments import Deferred
from runner.dataset import Dataset
from runner.errors import RunnerError
from runner.feeding._corpus import Corpus
from runner.graph import Graph
from runner.graph._graph import fields_of
from runner.schedules import LinearDecay
from runner.trainers import CrossEntropyTrainer
from runner.vocabulary import Vocabulary

LETTERS = list("abcdef")
VOCABULARY = Vocabulary(LETTERS)


def sentences(count, seed=0, shortest=1, longest=5):
    draw = random.Random(seed)
    return [draw.choices(LETTERS, k=draw.randint(shortest, longest)) for _ in range(count)]


def reversal(count, seed=0, **lengths):
    source = sentences(count, seed, **lengths)
    return {"source": source, "target": [each[::-1] for each in source]}


def compute(nodes, data, indices=None, graph=None):
    """The nodes' values on one batch, without dropout."""
    dataset = Dataset("data", data)
    batch = Corpus(dataset, fields_of(nodes)).take(indices or range(len(dataset)))
    with torch.no_grad():
        return (graph or Graph(nodes)).eval()(batch, nodes)


def assert_padding_changes_nothing(loss, data):
    """The loss of a padded batch is the sum of its examples' losses, each computed alone."""
    graph, count = Graph([loss]), len(next(iter(data.values())))
    (together,) = compute([loss], data, graph=graph)
    alone = [compute([loss], data, [index], graph)[0] for index in range(count)]
    assert float(together.total) == pytest.approx(sum(float(x.total) for x in alone), rel=1e-4)
    assert float(together.size) == sum(float(each.size) for each in alone)


def adam(rate=1e-2):
    return Deferred(torch.optim.Adam, lr=rate)


def fit(trainer, runners, train, test, steps=150, batch_size=32, **main):
    """Train through `Experiment`; give the outputs for `test` by series, and its metrics."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output": folder,
            "train_dataset": Dataset("train", train),
            "trainer": trainer,
            "runners": runners,
            "max_steps": steps,
            "batch_size": batch_size,
            "precision": "float32",
        }
        experiment = Experiment({"main": settings | main}, quiet=True)
        experiment.train()
        dataset = Dataset("test", test)
        return experiment.run_model(dataset)[1], experiment.evaluate(dataset)


def accuracy_after_training(decoder, runner, train, test, steps=150, rate=1e-2, target="target"):
    """The share of `test` that `runner` gets exactly right once `decoder` is trained."""
    trainer = CrossEntropyTrainer([decoder])
    trainer.configure(optimizer=adam(rate), schedule=LinearDecay(10), max_grad_norm=1.0)
    outputs, _ = fit(trainer, [runner], train, test, steps)
    pairs = list(zip(outputs[runner.output_series], test[target], strict=True))
    return sum(output == wanted for output, wanted in pairs) / len(pairs)


INI = """\
[main]
output="out"
train_dataset=<train>
val_dataset=<validation>
test_datasets=[<test>]
trainer=<trainer>
runners=[<greedy>]
evaluation=[("target", evaluators.AccuracySeqLevel)]
batch_size=16
epochs=2
logging_period=4
validation_period=10
precision="float32"

[train]
class=dataset.load
series=["source", "target"]
data=["train.src", "train.tgt"]

[validation]
class=dataset.load
series=["source", "target"]
data=["val.src", "val.tgt"]

[test]
class=dataset.load
series=["source"]
data=["test.src"]
outputs=[("target", "out/test.out")]

[words]
class=vocabulary.from_dataset
datasets=[<train>]
series_ids=["source"]

[embedded]
class=encoders.EmbeddedSequence
vocabulary=<words>
data_id="source"
embedding_size=32
add_end_symbol=True

[encoder]
class=encoders.TransformerEncoder
input_sequence=<embedded>
ff_hidden_size=48
depth=1
n_heads=2
dropout=0.05

[decoder]
class=decoders.TransformerDecoder
encoders=[<encoder>]
vocabulary=<words>
data_id="target"
embedding_size=32
ff_hidden_size=40
depth=1
n_heads_self=4
n_heads_enc=4
max_output_len=9

[trainer]
class=trainers.CrossEntropyTrainer
decoders=[<decoder>]
optimizer=<adam>

[adam]
class=torch.optim.Adam
lr=5e-3

[greedy]
class=runners.GreedyRunner
decoder=<decoder>
output_series="target"
"""


class Project:
    """`exp.ini` and its data: reversing strings of letters."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.ini = self.folder / "exp.ini"
        self.ini.write_text(INI)
        distinct = list(dict.fromkeys(map(tuple, sentences(400, shortest=2, longest=4))))
        for name, part in (
            ("train", distinct[:160]),
            ("val", distinct[160:180]),
            ("test", distinct[180:190]),
        ):
            self.write(f"{name}.src", [" ".join(each) for each in part])
            self.write(f"{name}.tgt", [" ".join(each[::-1]) for each in part])

    def write(self, name, lines):
        (self.folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def lines(self, name):
        return (self.folder / name).read_text(encoding="utf-8").split("\n")[:-1]

    def edit(self, old, new):
        """Replace the first `old` in the INI, and return the last line of the new text."""
        text = self.ini.read_text()
        self.ini.write_text(text.replace(old, new, 1))
        return (text[: text.index(old)] + new).count("\n") + 1

    def append(self, text):
        self.ini.write_text(f"{self.ini.read_text()}\n{text}\n")

    def experiment(self, *changes, **options):
        return Experiment(self.ini, config_changes=changes, quiet=True, **options)

    def diagnostics(self, *changes):
        try:
            return self.experiment(*changes).check()
        except RunnerError as error:
            return error.diagnostics

    def weights(self, run="out", name="variables.data.final"):
        return load_file(self.folder / run / f"{name}.safetensors")

    def metrics(self, run="out", kind=None):
        """The records of `metrics.jsonl`, without timings."""
        records = map(json.loads, self.lines(f"{run}/metrics.jsonl"))
        return [
            {key: value for key, value in each.items() if "second" not in key}
            for each in records
            if kind in (None, each["kind"])
        ]


def distance(one, other):
    assert one.keys() == other.keys()
    return max(float((one[key].double() - other[key].double()).abs().max()) for key in one)
