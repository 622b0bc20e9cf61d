import pytest
import torch
from torch.testing import assert_close

from runner.attention import (
    CoverageAttention,
    FlatMultiAttention,
    HierarchicalMultiAttention,
    MultiHeadAttention,
    ScaledDotProdAttention,
    StatefulContext,
)
from runner.attention._base import Query
from runner.dataset import Dataset
from runner.decoders import BeamSearchDecoder, Decoder
from runner.encoders import EmbeddedSequence, SentenceEncoder
from runner.errors import SettingError
from runner.feeding._corpus import Corpus
from runner.graph import Graph
from runner.graph._graph import fields_of
from runner.runners import GreedyRunner
from runner.search._decoding import token_log_probs
from runner.vocabulary import START, UNKNOWN
from tests.support import (
    VOCABULARY,
    accuracy_after_training,
    assert_padding_changes_nothing,
    compute,
    reversal,
    sentences,
)


def encoder(series="source"):
    return SentenceEncoder(VOCABULARY, series, 12, 12)


def embedded(series):
    return EmbeddedSequence(VOCABULARY, series, 24)


def decoder_of(attention, rnn_size=24, embedding_size=12, **options):
    """It has no encoders, so all that it knows comes through the attention."""
    options |= {"rnn_size": rnn_size, "embedding_size": embedding_size}
    return Decoder([], VOCABULARY, "target", 6, attentions=[attention], **options)


def flat(**options):
    return FlatMultiAttention([embedded("source"), embedded("other")], 24, **options)


def hierarchical(**options):
    inner = [CoverageAttention(embedded("source")), MultiHeadAttention(2, embedded("other"))]
    return HierarchicalMultiAttention(inner, 24, **options)


SINGLE = {
    "coverage": lambda: CoverageAttention(encoder()),
    "multi-head": lambda: MultiHeadAttention(3, encoder()),
    "dot product": lambda: ScaledDotProdAttention(encoder()),
    "constant": lambda: StatefulContext(encoder()),
}
COMBINED = {
    "flat": flat,
    "flat, shared, sentinel": lambda: flat(share_attn_projections=True, use_sentinels=True),
    "hierarchical, shared": lambda: hierarchical(share_attn_projections=True),
    "hierarchical, sentinel": lambda: hierarchical(use_sentinels=True),
}
EVERY = SINGLE | COMBINED | {"values": lambda: MultiHeadAttention(2, encoder(), embedded("other"))}
every = pytest.mark.parametrize("make", EVERY.values(), ids=EVERY)


def data(count=8):
    examples = {**reversal(count), "other": sentences(count, seed=5, longest=7)}
    examples["source"][1] = examples["other"][1] = examples["other"][2] = []
    return examples


@pytest.mark.parametrize("make", SINGLE.values(), ids=SINGLE)
def test_learns_to_reverse(make):
    decoder = decoder_of(make())
    train, test = reversal(1000, longest=2), reversal(50, seed=1, longest=2)
    runner = GreedyRunner("target", decoder)
    assert accuracy_after_training(decoder, runner, train, test, steps=140) >= 0.9


@pytest.mark.parametrize("make", COMBINED.values(), ids=COMBINED)
def test_learns_a_task_that_needs_both_sources(make):
    def task(count, seed):
        source, other = (sentences(count, seed + each, 1, 1) for each in (0, 1))
        target = [one + two for one, two in zip(source, other, strict=True)]
        return {"source": source, "other": other, "target": target}

    decoder = decoder_of(make())
    runner = GreedyRunner("target", decoder)
    assert accuracy_after_training(decoder, runner, task(800, 0), task(50, 7), 70, 2e-2) >= 0.95


@every
def test_padding_changes_no_loss(make):
    assert_padding_changes_nothing(decoder_of(make()).cost, data())


@every
def test_cached_decoding_equals_uncached(make):
    decoder = decoder_of(make())
    (decoding,) = compute([decoder], data())
    tokens = torch.randint(UNKNOWN, len(VOCABULARY), (8, 4))
    tokens[:, 0], state = START, decoding.state
    whole, _ = decoder.step(decoding.memory, state, tokens)
    for time in range(4):
        cached, state = decoder.step(decoding.memory, state, tokens[:, time : time + 1])
        assert_close(cached[:, 0], whole[:, time], atol=1e-4, rtol=1e-4)


@every
def test_a_beam_scores_its_hypotheses_as_an_uncached_pass_does(make):
    decoder = decoder_of(make(), conditional_gru=True)
    search = BeamSearchDecoder(decoder, 3, length_normalization=0.0)
    decoding, found = compute(
        [decoder, search.hypotheses], reversal(6) | {"other": sentences(6, 3)}
    )
    for rank in range(3):
        forced = token_log_probs(decoding, found.tokens[:, rank]).sum(dim=1)
        assert_close(found.scores[:, rank], forced, atol=1e-4, rtol=1e-4)


@every
def test_every_parameter_of_a_copy_gets_a_finite_gradient_in_bfloat16(make):
    decoder = decoder_of(make(), attention_on_input=True)
    graph = Graph([decoder.cost])
    batch = Corpus(Dataset("data", data()), fields_of([decoder.cost])).take(range(8))
    with torch.autocast("cpu", torch.bfloat16):
        (loss,) = graph(batch, [decoder.cost], [replica := graph.replica()])
    loss.total.backward()
    assert all(each.grad.isfinite().all() for each in replica.parameters())


def attended(attention, encoders):
    """The first example's states, a random query of three positions, and the result."""
    decoder_of(attention)
    memory, *states = compute([attention, *encoders], {"source": ["a b c"], "other": ["d e"]})
    query = Query(torch.randn(1, 3, 24), torch.randn(1, 3, 24), torch.randn(1, 3, 12))
    result = attention.attend(memory, attention.initial_state(memory), query)
    return [each.values[0] for each in states], Query(*(each[0] for each in query)), result


def test_coverage_follows_its_formula():
    own = CoverageAttention(encoder(), max_fertility=3)
    (states,), query, result = attended(own, [own.encoder])
    fertility, covered = 3 * own.fertility(states).sigmoid(), torch.zeros(3, 1)
    for time in range(3):
        coverage = own.coverage.weight.T * covered / fertility
        weights = own.energy((own.key(states) + own.query(query.state[time]) + coverage).tanh())
        weights = weights.softmax(dim=0)
        assert_close(result.context[0, time], (weights * states).sum(dim=0))
        covered = covered + weights


def test_multi_head_is_torchs():
    own = MultiHeadAttention(3, encoder())
    (states,), query, result = attended(own, [own.keys_encoder])
    peer = torch.nn.MultiheadAttention(24, 3, bias=False)
    peer.in_proj_weight.data = torch.cat([own.query.weight, own.key.weight, own.value.weight])
    peer.out_proj.weight = own.output.weight
    assert_close((result.context[0], result.weights[0]), peer(query.state, states, states))


def test_flat_attention_with_a_sentinel_follows_its_formula():
    own = flat(use_sentinels=True)
    own.sources[1].bias.data += 1
    states, query, result = attended(own, own.encoders)
    gates = own.sentinel_gate(torch.cat([query.previous_state, query.input], dim=1)).sigmoid()
    for time, state in enumerate(query.state):
        vectors = [*states, (gates[time] * state)[None]]
        pairs = list(zip([*own.sources, own.sentinel], vectors, strict=True))
        energies = [own.energy((s.key(v) + own.query(state)).tanh()) + s.bias for s, v in pairs]
        weighted = torch.cat(energies).softmax(dim=0) * torch.cat([s.value(v) for s, v in pairs])
        assert_close(result.context[0, time], weighted.sum(dim=0))


def test_encoders_are_projected_once_for_a_whole_search():
    attention, calls = flat(), []
    attention.sources[0].key.register_forward_hook(lambda *_: calls.append(1))
    decoder = decoder_of(attention)
    compute([decoder.decoded, decoder.cost], data())
    assert len(calls) == 1


def test_widths_that_do_not_fit_are_refused():
    with pytest.raises(SettingError, match="among 5 heads"):
        MultiHeadAttention(5, encoder())
    with pytest.raises(SettingError, match=r"is 20, but .* has width 24"):
        decoder_of(ScaledDotProdAttention(encoder()), rnn_size=20)
    decoder_of(shared := hierarchical(use_sentinels=True))
    with pytest.raises(SettingError, match="embeddings of width 8 here"):
        decoder_of(shared, embedding_size=8)
