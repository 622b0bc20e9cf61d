"""Runners that give labels, numbers, or the output of a plain torch module."""

from typing import Any

import torch
from torch import Tensor, nn

from runner.arguments import Count
from runner.decoders import Classifier, CTCDecoder, Member, ModuleDecoder, SequenceRegressor
from runner.errors import Setting, SettingError, did_you_mean
from runner.feeding import Batch
from runner.graph import Fetch, Given, States
from runner.runners._base import Postprocess, Runner
from runner.runners._text import GreedyRunner, XentRunner
from runner.writers import Probabilities

# Each loss as a class and as a function, and the score at which both classes are equally likely.
_BINARY_LOSSES = (
    (nn.BCEWithLogitsLoss, nn.functional.binary_cross_entropy_with_logits, 0.0),
    (nn.BCELoss, nn.functional.binary_cross_entropy, 0.5),
)


class LabelRunner(GreedyRunner):
    """A labeler's label for each token of the input. Logs the mean cross-entropy as `loss`.

    Args:
        output_series: The name of the series that it makes.
        decoder: A labeler, or any other decoder that outputs tokens.
        postprocess: Maps a batch of outputs to as many others.
    """

    _loss_names = ("loss",)


class LogitsRunner(Runner):
    """A classifier's score of each entry of its vocabulary, joined by commas into one token.

    Logs `train_loss` and `runtime_loss`.

    Args:
        output_series: The name of the series that it makes.
        decoder: The classifier.
        normalize: Give probabilities, not logits.
        pick_index: Give only the score of the label with this id.
        pick_value: Give only the score of this label.
    """

    def __init__(
        self,
        output_series: str,
        decoder: Classifier,
        normalize: bool = True,
        pick_index: Count | None = None,
        pick_value: str | None = None,
    ) -> None:
        words = decoder.vocabulary.words
        if pick_value is not None:
            if pick_index is not None:
                raise SettingError("give either pick_index or pick_value, not both", "pick_value")
            if pick_value not in words:
                message = f"'{decoder.name}' has no label '{pick_value}'"
                raise SettingError(message, "pick_value", hint=did_you_mean(pick_value, words))
            pick_index = words.index(pick_value)
        elif pick_index is not None and pick_index >= len(words):
            message = f"the labels of '{decoder.name}' have ids up to {len(words) - 1}"
            raise SettingError(message, "pick_index")
        losses = {"train_loss": decoder.train_loss, "runtime_loss": decoder.runtime_loss}
        fetch = decoder.probabilities if normalize else decoder.logits
        super().__init__(output_series, decoder, fetch, losses)
        self.normalize, self.pick_index = normalize, pick_index

    def outputs(self, value: Tensor) -> list[list[str]]:
        scores = value if self.pick_index is None else value[:, self.pick_index, None]
        return [[",".join(map(str, row))] for row in scores.numpy(force=True)]


class ProbabilityRunner(Runner):
    """A classifier's probability of each class, as a dict for each example.

    Args:
        output_series: The name of the series that it makes.
        decoder: The classifier.
    """

    def __init__(self, output_series: str, decoder: Classifier) -> None:
        super().__init__(
            output_series, decoder, decoder.probabilities, {"xent": decoder.train_loss}
        )
        self._classes = decoder.classes

    def outputs(self, value: Tensor) -> list[Probabilities]:
        rows = value[:, list(self._classes.values())].tolist()
        return [Probabilities(zip(self._classes, row, strict=True)) for row in rows]


class RegressionRunner(Runner):
    """A regressor's numbers, as a list for each example. Logs their mean squared error as `mse`.

    Args:
        output_series: The name of the series that it makes.
        decoder: The regressor.
        postprocess: Maps a batch of outputs to as many others.
    """

    def __init__(
        self, output_series: str, decoder: SequenceRegressor, postprocess: Postprocess | None = None
    ) -> None:
        losses = {"mse": decoder.squared_error}
        super().__init__(output_series, decoder, decoder.predictions, losses, postprocess)

    def outputs(self, value: Tensor) -> list[list[float]]:
        return value.tolist()


class PerplexityRunner(XentRunner):
    """For each reference, e to the mean cross-entropy of its tokens. Logs `xent`.

    Args:
        output_series: The name of the series that it makes.
        decoder: An autoregressive decoder or a labeler.
    """

    def outputs(self, value: tuple[Tensor, Tensor]) -> list[float]:  # type: ignore[override]
        xents, mask = value
        return ((xents * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)).exp().tolist()


class CTCDebugRunner(Runner):
    """The likeliest token of each frame, or `<BLANK>`, with nothing merged.

    Args:
        output_series: The name of the series that it makes.
        decoder: The CTC decoder.
    """

    def __init__(self, output_series: str, decoder: CTCDecoder) -> None:
        super().__init__(output_series, decoder, decoder.frames)
        self._classes = [*decoder.vocabulary.words, "<BLANK>"]

    def outputs(self, value: States) -> list[list[str]]:
        best = value.values.argmax(dim=2).masked_fill(~value.mask, -1)
        return [[self._classes[index] for index in row if index >= 0] for row in best.tolist()]


class ModuleRunner(Runner):
    """The module's output, as an array for each example. Logs `loss`, and the module's terms.

    An ensemble gives the mean of its modules' outputs.

    Args:
        output_series: The name of the series that it makes.
        decoder: The module.
        argmax: Give the number of the greatest class instead. Under binary cross-entropy, a
            single score gives 0 or 1.
        postprocess: Maps a batch of outputs to as many others.
        output: The member of the module's result to give: a key, or a place from 0. By default it
            is the decoder's `output`, or "logits", or the first that is no single number.
        class_axis: Where `argmax` looks. By default it is 1 for one of torch's losses and for
            images, and else the last, as in [batch, time, classes].
    """

    def __init__(
        self,
        output_series: str,
        decoder: ModuleDecoder,
        argmax: bool = False,
        postprocess: Postprocess | None = None,
        output: Member | None = None,
        class_axis: int | None = None,
    ) -> None:
        if class_axis is not None and (not argmax or class_axis == 0):
            raise SettingError("this goes with argmax=True, and axis 0 is the batch", "class_axis")
        self.class_axis = class_axis
        self.prediction = Fetch(self._prediction, result=decoder)
        fetch = Fetch.across_models(_mean, outputs=self.prediction, batch=Given.BATCH)
        super().__init__(output_series, decoder, fetch, {"loss": decoder.terms}, postprocess)
        self.argmax, self.output, self._module, self._loss = argmax, output, decoder, decoder.loss

    def _prediction(self, result: Any) -> Any:
        setting = Setting(self._module if self.output is None else self, "output")
        return self._module.prediction(result, self.output, setting)

    def outputs(self, value: Any) -> list[Any]:
        if isinstance(value, list | tuple):  # It has made texts, or other objects, itself.
            return list(value)
        if not isinstance(value, Tensor):
            message = f"the module gives a {type(value).__name__}, and no tensor or list"
            raise SettingError(message, Setting(self, "output"), hint="name one of its members")
        if self.argmax and value.shape[1:] in ((), (1,)):
            return (value.flatten() > self._threshold()).long().tolist()
        if not self.argmax:
            return list(value.cpu().numpy())
        usual = -1 if value.dim() == 3 and not self._module.has_torchs_loss else 1
        return value.argmax(dim=self.class_axis or usual).tolist()

    def _threshold(self) -> float:
        """The score above which a single output means class 1."""
        for kind, function, threshold in _BINARY_LOSSES:
            if isinstance(self._loss, kind) or self._loss is function:
                return threshold
        raise SettingError(
            "the module gives one number for an example, so there are no classes to choose from",
            Setting(self, "argmax"),
            hint="give it an output for each class, or use torch.nn.BCEWithLogitsLoss",
        )


def _mean(outputs: list[Any], batch: list[Batch]) -> Any:
    first = outputs[0]
    if not isinstance(first, Tensor) or (len(outputs) == 1 and not first.is_floating_point()):
        return first
    mean = torch.stack(outputs).float().mean(dim=0)
    # A module that returns only its loss gives that of the batch for each example.
    return mean if mean.dim() else mean.expand(len(batch[0]))
