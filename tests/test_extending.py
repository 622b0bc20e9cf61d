"""The code of docs/extending.md, and the example of a part of one's own."""

import re
import shutil
from pathlib import Path

import pytest

from runner import Experiment
from runner.decoders import BeamSearchDecoder
from runner.encoders import SentenceEncoder
from runner.errors import RunnerError
from runner.runners import BeamSearchRunner
from tests.support import VOCABULARY, accuracy_after_training, reversal

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
SECTIONS = """
[gated]
class=mine.Watched
input_sequence=<embedded>
size=8
initializers=[("*.weight", <small>)]

[tally]
class=mine.Tally
encoder=<gated>
data_id="target"

[counter]
class=mine.TallyRunner
decoder=<tally>
output_series="target"
"""
CHANGES = "trainer.decoders=[<tally>]", "runners=[<counter>]", "epochs=12", "validation_period=60"


@pytest.fixture
def counting(project):
    """Count the a's with the page's parts. Importing them runs all its assertions."""
    project.write("mine.py", re.findall(r"```python\n(.*?)```", PAGE, re.S))
    project.append(SECTIONS + re.search(r"```ini\n(.*?)```", PAGE, re.S)[1])
    for split in "train", "val":
        project.write(f"{split}.tgt", [line.count("a") for line in project.lines(f"{split}.src")])
    return project


def test_the_parts_of_the_page_learn(counting):
    counting.experiment(*CHANGES).train()
    wanted = [str(line.count("a")) for line in counting.lines("test.src")]
    assert counting.lines("out/test.out") == wanted
    assert 0 < counting.metrics(kind="train")[0]["active"] < 1


def test_the_text_decoder_of_the_page_learns_and_can_be_searched(counting):
    page = {"__name__": __name__}
    exec(Path("mine.py").read_text(), page)
    decoder = page["Writer"](SentenceEncoder(VOCABULARY, "source", 12, 16), VOCABULARY, "target")
    runner = BeamSearchRunner("target", BeamSearchDecoder(decoder, 2))
    train, test = reversal(500, longest=2), reversal(30, seed=1, longest=2)
    assert accuracy_after_training(decoder, runner, train, test, steps=120) >= 0.9


def test_a_wrong_shape_is_blamed_on_its_part(counting):
    code = Path("mine.py").read_text()
    stated = 'specify_shape(states.values, "batch time size", size=6)\n        record("active"'
    Path("mine.py").write_text(code.replace('record("active"', stated))
    with pytest.raises(RunnerError, match=r"'gated'.*size is 8, not 6"):
        counting.experiment(*CHANGES).check()


def test_a_faulty_channel_fails_the_check(counting):
    code = Path("mine.py").read_text()
    Path("mine.py").write_text(code.replace("mask=states.mask", "mask=states.mask[..., None]"))
    with pytest.raises(RunnerError, match="the mask of channel 'active'"):
        counting.experiment(*CHANGES).check()


def test_the_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "own_part.ini", "own_part.py":
        shutil.copy(ROOT / "examples" / name, name)
    scores = Experiment("own_part.ini", config_changes=["epochs=2"], quiet=True).train()
    assert scores["test"]["labels/Accuracy"] > 0.98
