import math
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from runner.monitoring import Recorder, is_recording, record

PART = """
from runner.graph import Part
from runner.monitoring import record

class Watch(Part):
    def __init__(self, inputs):
        super().__init__(inputs=inputs)
        self.size = inputs.size

    def forward(self, inputs):
        record("length", inputs.mask.sum(dim=1))
        record("length", 7)
        record("loss", -1)
        record("step", float(self.training))
        return inputs
"""


@pytest.fixture
def watched(project):
    project.write("watch.py", [PART])
    project.edit("input_sequence=<embedded>", "input_sequence=<watch>")
    project.append("[watch]\nclass=watch.Watch\ninputs=<embedded>")
    return project


def test_masks_repeats_and_silence():
    recorder = Recorder()
    values = torch.tensor([[[1.0, 2], [math.nan, 9]]], requires_grad=True)
    for _ in "12":
        with recorder.listening():
            assert is_recording()
            record("x", values, torch.tensor([[True, False]]))
    record("x", "not even looked at")
    assert not is_recording()
    assert recorder.entries() == [("x", 3, 2), ("x[1]", 3, 2)]


@pytest.mark.parametrize("batches", [1, 2])
def test_channels_are_averaged_into_the_log(watched, batches):
    changes = f"trainer.batches_per_update={batches}", "trainer.decoders=[<decoder>, <decoder>]"
    watched.experiment("logging_period=10", *changes).train()
    lengths = [len(line.split()) + 1 for line in watched.lines("train.src")]
    lines = watched.metrics(kind="train")
    assert [each["step"] for each in lines] == [10, 20]
    for line in lines:  # Each covers one epoch, without the rehearsal and the validations.
        assert line["length"] == pytest.approx(sum(lengths) / len(lengths))
        assert (line["length[1]"], line["loss[1]"], line["step[1]"]) == (7, -1, 1)
        assert line["loss"] > 0 and line["gradient_norm"] > 0 and "length[2]" not in line
    events = EventAccumulator(str(Path("out/tensorboard"))).Reload()
    assert [each.value for each in events.Scalars("train/length[1]")] == [7, 7]


def test_a_resumed_run_keeps_its_sums(watched):
    watched.experiment("max_steps=8", 'output="whole"').train()
    watched.experiment("max_steps=6").train()
    watched.experiment("max_steps=8").train(True, True)
    assert watched.metrics(kind="train") == watched.metrics("whole", kind="train")
