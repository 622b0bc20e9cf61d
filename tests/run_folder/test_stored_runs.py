"""Run folders of each released format, which every later version must load and resume.

Never make one again: add another for a new format.
"""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from runner import Experiment
from runner.report._run import Run

STORED = sorted((Path(__file__).parents[1] / "stored").glob("format-*"))
PLAIN, _, TAGGER = STORED  # test_one_head.py resumes the second.


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_it_loads_without_its_data(expected):
    shutil.rmtree("data")
    experiment = Experiment.load("run")
    assert experiment.predict(expected["inputs"]) == expected["outputs"]
    scores = experiment.score(expected["inputs"], expected["outputs"])
    assert scores == pytest.approx(expected["scores"], abs=1e-3)


@pytest.mark.parametrize("expected", [PLAIN], indirect=True)
def test_it_resumes_to_the_same_end(expected):
    scores = Experiment("run", quiet=True).train(resume=True)
    assert "Resuming from step" in Path("run/experiment.log").read_text()
    assert scores["validation"] == pytest.approx(expected["resumed"], abs=1e-3)


@pytest.mark.parametrize("expected", [TAGGER], indirect=True)
def test_it_resumes_with_two_rates_a_waiting_batch_and_a_redefined_score(expected):
    scores = Experiment("run", quiet=True).train(resume=True)
    weights = load_file("run/variables.data.final.safetensors")
    norms = {name: float(tensor.norm()) for name, tensor in weights.items()}
    assert norms == pytest.approx(expected["final_norms"], abs=1e-3)
    # The release that saved this run scored these perfect outputs 0.33, and step 10 0.125.
    assert scores["validation"]["target/F1 measure"] == 1
    assert dict(Run(Path("run")).validations)[10] > 0.2


@pytest.mark.parametrize("expected", [TAGGER], indirect=True)
def test_its_optimizer_starts_afresh_if_other_parameters_are_trained(expected):
    changes = ['trainer.freeze=["encoder"]', "max_steps=12"]
    Experiment("run", config_changes=changes, quiet=True).train(resume=True, allow_changes=True)
    assert "Adam starts afresh" in Path("run/experiment.log").read_text()
