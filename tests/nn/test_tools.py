from typing import get_args

import pytest
import torch

from runner.encoders import SentenceEncoder
from runner.errors import SettingError
from runner.graph import Graph, Part
from runner.nn import (
    batched_tensordot,
    broadcast_index,
    get_initializer,
    sample_logits,
    specify_shape,
    straight_through,
)
from runner.nn._layers import InitializerName
from tests.support import VOCABULARY


@pytest.mark.parametrize("shape", ["b n n", "_ _ 3", "... n", "2, ..., 3, n", "... b n n"])
def test_a_shape_that_fits(shape):
    tensor = torch.zeros(2, 3, 3)
    assert specify_shape(tensor, shape) is tensor


@pytest.mark.parametrize(
    ("shape", "sizes", "message"),
    [
        ("n n _", {}, "n is 3, not 2"),
        ("... size", {"size": 4}, r"\[..., size=4\], found \[2, 3, 3\]: size is 3, not 4"),
        ("_ 4 _", {}, "dimension 1 is 3, not 4"),
        ("a b", {}, "too many"),
        ("a b ... c d", {}, "too few"),
        ("a b c", {"d": 1}, "no dimension 'd'"),
    ],
)
def test_a_shape_that_does_not(shape, sizes, message):
    with pytest.raises(ValueError, match=message):
        specify_shape(torch.zeros(2, 3, 3), shape, **sizes)


def test_straight_through():
    x = torch.randn(50, requires_grad=True)
    result = straight_through(x.sign(), x.tanh())
    result.sum().backward()
    assert torch.equal(result, x.sign())
    torch.testing.assert_close(x.grad, 1 - x.tanh() ** 2)


def test_broadcast_index():
    values, indices = torch.randn(2, 3, 5, 4), torch.randint(3, (2, 3, 6))
    each = torch.stack([values[row][indices[row]] for row in range(2)])
    assert torch.equal(broadcast_index(values, indices), each)
    assert torch.equal(broadcast_index(values[:1], indices), values[0][indices])
    along = values.take_along_dim(indices[:1, ..., None], 2)
    assert torch.equal(broadcast_index(values, indices[:1], -2), along)


@pytest.mark.parametrize(
    ("dims", "formula"),
    [(0, "bijk,blmn->bijklmn"), (2, "bijk,bjkn->bin"), (([1, -1], [3, 1]), "bijk,bkmi->bjm")],
)
def test_batched_tensordot(dims, formula):
    a, b = torch.randn(2, 5, 3, 3, requires_grad=True), torch.randn(2, 3, 3, 5)
    wanted = torch.einsum(formula, a, b)
    torch.testing.assert_close(batched_tensordot(a, b, dims), wanted)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = batched_tensordot(a, b.bfloat16(), dims)
    torch.testing.assert_close(mixed.float(), wanted, atol=0.1, rtol=0.05)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [2, 4, 1, 3]),
        ({"temperature": 0.5}, [4, 16, 1, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [2, 4, 0, 3]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
)
def test_sampling_is_seeded_and_has_the_right_shares(options, weights):
    logits = torch.tensor([2.0, 4, 1, 3]).log().expand(100, 200, 4)
    one, other = (
        sample_logits(logits, **options, generator=torch.Generator().manual_seed(1)) for _ in "12"
    )
    assert one.shape == (100, 200) and torch.equal(one, other)
    shares = one.flatten().bincount(minlength=4) / one.numel()
    assert shares.tolist() == pytest.approx([w / sum(weights) for w in weights], rel=0.1)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 0}, {"top_p": 0}])
def test_sampling_refuses_what_leaves_no_choice(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sample_logits(torch.zeros(3), **options)


@pytest.mark.parametrize("spec", [*get_args(InitializerName), -0.5])
def test_initializers_have_their_textbook_power(spec):
    powers = {"zeros": 0, "ones": 1, "identity": 1 / 300, "orthogonal": 1 / 300, "-0.5": 0.25}
    powers |= {"uniform": 1 / 3, "normal": 1, "truncated": 0.774}
    powers |= {"glorot": 2 / 400, "he": 2 / 100, "lecun": 1 / 100}
    weight = torch.nn.Parameter(torch.empty(300, 100))
    get_initializer(spec, scale=2)(weight)
    assert weight.square().mean().item() == pytest.approx(4 * powers[str(spec).split("_")[0]], 0.03)


def test_an_unknown_initializer():
    with pytest.raises(SettingError, match="did you mean 'orthogonal'"):
        get_initializer("ortogonal")


def test_patterns_cover_modules_built_parts_and_shared_names():
    first, second = Part(), Part()
    for part in first, second:
        part.layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    first.configure("first", initializers=[("layers.1", get_initializer(7))])
    second.configure("second", reuse=first)
    encoder = SentenceEncoder(VOCABULARY, "source", embedding_size=4, rnn_size=4)
    encoder.configure("encoder")
    graph = Graph([first, second, encoder])
    sevens = [name for name, each in graph.weights().items() if (each == 7).all()]
    assert sevens == ["first.layers.1.weight", "first.layers.1.bias"]
    assert list(graph.parameters_matching("second.layers.1")) == sevens
    assert len(graph.parameters_matching("first.layers.*.weight")) == 2
    assert len(graph.parameters_matching("encoder")) == len(graph.weights()) - 4
    assert not graph.parameters_matching("firs")
