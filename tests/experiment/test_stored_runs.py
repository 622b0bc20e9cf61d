"""Run folders of each released format, which every later version must load and resume.

Never make one again: add another for a new format.
"""

import json
import shutil
from pathlib import Path

import pytest

from runner import Experiment

STORED = sorted((Path(__file__).parent / "stored").iterdir())
# The model with one head gains parameters, so it trains on differently; see test_one_head.py.
UNCHANGED_MODELS = [path for path in STORED if not path.name.endswith("one-head")]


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


@pytest.mark.parametrize("expected", UNCHANGED_MODELS, ids=lambda path: path.name, indirect=True)
def test_it_resumes_to_the_same_end(expected):
    scores = Experiment("run", quiet=True).train(resume=True)
    assert "Resuming from step" in Path("run/experiment.log").read_text()
    assert scores["validation"] == pytest.approx(expected["resumed"], abs=1e-3)
