"""Writing a Transformer for CTranslate2, and comparing the two."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from runner._extras import require
from runner.dataset import BatchingScheme
from runner.decoders import AutoregressiveDecoder, BeamSearchDecoder
from runner.errors import RunnerError
from runner.experiment._inputs import decoder_of
from runner.experiment._model import Model
from runner.export._transformer_spec import POSITIONS, spec_of, standard_parts
from runner.feeding import Field
from runner.feeding._corpus import Corpus
from runner.graph import Fetch
from runner.runners import Runner, SamplingRunner
from runner.search import Decoding
from runner.vocabulary import END, PAD
from runner.vocabulary._subwords import Subwords

# In the log-probability of a token: the greatest difference in float32, and the mean in int8.
_TOLERANCE = {"float32": 0.005, "int8": 0.1}


def _narrow_to_7_bits(variables: dict[str, Any]) -> None:
    """A CPU without VNNI sums pairs of products in 16 bits, which 8-bit weights overflow."""
    for name, scale in variables.items():
        if name.endswith("weight_scale"):
            weight = variables[name.removesuffix("_scale")].numpy()
            weight[:] = np.rint(weight * (63 / 127))
            scale.numpy()[:] *= 63 / 127


class CTranslate2:
    kind = "ctranslate2"

    def __init__(self, model: Model, runner: Runner, int8: bool) -> None:
        decoder = decoder_of(runner)
        assert isinstance(decoder, AutoregressiveDecoder)
        self._parts = self._source, _, self._decoder = standard_parts(decoder)
        self._model, self._runner, self._type = model, runner, "int8" if int8 else "float32"
        self._field = self._source.fields[0]
        self.fields: list[Field] = [self._field]
        self.left_out = ["sampling"] * isinstance(runner, SamplingRunner)
        if (limit := self._field.max_length) and self._field.add_end:
            self.left_out.append(f"cutting </s> off sources of {limit} tokens or more")

    def write(self, folder: Path, corpus: Corpus) -> dict[str, Any]:
        """Returns what a user of the folder must know."""
        spec = spec_of(*self._parts)
        spec.optimize(quantization=self._type)
        if self._type == "int8":
            _narrow_to_7_bits(spec.variables())
        spec.save(str(folder))
        usage: dict[str, Any] = {"compute_type": self._type}
        for side, part in ("source", self._source), ("target", self._decoder):
            vocabulary = part.vocabulary
            usage[f"{side}_tokens"] = "characters" if vocabulary.segments else "words"
            if isinstance(vocabulary, Subwords):
                usage[f"{side}_tokens"] = f"{side}.spm"
                (folder / f"{side}.spm").write_bytes(vocabulary._model)
        options, search = self._greedy_options(), self._runner.decoder
        if isinstance(search, BeamSearchDecoder):
            options |= {"beam_size": search.beam_size, "max_decoding_length": search.max_steps}
        return usage | {"options": options}

    def verify(self, folder: Path, corpus: Corpus) -> tuple[int, float, float]:
        """Both search greedily, and both score our outputs."""
        sources, outputs, scores = self._ours(corpus)
        if not sources:
            raise RunnerError("there is no example to verify the export on: all are empty or cut")
        ctranslate2 = require("ctranslate2", "export")
        translator = ctranslate2.Translator(str(folder), compute_type=self._type)
        found = translator.translate_batch(sources, **self._greedy_options())
        agreement = fmean(a.hypotheses[0] == b for a, b in zip(found, outputs, strict=True))
        scored = translator.score_batch(sources, outputs, max_input_length=0)
        pairs = zip(scored, scores, strict=True)
        gaps = np.abs(np.concatenate([np.subtract(a.log_probs[: len(b)], b) for a, b in pairs]))
        difference = float(gaps.mean() if self._type == "int8" else gaps.max())
        if not difference <= _TOLERANCE[self._type]:
            raise RunnerError(
                f"the export's log-probabilities differ from the model's by {difference:.3g}, "
                f"and {_TOLERANCE[self._type]} is allowed; nothing was written",
                "export it without int8" if self._type == "int8" else None,
            )
        return len(sources), agreement, difference

    def _greedy_options(self) -> dict[str, Any]:
        words, field = self._decoder.vocabulary.words, self._field
        return {
            "beam_size": 1,
            "max_input_length": min(field.max_length or POSITIONS, POSITIONS - 1) + field.add_start,
            "min_decoding_length": 0,
            "max_decoding_length": min(self._decoder.max_output_len, POSITIONS),
            "suppress_sequences": [[words[id_]] for id_ in self._decoder._banned],
        }

    def _ours(self, corpus: Corpus) -> tuple[list[list[str]], list[list[str]], list[list[float]]]:
        """Each source and its greedy output as tokens, and the output's log-probabilities."""
        decoder, field = self._decoder, self._field
        fetch = Fetch(self._log_probabilities, decoding=decoder, tokens=decoder.decoded)
        sources, outputs, scores = [], [], []
        for batch in corpus.batches(BatchingScheme(batch_tokens=2048)):
            with torch.no_grad():
                values = self._model.graph(batch, [field, decoder.decoded, fetch])
            for source, output, each in zip(*(value.tolist() for value in values), strict=True):
                source = [id_ for id_ in source if id_ != PAD]
                is_cut = len(source) >= min(field.max_length or POSITIONS, POSITIONS - 1)
                source = source[field.add_start : len(source) - field.add_end]
                output = [id_ for id_ in output if id_ != PAD]
                if source and not is_cut and len(output) < POSITIONS:
                    sources.append([field.vocabulary.words[id_] for id_ in source])
                    outputs.append([decoder.vocabulary.words[id_] for id_ in output if id_ != END])
                    scores.append(each[: len(output)])
        return sources, outputs, scores

    def _log_probabilities(self, decoding: Decoding, tokens: torch.Tensor) -> torch.Tensor:
        logits = self._decoder.logits(decoding.force(tokens))
        return logits.log_softmax(dim=2).gather(2, tokens[..., None])[..., 0]
