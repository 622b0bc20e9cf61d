"""Training does what the INI says and keeps the right weights, even if a resume changes the INI."""

import copy
import json

import pytest
import torch
from torch import nn

from runner import Experiment, evaluators
from runner.arguments import Deferred
from runner.dataset import Dataset
from runner.decoders import Classifier
from runner.encoders import EmbeddedSequence, SequenceAveragePooling, SequenceModule
from runner.errors import RunnerError
from runner.report._run import Run
from runner.run_folder.weights import Weights
from runner.runners import GreedyRunner
from runner.trainers import CrossEntropyTrainer
from runner.training.checkpoint import BestCheckpoints
from runner.vocabulary import Vocabulary
from tests.support import distance

SHORT = "val_dataset=None", "test_datasets=[]", "encoder.dropout=0.0"


def errors(project, *changes):
    return [each.message for each in project.diagnostics(*changes) if each.severity == "error"]


def saved_state(project, step):
    return torch.load(project.folder / f"out/checkpoints/step-{step}.pt")["state"]["updaters"][0]


def moments(state):
    groups = zip(state["parameter_names"], state["optimizer"]["param_groups"], strict=True)
    return {
        name: state["optimizer"]["state"][number]["exp_avg"]
        for names, group in groups
        for name, number in zip(names, group["params"], strict=True)
    }


def classify(folder, module=None, name="layer", data=None, main=None, **options):
    """An experiment that tells `a` from `b`, through `module`."""
    torch.manual_seed(0)
    words = EmbeddedSequence(Vocabulary(["a", "b"]), "x", 4)
    layer = SequenceModule(module or nn.Linear(4, 4), words)
    pooled = SequenceAveragePooling(layer)
    classifier = Classifier([pooled], Vocabulary(["a", "b"]), "y", layers=[])
    layer.configure(name)
    classifier.configure("top")
    options.setdefault("optimizer", Deferred(torch.optim.SGD, lr=0.5))
    series = {"x": [["a"], ["b"]] * 4, "y": [["a"], ["b"]] * 4}
    settings = {
        "output": str(folder),
        "train_dataset": Dataset("train", data or series),
        "trainer": CrossEntropyTrainer([classifier]).configure(**options),
        "runners": [GreedyRunner("y", classifier)],
        "max_steps": 2,
        "batch_size": 8,
        "precision": "float32",
    }
    return Experiment({"main": settings | (main or {})}, quiet=True)


def change_of(experiment):
    experiment.check()
    graph = experiment._built().graph
    before = copy.deepcopy(Weights.of(graph).tensors)
    experiment.train()
    return {name: value - before[name] for name, value in Weights.of(graph).tensors.items()}


def test_leftover_batches_make_a_last_update(tmp_path):
    # Each batch is the whole dataset, so any number of them gives the same update.
    plain = change_of(classify(tmp_path / "plain"))
    main = {"max_steps": 5}
    accumulated = change_of(classify(tmp_path / "more", main=main, batches_per_update=3))
    assert distance(plain, accumulated) < 1e-6


def test_a_part_with_bias_in_its_name_is_penalised_but_a_bias_is_not(tmp_path):
    options = {"name": "debiased", "main": {"max_steps": 1}}
    layer = nn.Linear(4, 4)
    plain = change_of(classify(tmp_path / "a", copy.deepcopy(layer), **options))
    penalised = change_of(classify(tmp_path / "b", copy.deepcopy(layer), l2_weight=0.1, **options))
    weight, bias = "debiased.module.weight", "debiased.module.bias"
    torch.testing.assert_close(penalised[weight] - plain[weight], -0.5 * 2 * 0.1 * layer.weight)
    assert penalised[bias].equal(plain[bias])


class Normed(nn.Module):
    def __init__(self, affine):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4, affine=affine)

    def forward(self, states):
        return self.norm(self.linear(states).transpose(1, 2)).transpose(1, 2)


@pytest.mark.parametrize(
    ("affine", "options", "moves"),
    [
        (True, {"freeze": ["layer"]}, False),
        (False, {"freeze": ["layer"]}, False),
        (True, {"var_scopes": ["top"]}, False),
        (True, {"freeze": ["layer.*.linear.*"]}, True),
    ],
)
def test_frozen_batch_norm_keeps_its_statistics(tmp_path, affine, options, moves):
    change = change_of(classify(tmp_path, Normed(affine), **options))
    assert bool(change["layer.module.norm.running_mean"].any()) == moves


class BadGradient(nn.Linear):
    """From its call number `start` on, the output is finite and the gradient is not."""

    def __init__(self, start):
        super().__init__(4, 4)
        self.calls_left = start

    def forward(self, states):
        outputs = super().forward(states)
        if outputs.requires_grad:
            self.calls_left -= 1
            if self.calls_left < 0:
                outputs.register_hook(lambda gradient: gradient * torch.nan)
        return outputs


@pytest.mark.parametrize(
    ("start", "steps", "message"),
    [(0, 3, "is not finite on"), (1, 3, "overflowed in float16"), (5, 99, "not finite at step")],
)
def test_float16_stops_when_gradients_never_become_finite(tmp_path, start, steps, message):
    main = {"precision": "float16", "max_steps": steps}
    with pytest.raises(RunnerError, match=message):
        classify(tmp_path, BadGradient(start), main=main).train()


@pytest.mark.parametrize(
    "change", ['trainer.freeze=["embedded"]', 'trainer.learning_rates=[("encoder", 1e-3)]']
)
def test_optimizer_state_follows_the_parameters_names(project, change):
    project.experiment(*SHORT, "max_steps=2").train()
    before = moments(saved_state(project, 2))
    # With this beta, the first moments stay as they were.
    changes = change, "max_steps=3", "adam.betas=(0.9999999999, 0.999)"
    project.experiment(*SHORT, *changes).train(resume=True, allow_changes=True)
    after = moments(saved_state(project, 3))
    assert ("freeze" in change) == (len(after) < len(before))
    assert distance(after, {name: before[name] for name in after}) < 1e-6


@pytest.mark.parametrize("change", ["adam.class=torch.optim.Adamax", "adam.amsgrad=True"])
def test_another_optimizer_starts_afresh(project, change):
    project.experiment(*SHORT, "max_steps=2").train()
    project.experiment(*SHORT, "max_steps=3", change).train(resume=True, allow_changes=True)
    assert {int(x["step"]) for x in saved_state(project, 3)["optimizer"]["state"].values()} == {1}
    assert any("starts afresh" in line for line in project.lines("out/experiment.log"))


def test_a_score_that_never_moved_keeps_the_latest_weights():
    best = BestCheckpoints(1, maximise=True)
    kept = [best.offer(score, step) is not None for step, score in enumerate([0, 0, 0, 5, 5, 0])]
    assert kept == [True, True, True, True, False, False]
    assert (best.best, best.since_best) == ((5, 3), 2)


@pytest.mark.parametrize("what", ["data", "definition"])
def test_an_old_best_score_does_not_outlive_its_meaning(tmp_path, monkeypatch, what):
    def experiment(labels, steps):
        series = {"x": [["a"], ["b"]] * 4, "y": labels * 4}
        main = {
            "val_dataset": Dataset("val", series | {"y": [*series["y"][:-1], series["y"][0]]}),
            "evaluation": [("y", evaluators.Accuracy)],
            "validation_period": 10,
            "max_steps": steps,
        }
        return classify(tmp_path, data=series, main=main)

    straight, swapped = [["a"], ["b"]], [["b"], ["a"]]
    with monkeypatch.context() as patch:
        if what == "definition":
            patch.setattr(type(evaluators.Accuracy), "definition", 1)
            patch.setattr(type(evaluators.Accuracy), "__call__", lambda _, x, y: 1 + (x == y))
        experiment(straight, 10).train()
    labels = swapped if what == "data" else straight
    resumed = experiment(labels, 30)
    resumed.train(resume=True, allow_changes=what == "data")
    assert resumed.predict(["a", "b"]) == [label for (label,) in labels]
    run = Run(tmp_path)
    assert dict(run.validations)[10] == (1 / 8 if what == "data" else 7 / 8)
    assert run.best == (20 if what == "data" else 30, 7 / 8)
    assert "rescore" not in json.loads((tmp_path / "run.json").read_text())


def test_other_validation_data_reopens_a_run_that_the_old_data_ended(tmp_path):
    def experiment(labels):
        series = {"x": [["a"], ["b"]] * 4, "y": labels * 4}
        main = {
            "val_dataset": Dataset("val", series),
            "evaluation": [("y", evaluators.Accuracy)],
            "validation_period": 10,
            "max_steps": 100,
            "patience": 2,
        }
        return classify(tmp_path, data=series, main=main)

    experiment([["a"], ["b"]]).train()
    resumed = experiment([["b"], ["a"]])
    resumed.train(resume=True, allow_changes=True)
    assert resumed.predict(["a", "b"]) == ["b", "a"]


def test_equal_weights_give_equal_bytes(tmp_path):
    weights = Weights({"b": torch.ones(3), "ä": torch.zeros(2, 2)}, {"part": "print"})
    for number in range(12):
        weights.write(tmp_path / str(number))
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
    assert distance(Weights.read(tmp_path / "0").tensors, weights.tensors) == 0


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("schedules.CosineDecay\ntotal_steps=5", "the learning rate is 0 for 75%"),
        ("schedules.LinearDecay\ntotal_steps=19", None),
        ("torch.optim.lr_scheduler.CosineAnnealingLR\nT_max=20", None),
        ('torch.optim.lr_scheduler.ReduceLROnPlateau\nmode="min"', "is better when higher"),
        ('torch.optim.lr_scheduler.ReduceLROnPlateau\nmode="max"', None),
    ],
)
def test_a_schedule_that_works_against_the_run_is_an_error(project, schedule, message):
    project.append(f"[schedule]\nclass={schedule}")
    found = errors(project, "trainer.schedule=<schedule>", "max_steps=20")
    assert [message in each for each in found] == ([True] if message else [])


@pytest.mark.parametrize("unit", ["epoch", "update"])
def test_a_scheduler_of_torchs_that_ends_early_is_an_error(project, unit):
    project.append("[schedule]\nclass=torch.optim.lr_scheduler.PolynomialLR\ntotal_iters=2")
    changes = "trainer.schedule=<schedule>", f'trainer.schedule_unit="{unit}"'
    (found,) = errors(project, *changes, "max_steps=None", "epochs=10")
    assert "the learning rate is 0 for" in found and f"{unit}s" in found


def test_self_critical_training_that_never_explores_is_an_error(project):
    project.edit("CrossEntropyTrainer\ndecoders=[<decoder>]", "GenericTrainer\nobjectives=[<own>]")
    project.append("[own]\nclass=trainers.SelfCriticalObjective\ndecoder=<decoder>")
    reward = "own.reward_function=trainers.sentence_bleu"
    assert ["cannot raise the reward" in each for each in errors(project, reward)] == [True]
    assert errors(project, reward, "own.sampled=True") == []


@pytest.mark.parametrize(
    ("evaluator", "references", "message"),
    [
        ("SacreBLEU", ["a b", "c", "d e f"] * 6 + ["a", "b"], "references themselves score 0"),
        ("Accuracy", ["a"] * 20, "'a' is the only class"),
        ("BIOF1Score", ["O O", "O"] * 10, "'O' is the only class"),
    ],
)
def test_a_main_metric_that_cannot_tell_outputs_apart_is_found(
    project, evaluator, references, message
):
    project.write("val.tgt", references)
    found = project.diagnostics(f'evaluation=[("target", evaluators.{evaluator})]')
    assert [each.severity for each in found if message in each.message] == ["warning"]
