"""Runners of classifiers and labelers."""

from torch import Tensor

from runner.arguments import Count
from runner.decoders import Classifier
from runner.errors import SettingError, did_you_mean
from runner.runners._base import Runner
from runner.runners._text import GreedyRunner


class LabelRunner(GreedyRunner):
    """A labeler's label for each token of the input. Logs the cross-entropy a label as `loss`.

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
        super().__init__(output_series, decoder, decoder.logits, losses)
        self.normalize, self.pick_index = normalize, pick_index

    def outputs(self, value: Tensor) -> list[list[str]]:
        scores = value.softmax(dim=1) if self.normalize else value
        if self.pick_index is not None:
            scores = scores[:, self.pick_index, None]
        return [[",".join(map(str, row))] for row in scores.numpy(force=True)]
