"""Tests that use `timm` need the `vision` extra. None downloads anything."""

import numpy as np
import pytest
import torch

from runner import Experiment
from runner.decoders import Classifier
from runner.encoders import ImageNet
from runner.encoders._imagenet import SLIM_NETWORKS, _Images
from runner.errors import SettingError
from runner.feeding import ExampleError
from runner.graph import Graph
from runner.runners import GreedyRunner
from tests.support import VOCABULARY, accuracy_after_training, compute

IMAGE = np.random.default_rng(0).integers(0, 256, (32, 32, 3)).astype(np.float32)
READINGS = {"0-255": IMAGE, "0-1": IMAGE / 255, "vgg": IMAGE - [123.68, 116.779, 103.939]}


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


def small(name="test_resnet", **options):
    return ImageNet("x", name, **{"pretrained": False, "image_size": 32} | options)


@pytest.mark.parametrize("pixels", READINGS)
def test_each_reading_gives_the_same_and_is_told_from_the_others(pixels):
    field = _Images("x", IMAGE.shape, pixels=pixels)
    found = field.collate(field.encode([READINGS[pixels]]))
    torch.testing.assert_close(found[0], torch.tensor(IMAGE / 255))
    for other in READINGS.keys() - {pixels}:
        with pytest.raises(ExampleError, match="do not fit pixels"):
            field.encode([READINGS[other]])


def test_an_unknown_end_point_is_refused():
    with pytest.raises(SettingError, match="no counterpart"):
        ImageNet("x", "vgg_16", spatial_layer="vgg_16/conv5/conv5_4")


@pytest.mark.parametrize("old", SLIM_NETWORKS)
def test_every_end_point_is_a_module(timm, old):
    slim = SLIM_NETWORKS[old]
    with torch.device("meta"):
        if old == "alexnet_v2":
            network = pytest.importorskip("torchvision.models").alexnet()
        else:
            network = timm.create_model(slim.successor)
    modules = dict(network.named_modules())
    assert {slim.last_map, *slim.layers.values()} <= modules.keys()
    for name, path in slim.layers.items():
        if path.startswith("features"):
            assert type(modules[path]).__name__ == ("MaxPool2d" if "pool" in name else "ReLU")


def test_it_gives_what_timm_does(timm):
    torch.manual_seed(0)
    network = timm.create_model("test_resnet").eval()
    torch.manual_seed(0)
    encoder = small(encoded_layer="fc")
    mean, deviation = (np.float32(network.pretrained_cfg[key]) for key in ("mean", "std"))
    inputs = torch.tensor((IMAGE / 255 - mean) / deviation).permute(2, 0, 1)[None]
    (grid,) = compute([encoder], {"x": [IMAGE]})
    torch.testing.assert_close(grid.values, network.forward_features(inputs).permute(0, 2, 3, 1))
    torch.testing.assert_close(grid.output, network(inputs))


def test_alexnet_gives_its_last_map(timm):
    assert small("alexnet", image_size=64).size == 256


@pytest.mark.parametrize("layer", [None, "layer2"])
def test_frozen_it_never_changes(timm, layer):
    encoder = small(spatial_layer=layer)
    images, copy = torch.rand(4, 32, 32, 3), Graph([encoder]).replica().parts[0]
    output = encoder.train()(images).output
    assert not output.requires_grad
    torch.testing.assert_close(output, copy.eval()(images).output)
    torch.testing.assert_close(encoder.state_dict(), copy.state_dict())


def test_tuned_it_learns_even_with_a_last_batch_of_one(timm):
    def task(count):
        images = [np.roll(IMAGE, index, 0) * [index % 2, 1, 1] for index in range(count)]
        return {"x": images, "target": [["ab"[index % 2]] for index in range(count)]}

    decoder = Classifier([small(trainable=True)], VOCABULARY, "target", [], dropout=0.0)
    runner = GreedyRunner("target", decoder)
    assert accuracy_after_training(decoder, runner, task(65), task(10), 45) == 1


def test_a_run_folder_loads_without_a_download(timm, tmp_path, monkeypatch):
    asked, create = [], timm.create_model

    def create_model(name, pretrained, **options):
        asked.append(pretrained)
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", create_model)
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.stack([IMAGE, IMAGE[::-1]]))
    (tmp_path / "y.txt").write_text("a\nb\n")
    (tmp_path / "exp.ini").write_text(INI)
    experiment = Experiment("exp.ini", quiet=True)
    experiment.train()
    assert Experiment("out", quiet=True).evaluate() == experiment.evaluate()
    assert asked == [True, False]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: small("resnet51"), "timm has no model"),
        (lambda: small(spatial_layer="layer9"), "no layer 'layer9'"),
        (lambda: small(spatial_layer="fc"), "not a map"),
        (lambda: small("vit_tiny_patch16_224"), "cannot read images of 32 by 32"),
        (lambda: small().configure(load_checkpoint="vgg_16.ckpt"), "TensorFlow checkpoints"),
    ],
)
def test_refusals(timm, make, message):
    with pytest.raises(SettingError, match=message):
        make()


INI = """\
[main]
output="out"
train_dataset=<data>
val_dataset=<data>
trainer=<trainer>
runners=[<greedy>]
batch_size=2
epochs=1

[data]
class=dataset.load
series=["x", "y"]
data=[("x.npy", readers.numpy_reader.single_tensor), "y.txt"]

[labels]
class=vocabulary.from_dataset
datasets=[<data>]
series_ids=["y"]

[image]
class=encoders.imagenet_encoder.ImageNet
data_id="x"
network_type="test_resnet"
image_size=32

[classifier]
class=decoders.Classifier
encoders=[<image>]
vocabulary=<labels>
data_id="y"
layers=[]

[trainer]
class=trainers.CrossEntropyTrainer
decoders=[<classifier>]

[greedy]
class=runners.GreedyRunner
decoder=<classifier>
output_series="y"
"""
