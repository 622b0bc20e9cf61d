"""Acoustic features, from python_speech_features."""

import inspect
import math
from typing import Any, Literal

import numpy as np

from runner.arguments import Count, PositiveInt
from runner.errors import SettingError, did_you_mean, require
from runner.storage import digest

_RATES = range(4_000, 384_001)
_LIBRARY = ("python_speech_features", "audio")


class SpeechFeaturesPreprocessor:
    """Turns `(rate, samples)` into a float32 array of shape [frames, features].

    Several channels are averaged.

    Args:
        feature_type: The function of python_speech_features that computes them.
        delta_order: How many orders of differences over time to append.
        delta_window: The frames on each side that a difference takes in.
        kwargs: For the function of python_speech_features, such as `numcep`, `nfilt`, `winlen`
            or `winstep`. `nfft` is by default 512, or the power of two that holds a window.
    """

    cache_key: str | None = None

    def __init__(
        self,
        feature_type: Literal["mfcc", "fbank", "logfbank", "ssc"] = "mfcc",
        delta_order: Count = 0,
        delta_window: PositiveInt = 2,
        **kwargs: Any,
    ) -> None:
        function = getattr(require(*_LIBRARY), feature_type)
        _signal, _rate, *known = inspect.signature(function).parameters
        for key in kwargs:
            if key not in known:
                hint = did_you_mean(key, [*known, "feature_type", "delta_order", "delta_window"])
                message = f"{feature_type} has no option '{key}'"
                raise SettingError(message, key, hint=hint or f"it has {', '.join(known)}")
        self.feature_type = feature_type
        self.delta_order = delta_order
        self.delta_window = delta_window
        self.options = kwargs
        if not any(map(callable, kwargs.values())):
            self.cache_key = digest("speech", feature_type, delta_order, delta_window, kwargs)

    def __call__(self, audio: tuple[int, np.ndarray]) -> np.ndarray:
        # A request to the server is JSON, so there the pair is a list that starts with a rate.
        is_sent = isinstance(audio, list) and any(type(x) is int and x in _RATES for x in audio[:1])
        if not ((isinstance(audio, tuple) or is_sent) and len(audio) == 2):
            message = f"speech features need (rate, samples), not this {type(audio).__name__}"
            raise SettingError(message, hint="read their source series with readers.audio_reader")
        rate, samples = audio[0], np.asarray(audio[1], np.float64)
        if not samples.size:
            raise SettingError("the recording has no samples")
        library = require(*_LIBRARY)
        try:
            features = getattr(library, self.feature_type)(
                samples.mean(axis=1) if samples.ndim == 2 else samples,
                rate,
                **{**self.options, "nfft": self._fft_size(rate)},
            )
        except (AssertionError, ArithmeticError, TypeError, ValueError, IndexError) as error:
            message = (
                f"cannot compute {self.feature_type} at {rate} Hz with {self.options}: {error}"
            )
            raise SettingError(message) from error
        # fbank also returns each frame's energy.
        orders = [features[0] if self.feature_type == "fbank" else features]
        for _ in range(self.delta_order):
            orders.append(library.delta(orders[-1], self.delta_window))
        return np.concatenate(orders, axis=1, dtype=np.float32)

    def _fft_size(self, rate: int) -> int:
        window = self.options.get("winlen", 0.025) * rate
        return self.options.get("nfft") or max(512, 2 ** math.ceil(math.log2(window)))
