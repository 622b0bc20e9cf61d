"""Text drawn at random."""

from typing import Annotated

from torch import Tensor

from runner.arguments import PositiveFloat, PositiveInt, Range
from runner.decoders import AutoregressiveDecoder
from runner.graph import Fetch
from runner.runners._base import Postprocess, Runner
from runner.runners._text import decode
from runner.search import Decoding, ensemble, sample


class SamplingRunner(Runner):
    """Draws each token from the decoder's distribution. Logs `train_xent`.

    The draws follow from `random_seed`, the inputs and their batching.

    Args:
        output_series: The name of the series that it makes.
        decoder: The model.
        temperature: Divides the logits; a lower one is nearer to greedy search.
        top_k: Draw only from this many likeliest tokens.
        top_p: Then draw only from the fewest likeliest tokens that have this much probability.
        postprocess: Maps a batch of outputs to as many others.
    """

    def __init__(
        self,
        output_series: str,
        decoder: AutoregressiveDecoder,
        temperature: PositiveFloat = 1.0,
        top_k: PositiveInt | None = None,
        top_p: Annotated[float, Range(above=0, at_most=1)] | None = None,
        postprocess: Postprocess | None = None,
    ) -> None:
        def draw(decodings: list[Decoding]) -> Tensor:
            drawn = sample(ensemble(decodings), decoder.max_output_len, temperature, top_k, top_p)
            return drawn.tokens[:, 0]

        fetch = Fetch.across_models(draw, decodings=decoder)
        losses = {"train_xent": decoder.train_loss}
        super().__init__(output_series, decoder, fetch, losses, postprocess)
        self.vocabulary = decoder.vocabulary

    def outputs(self, value: Tensor) -> list[list[str]]:
        return decode(self.vocabulary, value)
