"""A beam gives an empty output only if the training data had one."""

import numpy as np
import pytest

from runner import Experiment
from runner.decoders._ctc import prefix_beam_search

BEAM = """
[beam]
class=decoders.BeamSearchDecoder
parent_decoder=<decoder>
beam_size=12
length_normalization=0.0

[best]
class=runners.BeamSearchRunner
decoder=<beam>
output_series="target"
"""


@pytest.mark.parametrize(
    ("source", "target", "allowed"), [("a", "a", False), ("", "", False), ("a", "", True)]
)
def test_a_loaded_run_knows_whether_a_target_was_empty(project, source, target, allowed):
    project.append(BEAM)
    project.write("train.src", [*project.lines("train.src"), source])
    project.write("train.tgt", [*project.lines("train.tgt"), target])
    project.experiment("runners=[<best>]", "max_steps=3", "test_datasets=[]").train()
    run = Experiment.load("out")
    # The model is barely trained, so the shortest output is among the likeliest.
    hypotheses, of_nothing = run.n_best(["a b c", ""], 12)
    assert ("" in [each.output for each in hypotheses]) == allowed
    assert [each.output for each in of_nothing] == [""]
    best = hypotheses[0]
    assert run.score(["a b c"], [best.output]) == pytest.approx([best.score], abs=1e-4)


def test_a_ctc_beam_takes_the_best_prefix_that_is_not_empty():
    frames = np.log([[0.01, 0.04, 0.15, 0.8]])  # The last class is the blank.
    assert prefix_beam_search(frames, 2, merge=True) == ()
    assert prefix_beam_search(frames, 2, merge=True, allows_empty=False) == (2,)
