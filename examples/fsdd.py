"""The Free Spoken Digit Dataset, whose files are named DIGIT_SPEAKER_TAKE.wav."""

from pathlib import Path

import numpy as np
import soundfile

from runner.dataset import Dataset
from runner.errors import SettingError
from runner.processors import SpeechFeaturesPreprocessor


def load(
    name: str, folder: str, takes: tuple[int, int], features: SpeechFeaturesPreprocessor
) -> Dataset:
    """The recordings from the first of `takes` to the second."""
    files = sorted(Path(folder).glob("*_*_*.wav"))
    files = [each for each in files if takes[0] <= int(each.stem.split("_")[2]) <= takes[1]]
    if not files:
        raise SettingError(f"'{folder}' has no recordings of these takes", "folder")
    recordings = (soundfile.read(each, dtype="int16") for each in files)
    frames = [_standardised(features((rate, samples))) for samples, rate in recordings]
    return Dataset(name, {"frames": frames, "digit": [each.name[0] for each in files]})


def _standardised(frames: np.ndarray) -> np.ndarray:
    return (frames - frames.mean(axis=0)) / (frames.std(axis=0) + 1e-5)
