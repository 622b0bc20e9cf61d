import math

import pytest
import torch

from runner.compat import tensorflow
from runner.compat import tensorflow as functions

STEP = "[step]\nclass=tf.train.get_or_create_global_step"


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        (
            "piecewise_function\nparam=tf.train.get_global_step\n"
            "values=[0.01, 0.02, 0.0]\nchangepoints=[1, 3]",
            [0.01, 0.02, 0.02, 0.0],
        ),
        (
            f"inverse_sigmoid_decay\nparam=<step>\nrate=2\nmin_value=0.01\nmax_value=0.03\n{STEP}",
            [0.01 + 0.02 * 2 / (2 + math.exp(step / 2)) for step in range(4)],
        ),
    ],
)
def test_functions_of_the_step_are_learning_rates(project, section, expected):
    project.edit("torch.optim.Adam\nlr=5e-3", "tf.train.AdagradOptimizer\nlearning_rate=<rate>")
    project.append(f"[rate]\nclass=functions.{section}")
    project.experiment("max_steps=4", "logging_period=1").train()
    rates = [each["learning_rate"] for each in project.metrics() if "learning_rate" in each]
    assert rates == pytest.approx(expected)


def test_a_late_step_does_not_overflow():
    assert (
        functions.inverse_sigmoid_decay(functions.GlobalStep, 1).schedule.factor(10**6, None) == 0
    )


@pytest.mark.parametrize(
    ("optimizer", "moved"),
    [
        (tensorflow.momentum(0.1, 0.5), 0.2 + 0.3),
        (tensorflow.momentum(0.1, 0.5, use_nesterov=True), 0.3 + 0.35),
        (tensorflow.adagrad(0.1), 0.2 / 4.1**0.5 + 0.2 / 8.1**0.5),
        (tensorflow.rms_prop(0.1), 0.2 / 0.4**0.5 + 0.2 / 0.76**0.5),
    ],
)
def test_two_updates_with_a_gradient_of_two(optimizer, moved):
    weight = torch.zeros(1)
    weight.grad, made = torch.tensor([2.0]), optimizer([weight])
    made.step()
    made.step()
    assert float(weight) == pytest.approx(-moved, rel=1e-4)


@pytest.mark.parametrize(
    ("initializer", "mean", "deviation"),
    [
        (tensorflow.ones_initializer, 1, 0),
        (tensorflow.zeros_initializer(), 0, 0),
        (tensorflow.constant_initializer(3), 3, 0),
        (tensorflow.random_uniform_initializer, 0.5, 12**-0.5),
        (tensorflow.truncated_normal_initializer(5, 0.5, seed=1), 5, 0.44),
        (tensorflow.xavier_initializer(), 0, 0.1),
        (tensorflow.xavier_initializer(uniform=False), 0, 0.1),
        (tensorflow.orthogonal_initializer(2), 0, 0.2),
    ],
)
def test_initializers_bare_or_called(initializer, mean, deviation):
    initializer(weight := torch.full((100, 100), 9.0))
    assert [float(weight.mean()), float(weight.std())] == pytest.approx([mean, deviation], abs=0.01)


def test_initializers_in_an_ini(project):
    project.append("[half]\nclass=tf.initializers.constant\nvalue=0.5")
    pairs = '[("final_norm.bias", tf.ones_initializer), ("final_norm.weight", <half>)]'
    project.experiment(f"encoder.initializers={pairs}", "adam.lr=0.0", "max_steps=1").train()
    weights = project.weights()
    assert weights["encoder.final_norm.bias"].unique().tolist() == [1]
    assert weights["encoder.final_norm.weight"].unique().tolist() == [0.5]


def test_a_wrapper_of_a_program_is_refused_with_its_replacement(project):
    (found,) = project.diagnostics('evaluation=[("target", evaluators.beer.BeerWrapper)]')
    assert "evaluators.ChrF3" in found.hint
