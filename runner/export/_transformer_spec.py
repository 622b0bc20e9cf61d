"""A standard Transformer as the variables and options of CTranslate2's `TransformerSpec`."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from runner._extras import require
from runner.decoders import AutoregressiveDecoder, TransformerDecoder
from runner.encoders import EmbeddedSequence, TransformerEncoder
from runner.errors import Setting, SettingError
from runner.graph import Part
from runner.nn import sinusoids

# CTranslate2 has another formula for the position signal, so it gets ours as a table.
POSITIONS = 1024

_Variables = Iterator[tuple[str, Tensor]]
_SomePart = TypeVar("_SomePart", bound=Part)


def standard_parts(
    given: AutoregressiveDecoder,
) -> tuple[EmbeddedSequence, TransformerEncoder, TransformerDecoder]:
    """The model's three parts, if the spec can express them."""
    decoder = _exactly(TransformerDecoder, given)
    if len(decoder.encoders) != 1:
        raise _refusal(decoder, "encoders", f"it has {len(decoder.encoders)} encoders, and not one")
    encoder = _exactly(TransformerEncoder, decoder.encoders[0])
    source = _exactly(EmbeddedSequence, encoder.input_sequence)
    first: Any = encoder.layers[0]
    own: Any = decoder.layers[0]
    across, heads = own.encoder_attention, first.self_attention.heads
    same = f"all attentions must have the encoder's {heads} heads"
    for part, argument, is_fault, reason in (
        (decoder, "n_heads_self", own.self_attention.heads != heads, same),
        (decoder, "n_heads_enc", across.attentions[0].heads != heads, same),
        (encoder, "target_space_id", encoder.target_space_id is not None, "it has a target space"),
        (encoder, "use_positional_encoding", not encoder.use_positional_encoding, "no positions"),
        (encoder, None, hasattr(first, "cross_attention"), "it attends to another encoder"),
        (decoder, "n_heads_hier", across.over_contexts is not None, "hierarchical attention"),
    ):
        if is_fault:
            raise _refusal(part, argument, reason)
    return source, encoder, decoder


def spec_of(
    source: EmbeddedSequence, encoder: TransformerEncoder, decoder: TransformerDecoder
) -> Any:
    specs = require("ctranslate2", "export").specs
    first: Any = encoder.layers[0]
    layers = len(encoder.layers), len(decoder.layers)
    spec = specs.TransformerSpec.from_config(layers, first.self_attention.heads)
    for path, tensor in [*_encoder(source, encoder), *_decoder(decoder)]:
        *owners, name = path.split("/")
        setattr(reduce(_child, owners, spec), name, tensor.detach().numpy().copy())
    spec.encoder.scale_embeddings = source.scale_embeddings_by_depth
    spec.decoder.scale_embeddings = decoder._scale != 1
    spec.config.layer_norm_epsilon = decoder.final_norm.eps
    spec.config.add_source_bos = source.fields[0].add_start
    spec.config.add_source_eos = source.fields[0].add_end
    spec.register_source_vocabulary(source.vocabulary.words)
    spec.register_target_vocabulary(decoder.vocabulary.words)
    spec.validate()
    return spec


def _exactly(kind: type[_SomePart], part: Part) -> _SomePart:
    """A subclass may compute anything."""
    if not isinstance(part, kind) or type(part) is not kind:
        raise _refusal(part, None, f"it is a {type(part).__name__}, and not a {kind.__name__}")
    return part


def _refusal(part: Part, argument: str | None, reason: str) -> SettingError:
    message = f"'{part.name}' cannot be exported to CTranslate2: {reason}"
    return SettingError(message, Setting(part, argument))


def _child(owner: Any, name: str) -> Any:
    return owner[int(name)] if name.isdigit() else getattr(owner, name)


def _encoder(source: EmbeddedSequence, encoder: TransformerEncoder) -> _Variables:
    yield "encoder/embeddings/0/weight", source.tables[0].weight
    yield from _ends("encoder", encoder)
    for number, layer in enumerate(encoder.layers):
        yield from _own_sublayers(f"encoder/layer/{number}", layer)


def _decoder(decoder: TransformerDecoder) -> _Variables:
    yield "decoder/embeddings/weight", decoder.table.weight
    yield from _ends("decoder", decoder)
    yield from _linear(
        "decoder/projection", decoder.table if decoder.tie_embeddings else decoder.output
    )
    for number, layer in enumerate(decoder._layers()):
        yield from _own_sublayers(f"decoder/layer/{number}", layer)
        path, across = f"decoder/layer/{number}/attention", layer.encoder_attention
        (attention,) = across.attentions
        yield from _norm(path, across.norms[0])
        yield from _linear(f"{path}/linear/0", attention.query)
        yield from _linear(f"{path}/linear/1", attention.key, attention.value)
        yield from _linear(f"{path}/linear/2", attention.output)


def _ends(path: str, stack: TransformerEncoder | TransformerDecoder) -> _Variables:
    positions = sinusoids(0, POSITIONS, stack.size, torch.device("cpu"))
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


def _norm(owner: str, norm: Any) -> _Variables:
    yield f"{owner}/layer_norm/gamma", norm.weight
    yield f"{owner}/layer_norm/beta", norm.bias


def _linear(path: str, *layers: Any) -> _Variables:
    """One product, with the layers' outputs side by side."""
    yield f"{path}/weight", torch.cat([layer.weight for layer in layers])
    if getattr(layers[0], "bias", None) is not None:
        yield f"{path}/bias", torch.cat([layer.bias for layer in layers])
