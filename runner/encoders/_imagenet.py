"""A pretrained image network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner._storage import write_text
from runner.arguments import PositiveInt, common_options
from runner.encoders._backbones import Backbone
from runner.encoders._fillers import whole_grid
from runner.encoders._slim import SLIM_NETWORKS, Pixels, SlimNetwork
from runner.errors import Setting, SettingError, did_you_mean
from runner.feeding import Array, ExampleError, Field
from runner.graph import Grid, Initializer, Part, SpatialPart, VectorPart

# In a run folder, the network's name. Its weights are in the checkpoints.
_NAME_FILE = "network_type.txt"
# What brings each kind of pixels to the range from 0 to 1: an offset, then a divisor.
_RANGES = {
    "0-255": ((0.0, 0.0, 0.0), 255),
    "0-1": ((0.0, 0.0, 0.0), 1),
    "vgg": ((123.68, 116.779, 103.939), 255),
}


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
        if is_copy := (saved := Path(network_type, _NAME_FILE)).is_file():
            network_type = saved.read_text("utf-8").strip()
        name, named = network_type, {"spatial_layer": spatial_layer, "encoded_layer": encoded_layer}
        layers = {argument: layer for argument, layer in named.items() if layer is not None}
        if slim := SLIM_NETWORKS.get(network_type):
            layers = {"spatial_layer": slim.last_map} | {
                argument: _successor(network_type, slim, layer, argument)
                for argument, layer in layers.items()
            }
            name, pixels = slim.successor, pixels or slim.pixels
            image_size = image_size or slim.image_size
        backbone = Backbone(name, pretrained and not is_copy, layers)
        channels, height, width = backbone.recipe["input_size"]
        shape = (image_size or height, image_size or width, channels)
        super().__init__(images=_Images(data_id, shape, pixels=pixels or "0-255"))
        self.data_id, self.network_type, self.trainable = data_id, network_type, trainable
        self.needs_weights = is_copy and pretrained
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
        # Batch normalisation may find a single value in a lone image.
        self.backbone.train(self.training and self.trainable and len(images) > 1)
        values = self.backbone(((images - self.mean) / self.deviation).permute(0, 3, 1, 2))
        output = values[-1].reshape(len(images), -1, self.output_size).mean(dim=1)
        return whole_grid(values[0], output)

    def save_assets(self, folder: Path) -> str:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / _NAME_FILE, f"{self.network_type}\n")
        return "network_type"


def _successor(network_type: str, slim: SlimNetwork, layer: str, argument: str) -> str:
    """The module's path for an end point. A path itself has no slash."""
    known = {f"{network_type}/{old}": new for old, new in slim.layers.items()}
    if "/" in layer and layer not in known:
        hint = did_you_mean(layer, known) or f"give the path of a module of '{slim.successor}'"
        raise SettingError(f"the end point '{layer}' has no counterpart", argument, hint=hint)
    return known.get(layer, layer)
