"""Readers of images and recordings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from runner.arguments import PositiveInt
from runner.errors import SettingError, require
from runner.readers._arrays import ListedFiles
from runner.readers._lines import Reader

_VGG_MEANS = np.array([123.68, 116.779, 103.939], np.float32)
_TIFF_BITS_PER_SAMPLE = 258
_MODES = ("RGB", "L", "F", "RGBA", "LA", "I", "1", "CMYK", "YCbCr", "HSV")

# libsndfile's names for formats, where they differ from ours by more than case.
_FORMATS = {"WAVEX": "wav", "RF64": "wav", "NIST": "sph"}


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
    """Reads images for `image_reader`."""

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
    """Reads images for `imagenet_reader`."""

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
    """The image as a viewer shows it: upright, on the scale of 0 to 255, and on a background."""
    # Given a name, Pillow maps the file into memory, and then scrambles a TIFF that is rotated.
    with path.open("rb") as file, require("PIL.Image", "images").open(file) as stored:
        image = require("PIL.ImageOps", "images").exif_transpose(stored)
        alpha = _alpha(image)
        if image.mode[0] in "IF":  # These are the modes of grey with more than 8 bits.
            image = _deep_grey(image, _white_of(stored, mode), path, whole=mode != "F")
        elif alpha is not None:
            image = image.convert("RGBA").convert("RGB")
        if alpha is None:
            return image.convert(mode)
        if mode in ("RGBA", "LA"):
            image = image.convert(mode)
            image.putalpha(alpha)
            return image
        return _on_background(image.convert("RGB"), alpha).convert(mode)


def _alpha(image: Any) -> Any:
    """How opaque each pixel is, or None if all are fully so."""
    key = image.info.get("transparency")
    if key is not None and image.mode.startswith("I"):
        # Pillow would compare the transparent value with pixels that it has cut to 8 bits.
        opaque = np.asarray(image) != key
        alpha = require("PIL.Image", "images").fromarray(opaque).convert("L")
    elif key is not None or image.mode in ("RGBA", "LA", "P", "PA"):
        alpha = image.convert("RGBA").getchannel("A")
    else:
        return None
    return None if alpha.getextrema()[0] == 255 else alpha


def _on_background(image: Any, alpha: Any) -> Any:
    """The background is white, except behind a drawing that is all white and would vanish."""
    visible = np.asarray(image)[np.asarray(alpha) > 0]
    colour = "black" if visible.size and visible.min() == 255 else "white"
    background = require("PIL.Image", "images").new("RGB", image.size, colour)
    background.paste(image, mask=alpha)
    return background


def _white_of(stored: Any, mode: str) -> float:
    """The value that stands for white in a grey image of more than 8 bits."""
    if stored.mode == "F":
        # Floats from 0 to 1 would be nearly black as whole numbers. Mode "F" keeps them exactly.
        return 1 if mode != "F" and stored.getextrema()[1] <= 1 else 255
    if stored.format == "TIFF":
        # Signed and 32-bit numbers, which have mode "I", do not say how far they go.
        return 255 if stored.mode == "I" else 2 ** stored.tag_v2[_TIFF_BITS_PER_SAMPLE][0] - 1
    return 65535


def _deep_grey(image: Any, white: float, path: Path, whole: bool) -> Any:
    """Scale a grey image of more than 8 bits to 0 to 255, rounding if `whole` is set."""
    values = np.asarray(image, np.float64)
    if not 0 <= values.min() <= values.max() <= white:
        raise SettingError(
            f"{str(path)!r} holds values from {values.min():g} to {values.max():g}, "
            "and its format does not say which of them are black and white",
            hint="save it with 8 or 16 unsigned bits, or as an array for readers.from_file_list",
        )
    scaled = values * 255 / white
    pixels = scaled.round().astype(np.uint8) if whole else scaled.astype(np.float32)
    return require("PIL.Image", "images").fromarray(pixels)


class Audio(NamedTuple):
    """Samples per second, and the samples: [time], or [time, channels] for several channels."""

    rate: int
    data: np.ndarray


def audio_reader(
    prefix: str = "", audio_format: Literal["wav", "sph", "flac", "ogg", "mp3"] | None = None
) -> Reader:
    """The `Audio` in the file that each line names, on the scale of 16-bit samples.

    Args:
        prefix: The folder that the paths start from.
        audio_format: The format that each file must have. By default, any that libsndfile reads.
    """
    require("soundfile", "audio")
    return _AudioFiles(prefix, audio_format)


@dataclass(frozen=True)
class _AudioFiles(ListedFiles):
    """Reads recordings for `audio_reader`."""

    audio_format: str | None

    def load(self, path: Path) -> Audio:
        soundfile = require("soundfile", "audio")
        try:
            sound = soundfile.SoundFile(path)
        except soundfile.LibsndfileError as error:
            raise SettingError(
                f"{str(path)!r} is unreadable as audio: {error.error_string}",
                hint="convert it to WAV or FLAC; a compressed SPHERE file needs sph2pipe for that",
            ) from None
        with sound:
            found = _FORMATS.get(sound.format, sound.format.lower())
            if self.audio_format not in (None, found):
                message = f"{str(path)!r} is {found}, and audio_format is {self.audio_format!r}"
                raise SettingError(message, hint="without audio_format, any format is read")
            # A codec that cannot seek, such as GSM, is read only if it is told how many frames.
            if sound.subtype == "PCM_16":
                return Audio(sound.samplerate, sound.read(sound.frames, dtype="int16"))
            # Scale to the 16-bit range, so that features do not depend on the file's format.
            return Audio(sound.samplerate, sound.read(sound.frames, dtype="float32") * 2**15)
