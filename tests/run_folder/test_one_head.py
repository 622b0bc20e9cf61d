"""Attention with one head has projections, which weights of format 1 lack."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from runner import Experiment
from runner.errors import RunnerError
from runner.nn import Packing, TransformerAttention
from runner.run_folder.weights import Weights

QUERY = "encoder.layers.0.self_attention.query"


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "stored/format-1-one-head"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))


def test_one_head_is_torchs_attention():
    ours, theirs = TransformerAttention(6, 1), nn.MultiheadAttention(6, 1, bias=False)
    with torch.no_grad():
        theirs.in_proj_weight.copy_(
            torch.cat([ours.query.weight, ours.key.weight, ours.value.weight])
        )
        theirs.out_proj.weight.copy_(ours.output.weight)
    states, packing = torch.randn(5, 6), Packing(torch.ones(1, 5, dtype=torch.bool))
    found = packing.unpack(ours.within(packing.pack(states[None]), packing))[0]
    torch.testing.assert_close(found, theirs(states, states, states)[0])


def test_an_old_run_scores_as_it_did(old_run):
    expected = json.loads(Path("expected.json").read_text())
    scores = Experiment.load("run").score(expected["inputs"], expected["outputs"])
    assert scores == pytest.approx(expected["scores"], abs=1e-5)


@pytest.mark.parametrize("order", [("old", "new"), ("new", "old")])
def test_an_average_counts_old_weights_as_identities(old_run, order):
    old = Weights.read("run/variables.data.final")
    old.write("old")
    added = {f"{QUERY}.weight": 3 * torch.eye(8), f"{QUERY}.bias": torch.ones(8)}
    Weights(old.tensors | added, old.vocabularies).write("new")
    mean = Weights.mean([Path(name) for name in order]).tensors
    assert torch.equal(mean[f"{QUERY}.weight"], 2 * torch.eye(8))
    assert torch.equal(mean[f"{QUERY}.bias"], torch.full((8,), 0.5))


def test_an_average_of_old_weights_loads(old_run):
    final = Path("run/variables.data.final")
    Weights.mean([final, final]).write("mean")
    mean, same = (Experiment.load("run", checkpoints=[str(each)]) for each in ("mean", final))
    assert mean.score(["a b"], ["b a"]) == same.score(["a b"], ["b a"])


def test_new_weights_must_have_the_projections(old_run):
    old = Weights.read("run/variables.data.final")
    Weights(old.tensors, old.vocabularies).write("new")
    with pytest.raises(RunnerError, match=f"lacks '{QUERY}.weight'"):
        Experiment.load("run", checkpoints=["new"])


def test_an_old_run_resumes_and_trains_its_identities(old_run):
    before = load_file("run/variables.data.final.safetensors")
    Experiment("run", config_changes=["max_steps=152"], quiet=True).train(resume=True)
    after = load_file("run/variables.data.final.safetensors")
    assert 0 < (after[f"{QUERY}.weight"] - torch.eye(8)).abs().max() < 0.1
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 0.1
    assert "afresh" not in Path("run/experiment.log").read_text()
