"""Map-style datasets, listed files and faulty numbers, in whole experiments."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from runner.errors import RunnerError
from tests.support import distance
from tests.training.test_workers import ALONE

INI = """
[main]
output="out"
batch_size=8
max_steps=3
val_preview_num_examples=0
train_dataset=<listed>
val_dataset=<listed>
trainer=<trainer>
runners=[<runner>]
precision="float32"
[trainer]
class=trainers.CrossEntropyTrainer
decoders=[<decoder>]
[listed]
class=dataset.load
series=["x", "y"]
data=[("list.txt", <arrays>), "y.txt"]
[arrays]
class=readers.from_file_list
prefix="."
shape=[2]
[encoder]
class=encoders.StatefulFiller
dimension=2
data_id="x"
[decoder]
class=decoders.SequenceRegressor
encoders=[<encoder>]
data_id="y"
[runner]
class=runners.RegressionRunner
decoder=<decoder>
output_series="y"
"""
AUGMENTED = """
[augmented]
class=dataset.from_torch
dataset=<items>
series=["x", "y"]
[items]
class=noisy.Items
"""
NOISY = """
import random, numpy, torch

class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.rand(2) + numpy.random.rand(), index * random.random()
"""


@pytest.fixture
def regression(project):
    project.ini.write_text(INI)
    for number in range(16):
        np.save(f"{number}.npy", [number / 4, 1])
    project.write("list.txt", [f"{number}.npy" for number in range(16)])
    project.write("y.txt", range(16))
    return project


@pytest.fixture
def augmented(regression):
    regression.append(AUGMENTED)
    regression.edit("train_dataset=<listed>", "train_dataset=<augmented>")
    regression.write("noisy.py", [NOISY])
    return regression


def test_a_resumed_run_with_augmentation_equals_an_unbroken_one(augmented):
    augmented.experiment("max_steps=7", 'output="whole"').train()
    for steps in 3, 7:
        augmented.experiment(f"max_steps={steps}").train(resume=True)
    assert distance(augmented.weights(), augmented.weights("whole")) == 0


@pytest.mark.slow
def test_two_workers_get_the_augmentation_of_one(augmented):
    subprocess.run([*ALONE, "-m", "runner", "train", "exp.ini"], timeout=200, check=True)
    augmented.experiment("max_steps=7").train(resume=True)
    augmented.experiment("max_steps=7", 'output="whole"').train()
    assert distance(augmented.weights(), augmented.weights("whole")) < 1e-6


def test_a_resume_notices_a_change_in_a_listed_file(regression):
    regression.experiment().train()
    regression.experiment("max_steps=4").train(resume=True)
    np.save("9.npy", [0, 0])
    with pytest.raises(RunnerError, match=r"a file that list\.txt names has changed"):
        regression.experiment("max_steps=5").train(resume=True)


def test_a_run_with_the_hashes_of_format_1_resumes(augmented):
    augmented.experiment().train()
    manifest = json.loads(Path("out/run.json").read_text())
    del manifest["listed"]
    manifest["data"]["augmented"]["x"] = "the hash of one random fetch"
    Path("out/run.json").write_text(json.dumps(manifest))
    augmented.experiment("max_steps=4").train(resume=True)
    assert "Resuming from step 3" in Path("out/experiment.log").read_text()


def test_no_output_replaces_a_listed_file(regression):
    changes = "test_datasets=[<listed>]", 'listed.outputs=[("y", "9.npy")]'
    assert any("overwrite an input" in each.message for each in regression.diagnostics(*changes))


@pytest.mark.parametrize(
    ("mark", "severity"),
    [(9.96921e36, "error"), (-1e20, "error"), (1e12, "warning"), (-9999, "warning"), (5000, None)],
)
@pytest.mark.parametrize("file", ["list.txt", "y.txt"])
def test_the_check_finds_a_mark_for_a_missing_number(regression, file, mark, severity):
    if file == "y.txt":
        regression.write(file, [*range(13), mark, 1, mark])
    else:
        np.save("13.npy", [1, mark])
    found = [
        (each.severity, each.location.file, each.location.line)
        for each in regression.diagnostics()
        if "missing" in (each.hint or "")
    ]
    assert found == ([(severity, file, 14)] if severity else [])


def test_the_check_finds_sentences_with_a_token_on_each_line(project):
    for name in "train.src", "train.tgt":
        project.write(name, ["a", "b", "c", ""] * 10)
    assert any("one token on each line" in each.message for each in project.diagnostics())
