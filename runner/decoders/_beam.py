"""Beam search as a part."""

from runner.arguments import NonNegativeFloat, PositiveInt
from runner.decoders._autoregressive import AutoregressiveDecoder
from runner.graph import Fetch, Part
from runner.search import Decoding, Hypotheses, ensemble
from runner.search._beam import beam_search


class BeamSearchDecoder(Part):
    """Beam search over another decoder, or over an ensemble of it.

    Args:
        parent_decoder: The model.
        beam_size: How many hypotheses are kept.
        max_steps: The most tokens written; by default the parent's `max_output_len`.
        length_normalization: The exponent of the length penalty, (5 + length) / 6. If it is not
            given, hypotheses are ranked with 1, and n-best lists have plain log-probabilities.
    """

    kind_description = "a beam search decoder"

    def __init__(
        self,
        parent_decoder: AutoregressiveDecoder,
        beam_size: PositiveInt,
        max_steps: PositiveInt | None = None,
        length_normalization: NonNegativeFloat | None = None,
    ) -> None:
        super().__init__()
        self.parent_decoder, self.vocabulary = parent_decoder, parent_decoder.vocabulary
        self.beam_size, self.asked_normalization = beam_size, length_normalization
        self.length_normalization = 1.0 if length_normalization is None else length_normalization
        self.max_steps = max_steps or parent_decoder.max_output_len
        self.hypotheses = Fetch.across_models(self._search, decodings=parent_decoder)

    def forward(self) -> None:
        """Nothing: a search spans the models of an ensemble, so it is the fetch `hypotheses`."""

    def _search(self, decodings: list[Decoding]) -> Hypotheses:
        decoding = ensemble(decodings)
        return beam_search(decoding, self.beam_size, self.max_steps, self.length_normalization)
