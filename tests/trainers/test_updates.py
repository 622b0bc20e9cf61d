"""A trainer's update equals the same update written out in plain torch."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

from runner import schedules
from runner.arguments import Deferred
from runner.compat import tensorflow
from runner.dataset import Dataset
from runner.decoders import Decoder
from runner.encoders import SentenceEncoder
from runner.errors import SettingError
from runner.feeding._corpus import Corpus
from runner.graph import Graph
from runner.graph._graph import fields_of
from runner.hardware import Hardware
from runner.trainers import CrossEntropyTrainer, MultitaskTrainer
from runner.training.parameters import trained_parameters
from runner.training.passes import Engine
from runner.training.scheduling import Pace
from runner.training.updater import Updater
from runner.workers import Workers
from tests.support import VOCABULARY, reversal, sentences

SGD = Deferred(torch.optim.SGD, lr=1.0)


class Bench:
    def __init__(self, tasks=1, **options):
        encoder = SentenceEncoder(VOCABULARY, "source", 4, 3)
        encoder.name = "encoder"
        self.decoders = [
            Decoder([encoder], VOCABULARY, series, 9, embedding_size=4)
            for series in ["target", "other"][:tasks]
        ]
        self.weights = [1.0, 0.3][:tasks]
        self.trainer = CrossEntropyTrainer(self.decoders, self.weights)
        self.trainer.configure(**{"optimizer": SGD, **options})
        self.losses = [decoder.cost for decoder in self.decoders]
        self.graph = Graph(self.losses)
        data = Dataset("data", {**reversal(12), "other": sentences(12, seed=3, longest=8)})
        self.corpus = Corpus(data, fields_of(self.losses))
        engine = Engine(self.graph, Hardware.choose("cpu", "float32", 1), Workers(), 10)
        self.updater = Updater(self.trainer, trained_parameters(self.trainer, self.graph), engine)
        self.updater.start_scheduler(maximise=True, pace=Pace(None, None))

    def gradients(self, penalty=lambda name, weight: 0):
        losses, weights = self.graph(self.corpus.take(range(12)), self.losses), self.graph.weights()
        total = sum(
            w * each.total / each.size for w, each in zip(self.weights, losses, strict=True)
        )
        total = total + sum(penalty(*each) for each in weights.items())
        return dict(zip(weights, torch.autograd.grad(total, list(weights.values())), strict=True))

    def descent(self, *batches):
        before = copy.deepcopy(self.graph.weights())
        for indices in batches or [range(12)]:
            self.updater.feed(self.corpus.take(indices))
        return {name: before[name] - value for name, value in self.graph.weights().items()}


@pytest.mark.parametrize("tasks", [1, 2])
def test_accumulated_batches_equal_one_large_batch(tasks):
    bench = Bench(tasks, batches_per_update=3)
    assert_close(bench.gradients(), bench.descent([0], range(1, 9), range(9, 12)))


def test_penalties_spare_biases():
    def penalty(name, weight):
        return 0 if "bias" in name else 0.01 * weight.abs().sum() + 0.1 * weight.square().sum()

    bench = Bench(l1_weight=0.01, l2_weight=0.1)
    assert_close(bench.gradients(penalty), bench.descent())


def test_clip_norm_clips_each_tensor():
    bench = Bench(clip_norm=0.05)
    expected = {k: v * min(1, 0.05 / v.norm()) for k, v in bench.gradients().items()}
    assert_close(expected, bench.descent())


def test_max_grad_norm_clips_all_together():
    bench = Bench(max_grad_norm=0.05)
    gradients = bench.gradients()
    norm = torch.nn.utils.get_total_norm(gradients.values())
    assert_close({k: v * 0.05 / norm for k, v in gradients.items()}, bench.descent())


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({"freeze": ["encoder"]}, 0.0),
        ({"var_scopes": ["Decoder/"]}, 0.0),
        ({"learning_rates": [("encoder", 0.25), ("encoder*", 0.5)]}, 0.25),
    ],
)
def test_parameters_by_pattern(options, rate):
    bench = Bench(**options)
    expected = {k: v * (rate if "encoder" in k else 1) for k, v in bench.gradients().items()}
    assert_close(expected, bench.descent())


def test_a_pattern_must_match():
    with pytest.raises(SettingError, match="did you mean 'encoder'"):
        Bench(freeze=["encodr"])


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"schedule": schedules.LinearDecay(2)}, [0.5, 1, 1, 7 / 8]),
        ({"schedule": schedules.CosineDecay(0, 2)}, [1, 0.5, 0, 0]),
        ({"schedule": schedules.Constant(3)}, [1 / 3, 2 / 3, 1, 1]),
        ({"schedule": Deferred(torch.optim.lr_scheduler.StepLR, step_size=2)}, [1, 1, 0.1, 0.1]),
        (
            {"optimizer": tensorflow.gradient_descent(tensorflow.noam_decay(2.0, 16, 2))},
            [2 / math.sqrt(16) * min(s**-0.5, s * 2**-1.5) for s in (1, 2, 3, 4)],
        ),
    ],
)
def test_schedules(options, rates):
    bench = Bench(**options)
    for rate in rates:
        assert_close({k: v * rate for k, v in bench.gradients().items()}, bench.descent())


def test_multitask_rotation():
    a, b, c = (Bench().trainer for _ in range(3))
    inner = MultitaskTrainer([b, c])
    trainer = MultitaskTrainer([inner, inner, a, inner])
    assert [trainer.turn(step) for step in range(8)] == [b, c, a, b, c, b, a, c]
    assert trainer.shares() == {b: 3 / 8, c: 3 / 8, a: 1 / 4}
