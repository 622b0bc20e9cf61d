"""Habits of ordinary projects, which must give what they give in plain torch."""

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn import metrics
from torch.utils import data

from runner import Experiment
from runner.cli import main
from runner.dataset import Loading
from runner.errors import RunnerError
from runner.evaluators._foreign import adapted
from runner.export import export
from runner.training import averaging
from tests.own_code import project
from tests.own_code.test_loaders import READY
from tests.support import distance

LINEAR = "network.class=torch.nn.Linear", "network.in_features=4"
UNSCORED = "evaluation=[]", "runner.argmax=False", "epochs=1"
GRIDS = "points.class=project.transposed", *LINEAR, "network.out_features=4", *UNSCORED


@pytest.mark.parametrize("loader", [(), READY])
def test_a_loss_that_squeezes_by_itself_gets_the_targets_as_they_are(port, loader):
    loss = "model.loss=project.squared_error"
    port(*LINEAR, "network.out_features=1", loss, *UNSCORED, *loader).train()
    x, y = data.default_collate(list(project.Points(seed=1)))
    expected = project.squared_error(Experiment.load("out").section("network")(x), y)
    assert port.records("validation")[-1]["y/loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_targets_in_another_order_of_axes_are_never_reshaped(port):
    assert "outputs have shape" in port.messages(*GRIDS, "model.loss=torch.nn.MSELoss")[0]
    port(*GRIDS, "model.loss=project.transposing_error").train()
    x, y = project.transposed(1).tensors
    expected = project.transposing_error(Experiment.load("out").section("network")(x), y)
    assert port.records("validation")[-1]["y/loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_targets_in_loss_inputs_keep_their_type(port):
    changes = "points.class=project.flags", "network.class=project.Shaped", 'network.kind="tuple"'
    changes += "model.loss=torch.nn.BCEWithLogitsLoss", 'model.loss_inputs=[1, "y"]'
    port(*changes, *UNSCORED).train()
    x, y = project.flags(1).tensors
    expected = torch.nn.BCEWithLogitsLoss()(Experiment.load("out").section("network")(x)[1], y)
    assert port.records("validation")[-1]["y/loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_an_error_in_a_worker_names_its_place_without_a_traceback(port):
    with pytest.raises(
        RunnerError, match=r"cat.png \(in a worker, at .*project.py:\d+\)"
    ) as caught:
        port("points.class=project.Damaged", "train.workers=1").train()
    assert "Traceback" not in str(caught.value)


def test_a_loader_with_its_own_iter_is_iterated_and_resumes(port):
    common = *READY, "loader.class=project.Flipping", "checkpoint_period=3", "save_n_best=1"
    port(*common, 'output="whole"').train()
    port(*port.crashing(11, *common, "hooks=[<crash>]")).train(resume=True)
    assert port.records("validation")[-1]["y/Accuracy"] < 0.2
    torch.testing.assert_close(port.weights(), port.weights("whole"), atol=0, rtol=0)


@pytest.mark.parametrize("in_order", [False, True])
def test_a_distributed_sampler_loses_no_example(in_order):
    points, drawn = project.Points(63), []
    for rank in range(2):
        loader = data.DataLoader(points, 8, sampler=data.DistributedSampler(points, 2, rank))
        tasks = Loading(loader, ["x", "y"]).tasks((1, 0), in_order)
        drawn.append([index for task in tasks for index in task.indices])
    assert drawn[0] == drawn[1] and sorted(drawn[0]) == list(range(63))
    assert (drawn[0] == list(range(63))) == in_order


def test_a_hook_can_thaw_only_what_it_has_frozen(port):
    hook = "hooks=[<thaw>]", "thaw.class=project.Thaw"
    assert "built frozen" in port.messages(*hook, "network.class=project.frozen_network")[0]
    for name, epochs in ("one", 1), ("two", 2):
        port(*hook, "thaw.freezes=True", f"epochs={epochs}", f'output="{name}"').train()
    one, two = (port.weights(name)["model.module.0.weight"] for name in ("one", "two"))
    assert not torch.equal(one, two)


def test_the_average_of_16_bit_weights_keeps_moving(monkeypatch):
    weights = {"weight": torch.ones(1, dtype=torch.bfloat16)}
    monkeypatch.setattr(averaging.Weights, "of", lambda _: SimpleNamespace(tensors=weights))
    average = averaging.MovingAverage(SimpleNamespace(weights=lambda: weights), 0.999)
    values = [1.0] * 1000 + [2.0] * 1000
    for value in values:
        weights["weight"].fill_(value)
        average.update()
    expected = np.average(values, weights=0.999 ** np.arange(2000)[::-1])
    with average.applied():
        assert weights["weight"].item() == pytest.approx(expected, abs=0.01)
    assert weights["weight"].item() == 2


def test_a_partial_of_an_error_is_better_when_lower():
    evaluator = adapted(partial(metrics.mean_pinball_loss, alpha=0.9))
    assert evaluator.higher_is_better is False
    assert evaluator([1.0], [3.0]) == pytest.approx(1.8)


@pytest.mark.parametrize(("size", "classes"), [(1, 1), (16, 1), (16, 3)])
def test_a_module_that_squeezes_trains_and_goes_to_onnx_with_a_free_batch(port, size, classes):
    changes = "network.class=project.Squeezing", f"network.classes={classes}"
    changes += ("model.loss=torch.nn.BCEWithLogitsLoss",) if classes == 1 else ("others.count=33",)
    changes += "points.count=33", "validation.dataset=<second>", f"second.batch_size={size}"
    changes += "second.class=torch.utils.data.DataLoader", "second.dataset=<others>"
    port(*changes, "epochs=1").train()
    export("out", "model.onnx")
    x = torch.randn(5, 4)
    (scores,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x.numpy()})
    expected = Experiment.load("out").section("network")(x)
    torch.testing.assert_close(torch.from_numpy(scores), expected)


def initialised(file, lines, target):
    Path(file).write_text("\n".join(lines))
    assert main(["init", file, "--target", target, "--output", "made.ini"]) == 0
    changes = 'output="out"', "max_steps=2"
    Experiment("made.ini", True, config_changes=changes, quiet=True).train()
    export("out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    return session, json.loads(session.get_modelmeta().custom_metadata_map["runner"])


def test_an_onnx_file_of_a_table_says_which_id_each_category_has(port):
    rows = [f"{n % 50 + 0.5},{'ABC'[n % 3]},{n % 50 + n % 3 * 40.5}" for n in range(150)]
    session, record = initialised("table.csv", ["age,city,y", *rows], "y")
    city = next(each for each in record["inputs"] if each["series"] == "city")
    ids = np.array([city["ids"]["C"], city["other_id"]])
    (found,) = session.run(None, {"age": np.float32([3, 40]), "city": ids})
    expected = Experiment.load("out").predict({"age": ["3", "40"], "city": ["C", "Z"]})
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.slow
def test_a_bidirectional_tagger_goes_to_onnx(port):
    words = ["Ann B-PER", "sees O", "a O", "Bob B-PER", "dog O"]
    lines = [x for n in range(150) for x in [*(words[n // 3**k % 5] for k in range(2 + n % 5)), ""]]
    session, record = initialised("tags.conll", lines, "2")
    ids = {each.name: np.full((7, 23), 3) for each in session.get_inputs()}
    assert session.run(None, ids)[0].shape == (7, 23, len(record["labels"]))


@pytest.mark.parametrize("score", ["evaluators.Accuracy", "sklearn.metrics.accuracy_score"])
def test_a_tagger_has_its_classes_last_and_ignores_minus_100(port, score):
    changes = "points.class=project.tagged", "network.class=project.Tagger", "model.loss=None"
    changes += 'model.inputs={"x": "x", "labels": "y"}', f'evaluation=[("y", {score})]'
    port(*changes, "adam.lr=0.3").train()
    assert list(port.records("validation")[-1].values())[-1] == 1
    assert Experiment.load("out").predict([[0, 1, 2, 0, 1]]) == [[1, 2, 0, 1, 2]]


MEDDLING = "hooks=[<hook>]", "hook.class=project.Meddling", "hook.network=<network>"


def test_a_hooks_rate_is_resumed_and_its_evaluation_mode_is_undone(port):
    port(*MEDDLING, "max_steps=7", 'output="whole"').train()
    for steps in 4, 7:
        port(*MEDDLING, f"max_steps={steps}").train(resume=True)
    assert distance(port.weights(), port.weights("whole")) == 0
    assert [each["learning_rate"] for each in port.records()] == [0.05] * 2 + [0.025] * 5


def test_a_late_thaw_is_an_error(port):
    changes = *LINEAR, "network.out_features=2", 'trainer.freeze=["*.bias"]', "hook.thaws=True"
    with pytest.raises(RunnerError, match=r"a hook has thawed 'model\.module\.bias'"):
        port(*MEDDLING, *changes).train()
