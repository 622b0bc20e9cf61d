"""The reader of recordings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from runner._extras import require
from runner.errors import SettingError
from runner.readers._listed import ListedFiles
from runner.readers._text import Reader

# libsndfile's names of formats, where they are not ours in capitals.
_FORMATS = {"WAVEX": "wav", "RF64": "wav", "NIST": "sph"}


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
            # One scale for all, so that features do not depend on how a file was saved.
            return Audio(sound.samplerate, sound.read(sound.frames, dtype="float32") * 2**15)
