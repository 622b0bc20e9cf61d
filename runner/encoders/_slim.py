"""TF-Slim's networks and end points, each with its nearest counterpart."""

from dataclasses import dataclass
from typing import Literal

Pixels = Literal["0-255", "0-1", "vgg"]


@dataclass(frozen=True)
class SlimNetwork:
    """`layers` maps end points, without the network's name, to the paths of modules."""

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
            index += 2  # An end point is after the ReLU.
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
