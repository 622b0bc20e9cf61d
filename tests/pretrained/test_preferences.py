"""DPO: its numbers, its reference, its runner and its check."""

import json
import math
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from runner import Experiment
from runner.errors import RunnerError
from runner.graph import Graph
from tests.pretrained.test_against_transformers import WHOLE, their_loss
from tests.pretrained.tiny import INI, PAIRS, experiment, lay_out, load_class
from tests.support import Project

REJECTED = ["stop", "go on, and on, and on", "the sea", "yes"]
TRIPLES = [(*pair, other) for pair, other in zip(PAIRS.items(), REJECTED, strict=True)]
SECTIONS = """
[rejected:prompts]
field="rejected"

[pairs]
class=dataset.load
series=["prompt", "answer", "rejected"]
data=[("pairs.jsonl", <prompts>), ("pairs.jsonl", <answers>), ("pairs.jsonl", <rejected>)]

[dpo]
class=trainers.PreferenceObjective
decoder=<model>
rejected_id="rejected"

[prefer]
class=trainers.GenericTrainer
objectives=[<dpo>]
optimizer=<adam>

[ranking]
class=runners.PreferenceRunner
objective=<dpo>
output_series="pairs"
"""
DPO = ["train_dataset=<pairs>", "val_dataset=<pairs>", "trainer=<prefer>", "runners=[<ranking>]"]
DPO += ["logging_period=1"]
# What DPOTrainer of TRL 1.20 gives in `test_trl_itself_agrees`.
TRL_LOSS, TRL_GRADIENT_NORM, TRL_ACCURACY, TRL_MARGIN = 0.665035, 1.635226, 0.75, 0.060861


def lay_out_pairs(kind="llama", triples=TRIPLES, **options):
    lay_out(kind=kind, **options)
    rows = (dict(zip(("prompt", "answer", "rejected"), each, strict=True)) for each in triples)
    Path("pairs.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    Path("exp.ini").write_text(INI + SECTIONS)


def logged(kind, folder="out"):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


def final_weights(folder):
    return load_file(next(Path(folder).glob("*final*.safetensors")))


@torch.no_grad()
def filled(model, phase):
    """Give the model weights that no version's random generator or initialisation changes."""
    for name, each in model.named_parameters():
        angles = torch.arange(each.numel()).double() ** 2 + zlib.crc32(name.encode()) % 100 + phase
        each.copy_(0.2 * angles.sin().view_as(each) + (each.ndim == 1))
    return model


def ours_away_from_the_reference(kind):
    """Our comparison and model after a backward pass, and the same two models in transformers."""
    lay_out_pairs(kind)
    reference, policy = (filled(load_class(kind).from_pretrained("base"), x) for x in (0, -1.0))
    reference.save_pretrained("base")
    run = experiment(*DPO, WHOLE, "model.max_output_len=None")
    run.check()
    objective, model = run.section("dpo"), run.section("model").model
    model.load_state_dict(policy.state_dict())
    (corpus,) = run._plan().corpora.values()
    nodes = [objective.loss, objective.comparison]
    loss, comparison = Graph(nodes)(corpus.take(range(4)), nodes)
    (loss.total / loss.size).backward()
    return (loss.total / loss.size).item(), comparison.margins.detach(), model, reference, policy


def assert_same_gradients(ours, theirs):
    for name, each in theirs.named_parameters():
        found = ours.get_parameter(name).grad
        torch.testing.assert_close(found, each.grad, rtol=1e-3, atol=1e-4, msg=name)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_loss_and_gradients_follow_the_formula_and_trls_values(kind):
    loss, margins, model, reference, policy = ours_away_from_the_reference(kind)

    def reward(prompt, answer):
        before, now = (their_loss(each, kind, prompt, answer)[0] for each in (reference, policy))
        return 0.1 * (before.detach() - now)

    wanted = torch.stack([reward(x, good) - reward(x, bad) for x, good, bad in TRIPLES])
    (expected := -wanted.sigmoid().log().mean()).backward()
    torch.testing.assert_close(margins, wanted.detach(), rtol=0, atol=1e-4)
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    assert_same_gradients(model, policy)
    if kind == "llama":
        norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()
        found = loss, norm, (margins > 0).float().mean().item(), margins.mean().item()
        trls = TRL_LOSS, TRL_GRADIENT_NORM, TRL_ACCURACY, TRL_MARGIN
        assert found == pytest.approx(trls, abs=2e-4)


def test_trl_itself_agrees():
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    loss, margins, model, reference, policy = ours_away_from_the_reference("llama")
    words = transformers.AutoTokenizer.from_pretrained("base")
    # Given as conversations, TRL would also train the line break that follows the stop token.
    chat = {"add_generation_prompt": True, "tokenize": False}
    rows = [
        {"prompt": words.apply_chat_template([{"role": "user", "content": prompt}], **chat)}
        | {"chosen": chosen, "rejected": rejected}
        for prompt, chosen, rejected in TRIPLES
    ]
    settings = trl.DPOConfig("trl", beta=0.1, use_cpu=True, bf16=False, report_to=[])
    data = datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(
        policy, reference, settings, train_dataset=data, processing_class=words
    )
    expected = trainer.compute_loss(policy.train(), trainer.data_collator([*trainer.train_dataset]))
    expected.backward()
    norm = torch.cat([each.grad.flatten() for each in policy.parameters()]).norm().item()
    accuracy, margin = (
        trainer._metrics["train"][f"rewards/{x}"][0] for x in ("accuracies", "margins")
    )
    theirs = expected.item(), accuracy, margin
    assert (loss, (margins > 0).float().mean(), margins.mean()) == pytest.approx(theirs, abs=1e-4)
    assert_same_gradients(model, policy)
    stored = TRL_LOSS, TRL_ACCURACY, TRL_MARGIN, TRL_GRADIENT_NORM
    assert (*theirs, norm) == pytest.approx(stored, abs=2e-4)


def test_a_tuned_adapter_is_the_reference_even_when_resumed_or_loaded_without_it():
    lay_out_pairs("gpt2", resid_pdrop=0.3, attn_pdrop=0.3)
    experiment('output="tuned"', "adam.lr=0.03").train()
    prompts, chosen, rejected = map(list, zip(*TRIPLES, strict=True))

    def log_odds(run):
        return torch.tensor(run.score(prompts, chosen)) - torch.tensor(run.score(prompts, rejected))

    before = log_odds(Experiment("tuned"))
    start = str(next(Path("tuned").glob("*final*.safetensors"))).removesuffix(".safetensors")
    changes = [*DPO, f'initial_variables="{start}"', "lora.lora_dropout=0.3", "batch_size=2"]
    changes += ["prefer.batches_per_update=2", "max_steps=6"]
    changes += ["model.max_output_len=None", "validation_period=2"]
    experiment(*changes, 'output="whole"').train()
    first, *_, last = logged("train", "whole")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert (first["preference_margin"], first["preference_accuracy"]) == (0, 0)
    assert last["loss"] < 0.6 and last["preference_accuracy"] == 1 and last["preference_margin"] > 0

    experiment(*changes, "max_steps=2").train()
    with pytest.raises(RunnerError, match="it has no reference"):
        other = Experiment("out")
        other.load_variables([start])
        other.evaluate("pairs")
    shutil.rmtree("tuned")
    experiment(*changes).train(resume=True)
    weights = final_weights("out")
    torch.testing.assert_close(weights, final_weights("whole"), rtol=0, atol=0)
    held = [each.numel() for name, each in weights.items() if "reference" in name]
    assert all("lora_" in name for name in weights) and 2 * len(held) == len(weights)

    loaded = Experiment("out")
    now = log_odds(loaded)
    margins = 0.1 * (now - before)
    wanted = {
        "pairs/loss": -margins.sigmoid().log().mean().item(),
        "pairs/accuracy": 1.0,
        "pairs/margin": margins.mean().item(),
        "pairs/likelier": (now > 0).float().mean().item(),
    }
    assert loaded.evaluate("pairs") == pytest.approx(wanted, abs=1e-4)
    assert logged("validation")[-1]["pairs/loss"] == pytest.approx(wanted["pairs/loss"], abs=1e-4)


OWN = """
[pairs]
class=dataset.load
series=["source", "target", "rejected"]
data=["train.src", "train.tgt", "train.src"]

[dpo]
class=trainers.PreferenceObjective
decoder=<decoder>
rejected_id="rejected"

[prefer]
class=trainers.GenericTrainer
objectives=[<dpo>]
optimizer=<adam>

[ranking]
class=runners.PreferenceRunner
objective=<dpo>
output_series="pairs"
choose_by="accuracy"
"""
OWN_DPO = [*DPO, "evaluation=[]", "test_datasets=[]", "max_steps=6", "batch_size=40"]


def own_project():
    project = Project(Path.cwd())
    project.append(OWN)
    return project


def test_our_own_decoder_learns_and_a_second_round_starts_from_the_first():
    project = own_project()
    run = project.experiment(*OWN_DPO, "recompute_activations=True", "decoder.dropout=0.3")
    run.train()
    assert run._plan().assembly.maximise
    first, *_, last = logged("train")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6) and last["loss"] < first["loss"]
    scores = Experiment("out").evaluate("pairs")
    assert scores["pairs/accuracy"] > 0.5 and scores["pairs/margin"] > 0

    # These weights hold the first round's reference, which must not be the second's.
    start = str(next(Path("out").glob("*final*.safetensors"))).removesuffix(".safetensors")
    loading = [f'{part}.load_checkpoint="{start}"' for part in ("decoder", "encoder", "embedded")]
    project.experiment(*OWN_DPO, *loading, 'output="second"', "max_steps=1").train()
    assert logged("train", "second")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.slow
def test_two_workers_that_accumulate_equal_one_large_batch():
    project = own_project()
    changes = [*OWN_DPO, "adam.class=torch.optim.SGD", "adam.lr=0.5", "epochs=2"]
    project.experiment(*changes, "batch_size=160", 'output="whole"').train()
    changes += ["batch_size=80", "prefer.batches_per_update=2"]
    launch = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    flags = [piece for change in changes for piece in ("-s", change)]
    command = [sys.executable, "-m", *launch, "-m", "runner", "train", "exp.ini", *flags]
    subprocess.run(command, check=True, timeout=200)
    torch.testing.assert_close(final_weights("out"), final_weights("whole"), rtol=0, atol=1e-5)
    ours, whole = (logged("validation", each)[-1]["pairs/loss"] for each in ("out", "whole"))
    assert ours == pytest.approx(whole, abs=1e-5) and ours < 0.69


def test_the_check_finds_equal_answers_and_a_misspelt_series():
    ties = [(prompt, chosen, chosen) for prompt, chosen, _ in TRIPLES]
    lay_out_pairs(triples=[TRIPLES[0], ties[1], TRIPLES[2], ties[3]])
    (found,) = [each for each in experiment(*DPO).check() if "the same as" in each.message]
    assert found.severity == "warning" and "in 2 of the 4 pairs" in found.message
    assert "pairs.jsonl:2" in str(found.location)
    lay_out_pairs(triples=ties)
    with pytest.raises(RunnerError, match="in 4 of the 4 pairs"):
        experiment(*DPO).check()
    with pytest.raises(RunnerError, match="chosen answers too"):
        experiment(*DPO, 'dpo.rejected_id="answer"').check()
    with pytest.raises(RunnerError, match=r"<command line>.* reads series 'rejcted'"):
        experiment(*DPO, 'dpo.rejected_id="rejcted"').check()
