"""A trained Transformer as the variables and options of CTranslate2's `TransformerSpec`.

Nothing here imports CTranslate2, which may live in another environment. `ctranslate2_side.py`
turns what `write_description` leaves into a model.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.decoders import TransformerDecoder
from runner.encoders import EmbeddedSequence, TransformerEncoder
from runner.nn import sinusoids

# CTranslate2 has another formula for the position signal, so it gets ours as a table.
_POSITIONS = 1024

_Variables = Iterator[tuple[str, Tensor]]


def write_description(decoder: TransformerDecoder, folder: Path) -> None:
    """Write `variables.npz`, by path in the spec, and `description.json`."""
    encoder = _encoder_of(decoder)
    source = encoder.input_sequence
    description = {
        "layers": [len(encoder.layers), len(decoder.layers)],
        "heads": decoder.layers[0].self_attention.heads,
        "scale_embeddings": [source.scale_embeddings_by_depth, decoder._scale != 1],
        "config": {
            "layer_norm_epsilon": decoder.final_norm.eps,
            "add_source_bos": source.fields[0].add_start,
            "add_source_eos": source.fields[0].add_end,
        },
        "source_vocabulary": source.vocabulary.words,
        "target_vocabulary": decoder.vocabulary.words,
    }
    variables = dict([*_encoder(encoder), *_decoder(decoder)])
    arrays: dict[str, Any] = {path: each.detach().cpu().numpy() for path, each in variables.items()}
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "variables.npz", **arrays)
    (folder / "description.json").write_text(json.dumps(description), encoding="utf-8")


def _encoder_of(decoder: TransformerDecoder) -> TransformerEncoder:
    """The only encoder, if the spec can express the model."""
    if not isinstance(decoder, TransformerDecoder) or len(decoder.encoders) != 1:
        raise ValueError("CTranslate2 needs a Transformer decoder with one encoder")
    (encoder,) = decoder.encoders
    if not isinstance(encoder, TransformerEncoder):
        raise ValueError("CTranslate2 needs a Transformer encoder")
    first, across = encoder.layers[0], decoder.layers[0].encoder_attention
    attentions = first.self_attention, decoder.layers[0].self_attention, *across.attentions
    heads = {each.heads for each in attentions}
    unsupported = {
        "an input other than one embedded sequence": type(encoder.input_sequence)
        is not EmbeddedSequence,
        "target_space_id": encoder.target_space_id is not None,
        "an encoder without positions": not encoder.use_positional_encoding,
        "cross-attention in the encoder": hasattr(first, "cross_attention"),
        "hierarchical attention": across.over_contexts is not None,
        "one head, or differing numbers of heads": len(heads) > 1 or heads == {1},
    }
    if found := [what for what, is_there in unsupported.items() if is_there]:
        raise ValueError(f"the model cannot be converted, since it has {found[0]}")
    return encoder


def _encoder(encoder: TransformerEncoder) -> _Variables:
    yield "encoder/embeddings/0/weight", encoder.input_sequence.tables[0].weight
    yield from _ends("encoder", encoder)
    for number, layer in enumerate(encoder.layers):
        yield from _own_sublayers(f"encoder/layer/{number}", layer)


def _decoder(decoder: TransformerDecoder) -> _Variables:
    yield "decoder/embeddings/weight", decoder.table.weight
    yield from _ends("decoder", decoder)
    yield from _linear(
        "decoder/projection", decoder.table if decoder.tie_embeddings else decoder.output
    )
    for number, layer in enumerate(decoder.layers):
        yield from _own_sublayers(f"decoder/layer/{number}", layer)
        path, across = f"decoder/layer/{number}/attention", layer.encoder_attention
        (attention,) = across.attentions
        yield from _norm(path, across.norms[0])
        yield from _linear(f"{path}/linear/0", attention.query)
        yield from _linear(f"{path}/linear/1", attention.key, attention.value)
        yield from _linear(f"{path}/linear/2", attention.output)


def _ends(path: str, stack: TransformerEncoder | TransformerDecoder) -> _Variables:
    positions = sinusoids(0, _POSITIONS, stack.size, torch.device("cpu"))
    yield f"{path}/position_encodings/encodings", positions
    yield from _norm(path, stack.final_norm)


def _own_sublayers(path: str, layer: Any) -> _Variables:
    """Self-attention and the feed-forward sublayer, which both stacks have."""
    own = layer.self_attention
    yield from _norm(f"{path}/self_attention", layer.self_norm)
    yield from _linear(f"{path}/self_attention/linear/0", own.query, own.key, own.value)
    yield from _linear(f"{path}/self_attention/linear/1", own.output)
    yield from _norm(f"{path}/ffn", layer.feed_forward_norm)
    yield from _linear(f"{path}/ffn/linear_0", layer.feed_forward.expand)
    yield from _linear(f"{path}/ffn/linear_1", layer.feed_forward.contract)


def _norm(owner: str, norm: nn.LayerNorm) -> _Variables:
    yield f"{owner}/layer_norm/gamma", norm.weight
    yield f"{owner}/layer_norm/beta", norm.bias


def _linear(path: str, *layers: Any) -> _Variables:
    """One product, with the layers' outputs side by side."""
    yield f"{path}/weight", torch.cat([layer.weight for layer in layers])
    if getattr(layers[0], "bias", None) is not None:
        yield f"{path}/bias", torch.cat([layer.bias for layer in layers])
