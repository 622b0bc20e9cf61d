"""Readers of images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner._extras import require
from runner.arguments import PositiveInt
from runner.errors import SettingError
from runner.readers._listed import ListedFiles
from runner.readers._text import Reader

_VGG_MEANS = np.array([123.68, 116.779, 103.939], np.float32)
_MODES = ("RGB", "L", "F", "RGBA", "LA", "I", "1", "CMYK", "YCbCr", "HSV")


def image_reader(
    pad_w: PositiveInt,
    pad_h: PositiveInt,
    channels: PositiveInt | None = None,
    prefix: str = "",
    rescale_w: bool = False,
    rescale_h: bool = False,
    keep_aspect_ratio: bool = False,
    mode: str = "RGB",
) -> Reader:
    """The image that each line names, as floats from 0 to 255 of shape [pad_h, pad_w, channels].

    A larger image is cropped around its centre. A smaller one gets zeros at its right and bottom.

    Args:
        pad_w: The width of the result, in pixels.
        pad_h: The height of the result, in pixels.
        channels: Must be the number that `mode` has, which is the default.
        prefix: The folder that the paths start from.
        rescale_w: First scale the width to `pad_w`.
        rescale_h: First scale the height to `pad_h`.
        keep_aspect_ratio: Scale the other side as much. With both, the whole image fits.
        mode: Pillow's name for the colours, such as "RGB", or "L" or "F" for grey.
    """
    if mode not in _MODES:
        hint = f"use one of {', '.join(_MODES)}"
        raise SettingError(f"images cannot be read in mode {mode!r}", "mode", hint=hint)
    bands = require("PIL.Image", "images").getmodebands(mode)
    if channels not in (None, bands):
        message = f"mode {mode!r} gives {bands} channel(s), not {channels}"
        raise SettingError(message, "channels", hint='mode="L" is grey', related=["mode"])
    if keep_aspect_ratio and not (rescale_w or rescale_h):
        raise SettingError("keep_aspect_ratio needs rescale_w or rescale_h", "keep_aspect_ratio")
    return _PaddedImages(prefix, pad_w, pad_h, rescale_w, rescale_h, keep_aspect_ratio, mode)


def imagenet_reader(
    prefix: str,
    target_width: PositiveInt = 227,
    target_height: PositiveInt = 227,
    vgg_normalization: bool = False,
    zero_one_normalization: bool = False,
) -> Reader:
    """The RGB image that each line names, scaled to cover the target and cropped at its centre.

    Args:
        prefix: The folder that the paths start from.
        target_width: The width of the result, in pixels.
        target_height: The height of the result, in pixels.
        vgg_normalization: Subtract ImageNet's mean colour.
        zero_one_normalization: Then divide by 255.
    """
    require("PIL.Image", "images")
    size = (target_width, target_height)
    return _FittedImages(prefix, size, vgg_normalization, zero_one_normalization)


@dataclass(frozen=True)
class _PaddedImages(ListedFiles):
    width: int
    height: int
    rescale_w: bool
    rescale_h: bool
    keep_aspect_ratio: bool
    mode: str

    def load(self, path: Path) -> np.ndarray:
        image = _open(path, self.mode)
        image = image.resize(self._scaled(*image.size))
        width, height = min(image.width, self.width), min(image.height, self.height)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        # Pillow fills what lies outside an image with zeros.
        image = image.crop((left, top, left + width, top + height))
        image = image.crop((0, 0, self.width, self.height))
        pixels = np.array(image.convert("L") if self.mode == "1" else image, np.float32)
        # Bicubic scaling of floats overshoots at edges.
        return np.atleast_3d(pixels).clip(0, 255)

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        across = self.width / width if self.rescale_w else None
        down = self.height / height if self.rescale_h else None
        if self.keep_aspect_ratio:
            across = down = min(filter(None, (across, down)))
        return max(round(width * (across or 1)), 1), max(round(height * (down or 1)), 1)


@dataclass(frozen=True)
class _FittedImages(ListedFiles):
    size: tuple[int, int]
    vgg_normalization: bool
    zero_one_normalization: bool

    def load(self, path: Path) -> np.ndarray:
        image = require("PIL.ImageOps", "images").fit(_open(path, "RGB"), self.size)
        pixels = np.array(image, np.float32)
        if self.vgg_normalization:
            pixels -= _VGG_MEANS
        return pixels / 255 if self.zero_one_normalization else pixels


def _open(path: Path, mode: str) -> Any:
    """The image as a viewer shows it: upright, and with 16-bit grey on the usual scale."""
    with require("PIL.Image", "images").open(path) as stored:
        image = require("PIL.ImageOps", "images").exif_transpose(stored)
        if image.mode.startswith("I;16"):
            image = image.convert("F").point(lambda value: value / 257)
        return image.convert(mode)
