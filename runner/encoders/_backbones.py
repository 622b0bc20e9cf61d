"""Image networks from timm, cut down to the layers that are read."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from runner._extras import require
from runner.errors import SettingError, did_you_mean

_IMAGENET = {
    "input_size": (3, 224, 224),
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


class Backbone(nn.Module):
    """Gives the values of `layers`, or else the last map. Maps are [batch, height, width, size].

    Args:
        layers: For each argument that names one, the path of a module.
    """

    def __init__(self, name: str, pretrained: bool, layers: Mapping[str, str]) -> None:
        super().__init__()
        if name == "alexnet":
            layers = {"spatial_layer": "features", **layers}
        options = {} if layers else {"features_only": True, "out_indices": (-1,)}
        network = _create(name, pretrained, options)
        self.recipe = getattr(network, "pretrained_cfg", _IMAGENET)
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


def _create(name: str, pretrained: bool, options: dict[str, Any]) -> Any:
    timm = require("timm", "vision")
    if name != "alexnet" and not timm.is_model(name):
        hint = did_you_mean(name, timm.list_models()) or "timm.list_models() gives the names"
        raise SettingError(f"timm has no model '{name}'", "network_type", hint=hint)
    try:
        if name == "alexnet":  # Timm lacks it.
            models = require("torchvision.models", "vision")
            return models.alexnet(weights="DEFAULT" if pretrained else None)
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # Each of the libraries below has its own classes.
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
    for module in network.modules():
        if isinstance(getattr(module, "inplace", None), bool):
            vars(module)["inplace"] = False  # It would overwrite the layer before it.
    extractor = require("timm.models", "vision").GraphExtractNet
    try:
        return extractor(network, list(dict.fromkeys(paths)), return_dict=True)
    except (ValueError, TypeError, RuntimeError) as error:
        cause = str(error).strip().partition(". ")[0]
        raise SettingError(f"cannot read this layer: {cause}", argument) from error
