"""int8 on a model of the user's own layers."""

import numpy as np
import pytest
import torch

from runner import Experiment
from runner.errors import RunnerError
from runner.nn._cpu import int8_levels

pytestmark = pytest.mark.skipif(int8_levels() is None, reason="this CPU has no int8")
INPUTS = np.random.default_rng(0).normal(size=(20, 6)).astype(np.float32)
INI = """
[main]
output="out"
train_dataset=<train>
trainer=<trainer>
runners=[<runner>]
max_steps=1
precision="float32"
device="cpu"

[train]
class=dataset.load
series=["x", "y"]
data=[("x.npy", readers.single_tensor), ("x.npy", readers.single_tensor)]

[layer]
{layer}

[loss]
class=torch.nn.MSELoss

[decoder]
class=decoders.ModuleDecoder
module=<layer>
inputs=["x"]
data_id="y"
loss=<loss>

[trainer]
class=trainers.CrossEntropyTrainer
decoders=[<decoder>]

[runner]
class=runners.ModuleRunner
decoder=<decoder>
output_series="y"
"""


def train(project, layer):
    np.save("x.npy", INPUTS)
    project.ini.write_text(INI.format(layer=layer))
    project.experiment().train()


def test_a_plain_linear_layer_is_rounded_and_its_weights_stay(project):
    train(project, "class=torch.nn.Linear\nin_features=6\nout_features=6")
    experiment = Experiment.load("out", int8=True)
    found = np.array(experiment.predict(list(INPUTS)))
    layer, stored = experiment.section("layer"), project.weights()
    exact = layer(torch.from_numpy(INPUTS)).detach().numpy()
    assert 1e-4 < np.abs(found - exact).max() < 0.05
    assert torch.equal(layer.weight, stored["decoder.module.weight"])


def test_a_model_without_linear_layers_is_refused(project):
    train(project, "class=torch.nn.LayerNorm\nnormalized_shape=6")
    with pytest.raises(RunnerError, match="this model has none"):
        Experiment.load("out", int8=True)
