"""Each fast path gives the same values and gradients as plain torch."""

import pytest
import torch
from torch.nn import functional
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

from runner import nn
from runner.nn import _cpu, _cross_entropy, attend
from runner.nn._attention import visible


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("with_bias", [False, True])
def test_chunked_cross_entropy(monkeypatch, smoothing, with_bias):
    monkeypatch.setattr(_cross_entropy, "_CPU_LOGITS", 1)
    monkeypatch.setattr(_cross_entropy, "_NARROW_TERMS", 2)
    shapes = [(150, 8), (11, 8), (11,)][: 2 + with_bias]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    targets, scales = torch.randint(11, (150,)), torch.randn(150, dtype=torch.float64)
    hidden, weight, bias = [*inputs, None][:3]
    ours = nn.projected_cross_entropy(hidden, weight, bias, targets, scales, smoothing)
    logits = functional.linear(hidden, weight, bias)
    each = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    plain = (each * scales).sum()
    assert_close(ours, plain)
    assert_close(torch.autograd.grad(3 * ours, inputs), torch.autograd.grad(3 * plain, inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("confidence", "smoothing"), [(0.0, 0.1), (1.0, 0.1), (1.0, 0.0)])
def test_narrow_cross_entropy_is_precise_even_when_confident(dtype, confidence, smoothing):
    weight, targets = torch.randn(300, 64) / 8, torch.randint(300, (200,))
    hidden = torch.randn(200, 64) + 18 * confidence * functional.normalize(weight[targets])
    inputs = [each.to(dtype).float().requires_grad_() for each in (hidden, weight)]
    with torch.autocast("cpu", dtype):
        ours = nn.projected_cross_entropy(*inputs, None, targets, torch.ones(200), smoothing)
    logits = functional.linear(*inputs)
    plain = functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    assert ours.item() == pytest.approx(plain.item(), rel=0.03 if confidence else 1e-3)
    for one, other in zip(*(torch.autograd.grad(x, inputs) for x in (ours, plain)), strict=True):
        assert (one - other).norm() < 0.05 * other.norm()


def test_cross_entropy_of_a_hopeless_target_is_finite():
    hidden, weight = torch.ones(1, 1), torch.tensor([[500.0], [-500.0]])
    loss = nn.projected_cross_entropy(hidden, weight, None, torch.tensor([1]), torch.ones(1))
    assert loss == 1000


@pytest.mark.parametrize("shape", [(3, 4), (20, 9), (16, 8)])
@pytest.mark.parametrize("density", [0.0, 0.6, 1.0])
def test_packing_equals_masking(shape, density):
    mask = torch.rand(shape) < density
    padded, layer = torch.randn(*shape, 5, requires_grad=True), torch.nn.Linear(5, 7)
    packing = nn.Packing(mask)
    ours, plain = packing.unpack(layer(packing.pack(padded))), layer(padded) * mask[..., None]
    assert_close(ours, plain)
    inputs, outer = [padded, *layer.parameters()], torch.randn_like(plain)
    assert_close(*(torch.autograd.grad(each, inputs, outer) for each in (ours, plain)))


def test_dropout_has_the_right_rate_and_mean_and_obeys_the_seed():
    dropout, ones = nn.Dropout(0.1), torch.ones(100, 200)
    draws = torch.stack([dropout(ones) for _ in range(300)])
    assert float((draws == 0).double().mean()) == pytest.approx(0.1, abs=6e-4)
    assert float(draws.double().mean()) == pytest.approx(1.0, abs=1e-3)
    assert not torch.equal(draws[0], draws[1])
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), draws[0])
    assert dropout.eval()(ones) is ones


def test_dropout_is_independent_between_places_and_between_calls(monkeypatch):
    monkeypatch.setattr(_cpu, "_LONGEST_SLICE", 4000)  # Each mask then has three pieces.
    _cpu._noise.cache_clear()
    draws = torch.stack([nn.Dropout(0.3)(torch.ones(10000)) for _ in range(1000)])
    _cpu._noise.cache_clear()
    for variables, limit in (draws[:100], 0.05), (draws[:, ::100].T, 0.15):
        assert (variables.corrcoef() - torch.eye(100)).abs().max() < limit


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-2)])
@pytest.mark.parametrize(("group", "time"), [(1, 6), (1, 2), (3, 6), (3, 1)])
@pytest.mark.parametrize(("causal", "masked"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("lanes", [4, 32])
def test_attention(monkeypatch, lanes, dtype, tolerance, group, time, causal, masked):
    monkeypatch.setattr(_cpu, "_VECTOR_LANES", lanes)
    shapes = [(2 * group, 2, time, 4), (2, 2, 6, 4), (2, 2, 6, 4)]
    inputs = queries, keys, values = [torch.randn(each, requires_grad=True) for each in shapes]
    mask = visible(torch.tensor([[1] * 6, [1, 1, 1, 0, 0, 0]]).bool()) if masked else None
    ours = attend(*(each.to(dtype) for each in inputs), mask, causal=causal).float()
    seen = torch.ones(time, 6).tril(6 - time if causal else 6).bool()
    seen = seen & mask.repeat_interleave(group, 0) if masked else seen
    energies = queries @ keys.repeat_interleave(group, 0).mT / 2
    weights = energies.masked_fill(~seen, -torch.inf).softmax(3)
    plain = (weights @ values.repeat_interleave(group, 0)).transpose(1, 2).flatten(2)
    assert_close(ours, plain, atol=tolerance, rtol=tolerance)
    gradients = (torch.autograd.grad(each.sum(), inputs) for each in (ours, plain))
    assert_close(*gradients, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("cell", ["GRU", "LSTM"])
def test_recurrent_layer_equals_packed_sequences(cell):
    layer = nn.RecurrentLayer(3, 4, "bidirectional", cell)
    plain = getattr(torch.nn, cell)(3, 4, batch_first=True, bidirectional=True)
    backward = {f"{name}_reverse": value for name, value in layer.back.state_dict().items()}
    plain.load_state_dict(layer.ahead.state_dict() | backward)
    inputs, lengths = torch.randn(3, 5, 3), torch.tensor([2, 5, 1])
    states, final = layer(inputs, torch.arange(5) < lengths[:, None])
    packed, last = plain(pack_padded_sequence(inputs, lengths, True, enforce_sorted=False))
    assert_close(states, pad_packed_sequence(packed, batch_first=True)[0])
    assert_close(final, torch.cat(list(last[0] if cell == "LSTM" else last), dim=1))


def test_position_signal():
    expected = torch.tensor([[2.0, 2e-4]])
    assert_close(nn.sinusoids(2, 1, 4, "cpu"), torch.cat([expected.sin(), expected.cos()], 1))


def test_the_chunked_cross_entropy_refuses_a_second_derivative():
    hidden, weight = torch.randn(5, 8, requires_grad=True), torch.randn(11, 8)
    loss = nn.projected_cross_entropy(hidden, weight, None, torch.arange(5), torch.ones(5))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, hidden, create_graph=True)


def test_a_pruned_projection_follows_its_parameter():
    attention, rows = nn.TransformerAttention(8, 2), torch.randn(3, 8)
    prune.random_unstructured(attention.value, "weight", 0.5)
    with torch.no_grad():
        attention.value.weight_orig.zero_()
    assert not attention.within(rows, nn.Packing(torch.ones(1, 3, dtype=torch.bool))).any()
