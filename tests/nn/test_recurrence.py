import itertools

import pytest
import torch
from torch.testing import assert_close

from runner import nn
from runner.attention import Attention
from runner.dataset import Dataset
from runner.decoders import Decoder
from runner.encoders import SentenceEncoder
from runner.feeding._corpus import Corpus
from runner.graph import Graph
from runner.graph._graph import fields_of
from runner.nn import _cpu, additive_energies
from runner.nn._cpu import ReusedLinear
from runner.nn._recurrent import Recurrence
from tests.support import VOCABULARY, reversal

cells = pytest.mark.parametrize("cell", ["GRU", "LSTM"])


def use_fast_paths(monkeypatch):
    monkeypatch.setattr(_cpu, "_FEW_FOR_TANH", 0)
    monkeypatch.setattr(_cpu, "_FEW_FOR_ENERGIES", 0)


def with_gradients(outputs, leaves):
    generator = torch.Generator().manual_seed(0)
    total = sum((each * torch.randn(each.shape, generator=generator)).sum() for each in outputs)
    return [*outputs, *torch.autograd.grad(total, leaves)]


def example(cell):
    torch.manual_seed(0)
    layer = (torch.nn.LSTM if cell == "LSTM" else torch.nn.GRU)(5, 7, batch_first=True)
    inputs = torch.randn(3, 4, 5, requires_grad=True)
    states = [torch.randn(3, 7, requires_grad=True) for _ in range(1 + (cell == "LSTM"))]
    return layer, inputs, states


def by_torch(layer, inputs, states):
    first = tuple(each[None] for each in states)
    outputs, last = layer(inputs, first if len(first) == 2 else first[0])
    return [outputs, *(each.reshape(3, 7) for each in last)]


def in_pieces(layer, inputs, states, sizes):
    run, outputs = Recurrence(layer, *inputs.shape[:2]), []
    hidden, cell = [*states, None][:2]
    for piece in inputs.split(sizes, dim=1):
        output, hidden, cell = run(piece, hidden, cell)
        outputs.append(output)
    return [torch.cat(outputs, dim=1), hidden, cell][: 1 + len(states)]


@cells
@pytest.mark.parametrize("sizes", [1, [1, 2, 1]], ids=str)
@pytest.mark.parametrize("reduced", [False, True])
def test_the_equations_equal_torchs_layer(monkeypatch, cell, sizes, reduced):
    use_fast_paths(monkeypatch)
    layer, inputs, states = example(cell)
    leaves = [inputs, *states, *layer.parameters()]
    expected = with_gradients(by_torch(layer, inputs, states), leaves)
    with torch.autocast("cpu", enabled=reduced):
        found = in_pieces(layer, inputs, states, sizes)
        with torch.no_grad():
            assert_close(in_pieces(layer, inputs, states, sizes), found, atol=1e-2, rtol=0)
    tolerance = 0.04 if reduced else 1e-5
    assert_close(with_gradients(found, leaves), expected, atol=tolerance, rtol=tolerance)


def test_a_reused_map_suits_any_order_of_backward_passes():
    layer, inputs = torch.nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    reused = ReusedLinear(layer.weight, layer.bias, rows=3, steps=5)
    results = [[each(inputs), each(each(inputs).sin())] for each in (reused, layer)]
    for leaves, last in itertools.product([[inputs], [layer.weight], [layer.bias]], [0, 1]):
        found, expected = (
            torch.autograd.grad(each[last].square().sum(), leaves, retain_graph=True)
            for each in results
        )
        assert_close(found, expected)


def test_a_reused_map_refuses_a_second_derivative():
    layer, inputs = torch.nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    outputs = ReusedLinear(layer.weight, layer.bias, rows=3, steps=1)(inputs)
    (gradient,) = torch.autograd.grad(outputs.square().sum(), inputs, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("reduced", [False, True])
def test_additive_energies_equal_the_formula(monkeypatch, count, reduced):
    use_fast_paths(monkeypatch)
    torch.manual_seed(0)
    leaves = [torch.randn(2, 5, 32), torch.randn(2, count, 32), torch.randn(1, 32) / 4]
    keys, queries, weight = (each.requires_grad_() for each in leaves)
    expected = ((keys[:, None] + queries[:, :, None]).tanh() * weight).sum(dim=3)
    with torch.autocast("cpu", enabled=reduced):
        found = additive_energies(keys, queries, weight).float()
    tolerance = 0.04 if reduced else 1e-5
    assert_close(
        *(with_gradients([each], leaves) for each in (found, expected)),
        atol=tolerance,
        rtol=tolerance,
    )


def test_tanh_equals_torchs():
    values = torch.cat([torch.linspace(-12, 12, 40_000), torch.tensor([-torch.inf, 0, 3e38])])
    values.requires_grad_()
    found, expected = nn.tanh(values), values.tanh()
    assert found.grad_fn.name() != expected.grad_fn.name()
    assert_close(found, expected, atol=1e-6, rtol=0)
    assert_close(with_gradients([found], [values]), with_gradients([expected], [values]))


@pytest.mark.parametrize(
    "options",
    [
        {"rnn_cell": "LSTM", "attention_on_input": True},
        {"rnn_cell": "GRU", "attention_on_input": True, "conditional_gru": True},
        {"rnn_cell": "GRU"},
    ],
    ids=["input feeding", "conditional", "plain"],
)
def test_a_whole_model_has_the_same_loss_and_gradients(monkeypatch, options):
    encoder = SentenceEncoder(VOCABULARY, "source", 6, 5, options["rnn_cell"])
    options = options | {"embedding_size": 8, "attentions": [Attention(encoder)]}
    cost = Decoder([encoder], VOCABULARY, "target", 9, **options).cost
    graph = Graph([cost])
    batch = Corpus(Dataset("data", reversal(7)), fields_of([cost])).take(range(7))

    def results():
        return with_gradients([graph(batch, [cost])[0].total], list(graph.parameters()))

    with monkeypatch.context() as plain:
        plain.setattr(torch.compiler, "is_compiling", lambda: True)  # No CPU fast path is used.
        expected = results()
    use_fast_paths(monkeypatch)
    assert_close(results(), expected, atol=1e-4, rtol=1e-4)
