import pytest
import torch

from runner import encoders as e
from runner.graph import Grid, States


@pytest.mark.parametrize(("effect", "expected"), [("Blocked", 1.0), ("Reversed", -2.0)])
@pytest.mark.parametrize("kind", ["Vector", "Sequence", "Map"])
def test_the_value_passes_and_the_gradient_does_not(effect, expected, kind):
    values = torch.randn(2, 3, requires_grad=True)
    mask = torch.ones(2, 3, dtype=torch.bool)
    given = {"Vector": values, "Sequence": States(values, mask), "Map": Grid(values, mask, values)}
    seen = getattr(e, f"{effect}Gradient{kind}")(e.StatefulFiller(3, "x"))(given[kind])
    tensors = [seen] if kind == "Vector" else [seen.values, getattr(seen, "output", seen.values)]
    for tensor in tensors:
        assert torch.equal(tensor, values)
        (gradient,) = torch.autograd.grad((values + 3 * tensor).sum(), values)
        assert gradient.unique().tolist() == [expected]


def test_a_vector_view_is_as_wide_as_the_vector():
    encoder = e.AttentiveEncoder(e.TemporalFiller("x", 4), 5, 3)
    assert e.BlockedGradientVector(encoder).output_size == 12
    assert e.BlockedGradientSequence(encoder).size == 4


def test_a_blocked_encoder_draws_no_warning(project):
    project.edit("encoders=[<encoder>]", "encoders=[<frozen>]")
    project.append(
        "[frozen]\nclass=model.gradient_blocking.TemporalStatefulView\nblocked_object=<encoder>"
    )
    assert not project.diagnostics()
