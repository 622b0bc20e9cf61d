from collections import Counter

import pytest
import torch

from runner.dataset import Dataset
from runner.decoders import Decoder
from runner.feeding._corpus import Corpus
from runner.graph import Graph
from runner.runners import SamplingRunner
from tests.support import VOCABULARY


def shares(members, **options):
    """How often a, b and c are drawn from models that give them these probabilities."""
    decoder = Decoder([], VOCABULARY, "target", 1, embedding_size=4, rnn_size=4)
    runner = SamplingRunner("out", decoder, **options)
    graph = Graph([runner.fetch]).requires_grad_(False)
    graphs = [graph, *(graph.replica() for _ in members[1:])]
    for each, member in zip(graphs, members, strict=True):
        each.parts[0].output.weight.zero_()
        each.parts[0].output.bias.fill_(-99)[4:7] = torch.tensor(member).log()
    batch = Corpus(Dataset("d", {"target": ["a"] * 4000}), []).take(range(4000))
    counts = Counter(x for (x,) in runner.outputs(*graph(batch, [runner.fetch], graphs[1:])))
    return pytest.approx([counts[each] / 4000 for each in "abc"], abs=0.03)


def test_draws_follow_the_options_and_the_ensemble():
    model = [0.6, 0.3, 0.1]
    assert shares([model]) == model
    assert shares([model], temperature=0.5) == [36 / 46, 9 / 46, 1 / 46]
    assert shares([model], top_k=2) == [2 / 3, 1 / 3, 0]
    assert shares([model], top_p=0.5) == [1, 0, 0]
    assert shares([model, model[::-1]]) == [0.35, 0.3, 0.35]


def test_each_call_draws_anew_unless_it_has_a_seed(project):
    experiment = project.experiment("greedy.class=runners.SamplingRunner", "max_steps=1")
    experiment.train()
    drawn = experiment.predict(["a b c"] * 8, seed=3)
    torch.manual_seed(5)
    assert experiment.predict(["a b c"] * 8, seed=3) == drawn
    assert experiment.predict(["a b c"] * 8) != experiment.predict(["a b c"] * 8)
    assert len(set(drawn)) > 1
