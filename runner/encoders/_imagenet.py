"""Pretrained image networks from timm, also under the names that TF-Slim gave them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from runner.arguments import PositiveInt, common_options
from runner.encoders._inputs import whole_grid
from runner.errors import Setting, SettingError, did_you_mean, require
from runner.feeding import Array, ExampleError, Field
from runner.graph import Grid, Initializer, Part, SpatialPart, VectorPart
from runner.storage import write_text

Pixels = Literal["0-255", "0-1", "vgg"]

# The input that a network expects if it does not say so itself, as torchvision's AlexNet does not.
_DEFAULT_RECIPE = {
    "input_size": (3, 224, 224),
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}

# The file in which a run folder keeps the network's name. The weights are in the checkpoints.
_NAME_FILE = "network_type.txt"
# For each kind of pixels, the offset to add and the divisor that bring it to the range 0 to 1.
_RANGES = {
    "0-255": ((0.0, 0.0, 0.0), 255),
    "0-1": ((0.0, 0.0, 0.0), 1),
    "vgg": ((123.68, 116.779, 103.939), 255),
}


class ImageNet(SpatialPart, VectorPart):
    """A pretrained network from timm, which gives a map and a vector. It needs the `vision` extra.

    Args:
        data_id: The series of RGB images [height, width, 3].
        network_type: A timm model's name, such as "resnet50", or one of the old TF-Slim names.
        slim_models_path: No longer needed.
        spatial_layer: The path of the module that gives the map; by default, the last stage.
        encoded_layer: The one that gives the vector, which is otherwise the map's mean.
        trainable: Whether to tune it. Frozen, it has no dropout and keeps its norms' statistics.
        pretrained: Whether to download its weights, or start from random ones.
        image_size: The side of the images; by default, that on which the network was trained.
        pixels: What the reader gives: "0-255", "0-1", or "vgg" for 0-255 less the mean colour.
            The default is "0-255", but "vgg" and "0-1" with the old names of VGG and ResNet.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        data_id: str,
        network_type: str,
        slim_models_path: str | None = None,
        spatial_layer: str | None = None,
        encoded_layer: str | None = None,
        trainable: bool = False,
        pretrained: bool = True,
        image_size: PositiveInt | None = None,
        pixels: Pixels | None = None,
    ) -> None:
        if from_run := (saved := Path(network_type, _NAME_FILE)).is_file():
            network_type = saved.read_text("utf-8").strip()
        name, named = network_type, {"spatial_layer": spatial_layer, "encoded_layer": encoded_layer}
        layers = {argument: layer for argument, layer in named.items() if layer is not None}
        if slim := SLIM_NETWORKS.get(network_type):
            layers = {"spatial_layer": slim.last_map} | {
                argument: _slim_layer_path(network_type, slim, layer, argument)
                for argument, layer in layers.items()
            }
            name, pixels = slim.successor, pixels or slim.pixels
            image_size = image_size or slim.image_size
        backbone = Backbone(name, pretrained and not from_run, layers)
        channels, height, width = backbone.recipe["input_size"]
        shape = (image_size or height, image_size or width, channels)
        super().__init__(images=_Images(data_id, shape, pixels=pixels or "0-255"))
        self.data_id, self.network_type, self.trainable = data_id, network_type, trainable
        self.needs_weights = from_run and pretrained
        self.backbone = backbone.requires_grad_(trainable).eval()
        self.register_buffer("mean", torch.tensor(backbone.recipe["mean"]))
        self.register_buffer("deviation", torch.tensor(backbone.recipe["std"]))
        self.size, self.output_size = self._widths(shape)
        self.size_source = Setting(self, "spatial_layer" if spatial_layer else "network_type")
        if slim_models_path is not None:
            self.warn(
                f"this has no effect: the network is '{name}', not Slim's", "slim_models_path"
            )

    @common_options
    def configure(
        self,
        name: str = "",
        reuse: Part | None = None,
        initializers: list[tuple[str, Initializer]] | None = None,
        load_checkpoint: str | None = None,
        save_checkpoint: str | None = None,
    ) -> None:
        is_ours = Path(f"{load_checkpoint}.safetensors").is_file()
        if load_checkpoint and load_checkpoint.endswith(".ckpt") and not is_ours:
            hint = "remove load_checkpoint: timm's pretrained weights take their place"
            raise SettingError(
                "TensorFlow checkpoints cannot be read", "load_checkpoint", hint=hint
            )
        super().configure(name, reuse, initializers, load_checkpoint, save_checkpoint)

    def _widths(self, shape: tuple[int, int, int]) -> tuple[int, int]:
        """Run a blank image through the network, to find the widths of the map and the vector."""
        try:
            with torch.no_grad():
                values = self.backbone(torch.zeros(1, *shape).permute(0, 3, 1, 2))
        except (AssertionError, RuntimeError, ValueError) as error:
            message = f"the network cannot read images of {shape[0]} by {shape[1]}: {error}"
            raise SettingError(message, "image_size") from error
        if values[0].ndim != 4:
            message = f"the layer gives shape {list(values[0].shape[1:])}, which is not a map"
            hint = "name a convolutional layer, or leave out spatial_layer and encoded_layer"
            raise SettingError(message, "spatial_layer", hint=hint)
        return values[0].shape[-1], values[-1].shape[-1]

    def tolerates_rounding(self, field: Field) -> bool:
        return True  # Pixels have 8 bits, which a 16-bit type keeps.

    def forward(self, images: Tensor) -> Grid:
        # A batch of one image may leave batch norm a single value, so use the running statistics.
        self.backbone.train(self.training and self.trainable and len(images) > 1)
        values = self.backbone(((images - self.mean) / self.deviation).permute(0, 3, 1, 2))
        output = values[-1].reshape(len(images), -1, self.output_size).mean(dim=1)
        return whole_grid(values[0], output)

    def save_assets(self, folder: Path) -> str:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / _NAME_FILE, f"{self.network_type}\n")
        return "network_type"


@dataclass(frozen=True)
class _Images(Array):
    """RGB images, collated to values from 0 to 1."""

    pixels: Pixels = "0-255"

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        images = super().encode(examples)
        offset, divisor = _RANGES[self.pixels]
        for index, image in enumerate(images):
            low, high = image.min(), image.max()
            scaled = (image + np.array(offset, np.float32)) / divisor
            is_divided_twice = divisor > 1 and 0 <= low <= high <= 1 and (image % 1).any()
            if is_divided_twice or scaled.min() < -0.01 or scaled.max() > 1.01:
                raise ExampleError(
                    f'values from {low:g} to {high:g} do not fit pixels="{self.pixels}"',
                    index,
                    hint='set the encoder\'s pixels to what the reader gives: "0-255", '
                    '"0-1" with zero_one_normalization, or "vgg" with vgg_normalization',
                )
        return images

    def collate(self, encoded: list[np.ndarray]) -> Tensor:
        offset, divisor = _RANGES[self.pixels]
        return (super().collate(encoded) + torch.tensor(offset)) / divisor


class Backbone(nn.Module):
    """A network that returns the outputs of chosen layers, by default only its last map.

    Maps are returned as [batch, height, width, size].

    Args:
        layers: The module paths given for "spatial_layer" and "encoded_layer", if any.
    """

    def __init__(self, name: str, pretrained: bool, layers: Mapping[str, str]) -> None:
        super().__init__()
        if name == "alexnet":
            layers = {"spatial_layer": "features", **layers}
        options = {} if layers else {"features_only": True, "out_indices": (-1,)}
        network = _create_network(name, pretrained, options)
        self.recipe = getattr(network, "pretrained_cfg", _DEFAULT_RECIPE)
        self.channels_last = getattr(network, "output_fmt", None) == "NHWC"
        self.paths: list[str] = []
        if layers:
            self.paths = [_module_path(network, "spatial_layer", layers)]
            if "encoded_layer" in layers:
                self.paths.append(_module_path(network, "encoded_layer", layers))
            network = _extractor(network, self.paths, next(iter(layers)))
        self.network = network

    def forward(self, images: Tensor) -> list[Tensor]:
        found = self.network(images)
        values = [found[path] for path in self.paths] if self.paths else found[-1:]
        if self.channels_last:
            return values
        return [each.permute(0, 2, 3, 1) if each.ndim == 4 else each for each in values]


def _create_network(name: str, pretrained: bool, options: dict[str, Any]) -> Any:
    timm = require("timm", "vision")
    if name != "alexnet" and not timm.is_model(name):
        hint = did_you_mean(name, timm.list_models()) or "timm.list_models() gives the names"
        raise SettingError(f"timm has no model '{name}'", "network_type", hint=hint)
    try:
        if name == "alexnet":  # Timm lacks it.
            models = require("torchvision.models", "vision")
            return models.alexnet(weights="DEFAULT" if pretrained else None)
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # Timm and the libraries that it downloads with raise many types.
        cause = str(error).strip().partition("\n")[0]
        hint = "its weights are downloaded once; pretrained=False starts from random ones"
        raise SettingError(
            f"cannot load '{name}': {cause}", "network_type", hint=hint if pretrained else None
        ) from error


def _module_path(network: Any, argument: str, layers: Mapping[str, str]) -> str:
    path = layers[argument] if argument in layers else network.feature_info[-1]["module"]
    known = [name for name, _ in network.named_modules() if name]
    if path not in known:
        top = ", ".join(name for name, _ in network.named_children())
        hint = did_you_mean(path, known) or f"a layer is a module's path; they begin with {top}"
        raise SettingError(f"the network has no layer '{path}'", argument, hint=hint)
    return path


def _extractor(network: nn.Module, paths: list[str], argument: str) -> nn.Module:
    """Cut the network down to what computes the layers at `paths`, and return their outputs."""
    for module in network.modules():
        if isinstance(getattr(module, "inplace", None), bool):
            vars(module)["inplace"] = False  # It would overwrite the output that we read.
    extractor = require("timm.models", "vision").GraphExtractNet
    try:
        return extractor(network, list(dict.fromkeys(paths)), return_dict=True)
    except (ValueError, TypeError, RuntimeError) as error:
        cause = str(error).strip().partition(". ")[0]
        raise SettingError(f"cannot read this layer: {cause}", argument) from error


@dataclass(frozen=True)
class SlimNetwork:
    """The network that stands in for one of TF-Slim's, which old INI files name.

    `successor` is its name in timm. `layers` maps Slim's layer names ("end points", without the
    network's prefix) to the paths of modules, and `last_map` is the path of the last spatial layer.
    """

    successor: str
    image_size: int
    pixels: Pixels
    last_map: str
    layers: dict[str, str]


def _vgg(successor: str, depths: list[int]) -> SlimNetwork:
    layers = {"fc6": "pre_logits.act1", "fc7": "pre_logits.act2", "fc8": "head.fc"}
    index = -1
    for block, depth in enumerate(depths, 1):
        for number in range(1, depth + 1):
            index += 2  # Slim's layer includes the ReLU, which is a module of its own here.
            layers[f"conv{block}/conv{block}_{number}"] = f"features.{index}"
        index += 1
        layers[f"pool{block}"] = f"features.{index}"
    return SlimNetwork(successor, 224, "vgg", layers["pool5"], layers)


def _resnet(successor: str, depths: list[int]) -> SlimNetwork:
    is_v2 = successor.startswith("resnetv2")
    stem, head = ("stem.conv", "head.") if is_v2 else ("conv1", "")
    layers = {"conv1": stem, "global_pool": f"{head}global_pool", "logits": f"{head}fc"}
    for block, depth in enumerate(depths, 1):
        stage = layers[f"block{block}"] = f"stages.{block - 1}" if is_v2 else f"layer{block}"
        for unit in range(depth):
            old = f"block{block}/unit_{unit + 1}/bottleneck_v2"
            new = layers[old] = f"{stage}.blocks.{unit}" if is_v2 else f"{stage}.{unit}"
            layers |= {f"{old}/conv{number}": f"{new}.conv{number}" for number in (1, 2, 3)}
    return SlimNetwork(successor, 229, "0-1", "norm" if is_v2 else "layer4", layers)


_ALEXNET = {
    **{f"conv{number}": f"features.{at}" for number, at in enumerate([1, 4, 7, 9, 11], 1)},
    **{f"pool{number}": f"features.{at}" for number, at in [(1, 2), (2, 5), (5, 12)]},
    **{f"fc{number}": f"classifier.{at}" for number, at in [(6, 2), (7, 5), (8, 6)]},
}

SLIM_NETWORKS = {
    "alexnet_v2": SlimNetwork("alexnet", 224, "0-255", "features.12", _ALEXNET),
    "vgg_16": _vgg("vgg16", [2, 2, 3, 3, 3]),
    "vgg_19": _vgg("vgg19", [2, 2, 4, 4, 4]),
    "resnet_v2_50": _resnet("resnetv2_50", [3, 4, 6, 3]),
    "resnet_v2_101": _resnet("resnetv2_101", [3, 4, 23, 3]),
    # Timm has no weights for the pre-activation network of this depth and width.
    "resnet_v2_152": _resnet("resnet152", [3, 8, 36, 3]),
}


def _slim_layer_path(network_type: str, slim: SlimNetwork, layer: str, argument: str) -> str:
    """Translate a Slim layer name to a module's path. A name without a slash is a path already."""
    known = {f"{network_type}/{old}": new for old, new in slim.layers.items()}
    if "/" in layer and layer not in known:
        hint = did_you_mean(layer, known) or f"give the path of a module of '{slim.successor}'"
        raise SettingError(f"the end point '{layer}' has no counterpart", argument, hint=hint)
    return known.get(layer, layer)
