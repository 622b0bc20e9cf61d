import pytest

from benchmarks.mutants import Mutant, mutants, outcome
from benchmarks.slivers import EXAMPLES


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_each_example_trains(example):
    assert outcome(Mutant(example.name, example.read_text(encoding="utf-8"), "")) == "trained"


@pytest.mark.parametrize(
    "mutant", list(mutants(30, seed=1)), ids=lambda m: f"{m.example} {m.change}"
)
def test_a_mutant_is_refused_or_trains(mutant):
    assert outcome(mutant) in ("refused", "trained")
