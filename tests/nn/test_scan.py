import pytest
import torch
from torch.testing import assert_close

from runner.nn import RecurrentLayer, foreach, scan

MASK = torch.arange(5) < torch.tensor([5, 2, 0])[:, None]


def add(x, total):
    return {"total": total + x}


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_masked_scan_of_a_cell_is_the_fused_layer(direction):
    layer, cell = RecurrentLayer(3, 4, direction), torch.nn.GRUCell(3, 4)
    for own, fused in zip(cell.parameters(), layer.parameters(), strict=True):
        own.data = fused.data
    inputs = torch.randn(3, 5, 3, requires_grad=True)
    result = scan(
        lambda x, h, cell: {"h": cell(x, h)},
        {"x": inputs},
        {"h": torch.zeros(3, 4)},
        {"cell": cell},
        mask=MASK,
        reverse=direction == "backward",
    )
    states, final = layer(inputs, MASK)
    assert_close((result["h"], result.final["h"]), (states, final))
    assert_close(*(torch.autograd.grad(each.sum(), inputs) for each in (result["h"], states)))


def test_an_output_that_is_none_is_not_fed_back():
    def step(a, b):
        return {"a": b, "b": a + b, "even": b % 2 == 0}

    first = {"a": torch.tensor([0]), "b": torch.tensor([1]), "even": None}
    result = scan(step, outputs_info=first, n_steps=6)
    assert result["a"].tolist() == [[1, 1, 2, 3, 5, 8]]
    assert result["even"].tolist() == [[False, False, True, False, False, True]]
    assert list(result.final) == ["a", "b"]


def test_until_stops_each_row_and_then_the_loop():
    first = {"n": torch.tensor([1, 5])}
    result = scan(lambda n: {"n": 2 * n}, None, first, until=lambda out: out["n"] > 7, n_steps=99)
    assert result["n"].tolist() == [[2, 4, 8], [10, 0, 0]]
    assert result.mask.tolist() == [[True, True, True], [True, False, False]]
    assert result.final["n"].tolist() == [8, 10]


def test_a_reversed_scan_that_stops_early_keeps_the_positions():
    x, first = torch.tensor([[1, 2, 3, 4]]), {"total": torch.tensor([0])}
    result = scan(add, {"x": x}, first, reverse=True, until=lambda out: bool(out["total"] > 5))
    assert result["total"].tolist() == [[0, 0, 7, 4]]


def test_only_what_is_read_is_stacked(monkeypatch):
    calls, stack = [], torch.stack
    monkeypatch.setattr(torch, "stack", lambda *args, **kw: calls.append(1) or stack(*args, **kw))
    result = foreach(lambda x: {"a": x + 1, "b": x}, {"x": torch.zeros(1, 2)})
    assert "b" in result
    assert not calls
    assert result["a"].tolist() == result["a"].tolist() == [[1, 1]]
    assert len(calls) == 1


X, ZERO = {"x": torch.ones(2, 3)}, {"total": torch.zeros(2)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda x, total: x, X, ZERO), "must return a dict"),
        ((lambda x, total: {"sum": x}, X, ZERO), "no tensor for 'total'"),
        ((lambda x, total: {"total": x[:1]}, X, ZERO), "changed the shape of state 'total'"),
        ((add, X, {"total": torch.tensor([0, 0])}), "cannot hold torch.float32"),
        ((add, X, ZERO, X), "two arguments named 'x'"),
        ((add, X | {"y": torch.ones(2, 4)}, ZERO), r"'y' is \[2, 4\]"),
        ((add, {}, ZERO), "either sequences or n_steps"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scan(*arguments)
