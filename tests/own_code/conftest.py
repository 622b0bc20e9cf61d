import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from runner import Experiment
from runner.errors import RunnerError

INI = """\
[main]
output="out"
train_dataset=<train>
val_dataset=<validation>
trainer=<trainer>
runners=[<runner>]
evaluation=[("y", evaluators.Accuracy)]
batch_size=16
epochs=4
logging_period=1
validation_period="1 epoch"
val_preview_num_examples=0

[points]
class=project.Points

[others:points]
seed=1

[validation]
class=dataset.from_torch
dataset=<others>
series=["x", "y"]

[train:validation]
dataset=<points>

[network]
class=project.network

[model]
class=decoders.ModuleDecoder
module=<network>
inputs=["x"]
data_id="y"
loss=torch.nn.functional.cross_entropy

[trainer]
class=trainers.CrossEntropyTrainer
decoders=[<model>]
optimizer=<adam>

[adam]
class=torch.optim.Adam
lr=0.05

[runner]
class=runners.ModuleRunner
decoder=<model>
output_series="y"
argmax=True
"""


class Port:
    """`exp.ini` for the classifier of `project.py`. Overrides may add sections."""

    def __call__(self, *changes):
        return Experiment("exp.ini", True, config_changes=changes, quiet=True)

    def messages(self, *changes):
        try:
            return [each.message for each in self(*changes).check()]
        except RunnerError as error:
            return [each.message for each in error.diagnostics]

    def weights(self, run="out", name="variables.data.final"):
        return load_file(f"{run}/{name}.safetensors")

    def records(self, kind="train", run="out"):
        records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        return [each for each in records if each["kind"] == kind]

    def crashing(self, step, *changes):
        """Train until the hook `crash` fails at this step. Return the overrides to resume with."""
        changes = *changes, "crash.class=project.Crash"
        Path("crash").write_text(str(step))
        with pytest.raises(RunnerError, match="the machine is gone"):
            self(*changes).train()
        Path("crash").unlink()
        return changes


@pytest.fixture
def port(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).with_name("project.py"), tmp_path)
    Path("exp.ini").write_text(INI)
    return Port()
