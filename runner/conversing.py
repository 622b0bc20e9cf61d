"""A language model's replies, handed over as they are written: for the server and the terminal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from runner.dataset import Dataset, InMemory
from runner.decoders import PretrainedDecoder
from runner.feeding import Corpus
from runner.graph import Fetch, PassOptions
from runner.inference import Predictor, decoder_of, room_after
from runner.nn import fixed_weights, sample_logits
from runner.search import Decoding, ensemble

# A tokenizer writes this for the first bytes of a character whose last are still to come.
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# A lower temperature is greedy search in effect, and dividing by it could overflow.
_COLDEST = 1e-4


@dataclass(eq=False)
class Reply:
    """One answer: how it is to be written, and how far it has got.

    Attributes:
        prompt: A conversation or a text.
        max_tokens: The most tokens to write, counting the stop token.
        tell: Gets each new piece of text. By the last call, `finish_reason` is set.
        temperature: 0 takes the likeliest token.
        stops: Texts before which the answer ends.
        finish_reason: "stop" or "length", once it has ended.
        is_wanted: Any thread may clear this, and the reply is dropped at its next token.
    """

    prompt: Any
    max_tokens: int
    tell: Callable[[str], None]
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stops: Sequence[str] = ()
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    is_wanted: bool = True

    def extend(self, text: str, has_ended: bool) -> None:
        """Take the text of all the tokens so far, and tell the part that can no longer change."""
        if not has_ended:
            text = text.rstrip(_INCOMPLETE)
        places = [place for each in self.stops if (place := text.find(each)) >= 0]
        if places or has_ended:
            text, self.finish_reason = text[: min(places, default=None)], "stop"
        elif len(self.tokens) >= self.max_tokens:
            self.finish_reason = "length"
        else:
            text = without_start_of(self.stops, text)
        piece = text[len(self.text) :]
        self.text += piece
        self.tell(piece)


def without_start_of(marks: Sequence[str], text: str) -> str:
    """The text without an ending that may yet grow into one of the marks."""
    for start in range(max(0, len(text) - max(map(len, marks), default=0)), len(text)):
        if any(each.startswith(text[start:]) for each in marks):
            return text[:start]
    return text


def language_model_of(predictor: Predictor) -> PretrainedDecoder | None:
    """The pretrained decoder of the first runner that has one."""
    decoders = map(decoder_of, predictor.assembly.runners)
    return next((each for each in decoders if isinstance(each, PretrainedDecoder)), None)


class Replier:
    """Writes replies with a predictor's language model. Prompts skip the run's preprocessing."""

    def __init__(self, predictor: Predictor, decoder: PretrainedDecoder) -> None:
        self._predictor, self.decoder = predictor, decoder
        self.longest_token = max(map(len, decoder.tokenization.words))

    def measure(self, prompt: Any) -> tuple[int, int]:
        """A prompt's number of tokens, and how many fit after it. Raises `ExampleError`."""
        prompts = self.decoder.prompts
        (ids,) = prompts.encode([prompt])
        return len(ids), 0 if prompts.is_cut(ids) else room_after(self.decoder, len(ids))

    @torch.no_grad()
    def write(self, replies: Sequence[Reply]) -> None:
        """Write these replies as one batch. Each must fit the room that `measure` gives."""
        assembly, prompts = self._predictor.assembly, self.decoder.prompts
        fetch = Fetch.across_models(
            lambda decodings: self._follow(ensemble(decodings), list(replies)),
            decodings=self.decoder,
        )
        dataset = Dataset("input", {prompts.series: InMemory([each.prompt for each in replies])})
        with (
            assembly.active("replying"),
            assembly.blaming(None, "running the model"),
            assembly.hardware.autocast(),
            fixed_weights(self._predictor.int8),
        ):
            for graph in assembly.graph, *assembly.replicas:
                graph.eval()
            batch = Corpus(dataset, [prompts]).take(range(len(replies)))
            batch = batch.to(assembly.hardware.device)
            options = PassOptions(training_is_over=True)
            assembly.graph(batch, [fetch], assembly.replicas, options=options)

    def _follow(self, decoding: Decoding, live: list[Reply]) -> None:
        """Take steps until every reply has ended or is unwanted. Such a reply leaves the batch."""
        words, device = self.decoder.tokenization, decoding.empty.device
        # Each reply draws from a generator of its own, so that its neighbours do not change it.
        generators = {each: _generator(each.seed, device) for each in live}
        tokens = torch.full((len(live),), decoding.special.start, device=device)
        with decoding.without_gradients():
            while live:
                log_probs, decoding = decoding.advance(tokens, first=not live[0].tokens)
                pairs = zip(live, log_probs, strict=True)
                tokens = torch.stack([_choose(each, row, generators[each]) for each, row in pairs])
                tokens = decoding.with_one_end(tokens)
                for reply, token in zip(live, tokens.tolist(), strict=True):
                    reply.tokens.append(token)
                    reply.extend(words.decode(reply.tokens), token == decoding.special.end)
                going = [n for n, x in enumerate(live) if x.is_wanted and x.finish_reason is None]
                if 0 < len(going) < len(live):
                    rows = torch.tensor(going, device=device)
                    decoding, tokens = decoding.select(rows, rows), tokens[rows]
                live = [live[n] for n in going]


def _generator(seed: int | None, device: torch.device) -> torch.Generator:
    generator = torch.Generator(device)
    if seed is None:
        generator.seed()
        return generator
    return generator.manual_seed(seed % 2**64)


def _choose(reply: Reply, log_probs: Tensor, generator: torch.Generator) -> Tensor:
    if reply.temperature < _COLDEST or reply.top_p == 0:
        return log_probs.argmax()
    top_p = reply.top_p if reply.top_p < 1 else None
    return sample_logits(log_probs, reply.temperature, None, top_p, generator)
