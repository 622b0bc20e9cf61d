"""A look inside a CTC decoder."""

from runner.decoders import CTCDecoder
from runner.graph import States
from runner.runners._base import Runner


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
