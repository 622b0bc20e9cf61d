import pytest
import torch
from torch import Tensor, nn

from runner.arguments import Deferred
from runner.encoders import EmbeddedSequence, SentenceEncoder
from runner.errors import SettingError
from runner.graph import Graph, Part, SequencePart, States, VectorPart
from tests.support import VOCABULARY, compute

DATA = {"source": [["a", "b"], ["c"]]}


class Mean(Part):
    def __init__(self, source, name, width=4):
        super().__init__(sequence=source)
        self.name, self.size, self.calls = name, width, []
        self.dense = nn.Linear(source.size, width)

    def forward(self, sequence: States) -> Tensor:
        self.calls.append(1)
        return self.dense(sequence.values.sum(1))


class Sum(Part):
    def __init__(self, parts):
        super().__init__(vectors=parts)

    def forward(self, vectors):
        return sum(vectors)


def embedded(name="words"):
    part = EmbeddedSequence(VOCABULARY, "source", 3)
    part.name = name
    return part


def test_a_shared_part_runs_once_and_is_named_once():
    mean = Mean(embedded(), "train")
    nodes = [Sum([mean, mean]), Sum([mean])]
    twice, once = compute(nodes, DATA)
    assert len(mean.calls) == 1
    assert torch.equal(twice, 2 * once)
    names = ["words.embeddings.0.weight", "train.dense.weight", "train.dense.bias"]
    assert list(Graph(nodes).weights()) == names


def test_kinds_follow_what_forward_returns():
    assert issubclass(Mean, VectorPart) and not issubclass(Mean, SequencePart)
    assert issubclass(EmbeddedSequence, SequencePart)
    assert not issubclass(EmbeddedSequence, VectorPart)
    assert issubclass(Sum, SequencePart) and not issubclass(nn.Linear, VectorPart)


def test_reuse_shares_parameters_and_needs_equal_shapes():
    source = embedded()
    first, second, wider = Mean(source, "first"), Mean(source, "second"), Mean(source, "wider", 5)
    second.configure(reuse=first)
    wider.configure(reuse=first)
    assert torch.equal(*compute([first, second], DATA))
    assert not any(name.startswith("second") for name in Graph([second]).weights())
    with pytest.raises(SettingError, match=r"\[5, 3\].*\[4, 3\]"):
        Graph([wider])


def test_initializers_take_patterns_and_old_names():
    seven = Deferred(nn.init.constant_, val=7.0)
    encoder = SentenceEncoder(VOCABULARY, "source", 3, 2)
    encoder.configure("encoder", initializers=[("layers.*.bias_*", seven)])
    encoder.input_sequence.configure(initializers=[("embedding_matrix_0", seven)])
    filled = {name for name, value in Graph([encoder]).weights().items() if (value == 7).all()}
    assert len(filled) == 5 and "encoder_input.embeddings.0.weight" in filled
    encoder.configure(initializers=[("final_norm.wieght", seven)])
    with pytest.raises(SettingError, match=r"did you mean 'final_norm\.weight'"):
        Graph([encoder])


def test_two_parts_cannot_have_one_name():
    with pytest.raises(SettingError, match="two parts are named 'same'"):
        Graph([Mean(embedded("same"), "same")])
