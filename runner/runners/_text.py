"""Runners of decoders that output tokens."""

from torch import Tensor

from runner.decoders import TextDecoder
from runner.errors import SettingError
from runner.graph import Fetch, Loss
from runner.runners._base import Postprocess, Runner
from runner.vocabulary import PAD, Vocabulary


def decode(vocabulary: Vocabulary, ids: Tensor) -> list[list[str]]:
    return [vocabulary.decode([id_ for id_ in row if id_ != PAD]) for row in ids.tolist()]


class GreedyRunner(Runner):
    """The decoder's likeliest tokens. Logs `train_xent` and `runtime_xent`, in nats a token.

    Args:
        output_series: The name of the series that it makes.
        decoder: An autoregressive decoder, a classifier, or any other that outputs tokens.
        postprocess: Maps a batch of outputs to as many others.
    """

    _loss_names: tuple[str, ...] = ("train_xent", "runtime_xent")

    def __init__(
        self, output_series: str, decoder: TextDecoder, postprocess: Postprocess | None = None
    ) -> None:
        nodes = decoder.train_loss, decoder.runtime_loss
        losses = dict(zip(self._loss_names, nodes, strict=False))
        super().__init__(output_series, decoder, decoder.decoded, losses, postprocess)
        self.vocabulary = decoder.vocabulary

    def outputs(self, value: Tensor) -> list[list[str]]:
        return decode(self.vocabulary, value)


class PlainRunner(GreedyRunner):
    """A `GreedyRunner` that logs its losses as `train_loss` and `runtime_loss`."""

    _loss_names = ("train_loss", "runtime_loss")


class XentRunner(Runner):
    """The cross-entropy of each token of the reference, in nats. Logs their mean as `xent`.

    Args:
        output_series: The name of the series that it makes.
        decoder: An autoregressive decoder or a labeler.
    """

    def __init__(self, output_series: str, decoder: TextDecoder) -> None:
        if decoder.xents is None:
            raise SettingError(f"'{decoder.name}' does not score single tokens", "decoder")
        mean = Fetch(lambda xents: Loss(xents[0].sum(), xents[1].sum()), xents=decoder.xents)
        super().__init__(output_series, decoder, decoder.xents, {"xent": mean})

    def outputs(self, value: tuple[Tensor, Tensor]) -> list[list[float]]:
        xents, mask = (each.cpu() for each in value)
        return [row[real].tolist() for row, real in zip(xents, mask, strict=True)]
