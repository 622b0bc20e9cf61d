import pytest
import torch
from torch.testing import assert_close

from runner import decoders
from runner.attention import Attention
from runner.dataset import Dataset
from runner.decoders import BeamSearchDecoder, Decoder, TransformerDecoder
from runner.encoders import (
    EmbeddedSequence,
    FactoredEncoder,
    RecurrentEncoder,
    SentenceEncoder,
    TransformerEncoder,
)
from runner.feeding import Corpus
from runner.graph import Graph, PassOptions, fields_of
from runner.runners import BeamSearchRunner, GreedyRunner
from runner.search._decoding import token_log_probs
from runner.trainers import CrossEntropyTrainer
from runner.vocabulary import END, START, UNKNOWN
from tests.support import (
    VOCABULARY,
    accuracy_after_training,
    adam,
    assert_padding_changes_nothing,
    compute,
    fit,
    reversal,
    sentences,
)


def embedded(series="source"):
    return EmbeddedSequence(VOCABULARY, series, 32, scale_embeddings_by_depth=True)


def transformer(sources=("source",), heads=4, **options):
    encoders = [TransformerEncoder(embedded(each), 48, 1, heads) for each in sources]
    options = {"embedding_size": 32, **options}
    return TransformerDecoder(encoders, VOCABULARY, "target", 48, heads, heads, 1, 8, **options)


def recurrent(encoder=None, **options):
    encoder = encoder or SentenceEncoder(VOCABULARY, "source", 12, 16)
    options = {"embedding_size": 12, "rnn_size": 24, "attentions": [Attention(encoder)], **options}
    return Decoder([encoder], VOCABULARY, "target", 8, **options)


def stacked():
    layers = [(16, "bidirectional", "LSTM"), (32, "backward"), (32, "forward", "NematusGRU")]
    return RecurrentEncoder(embedded(), layers, add_residual=True, add_layer_norm=True)


def crossing():
    encoder = TransformerEncoder(
        embedded(), 48, 1, 2, target_space_id=3, use_att_transform_bias=True,
        input_for_cross_attention=embedded(), n_cross_att_heads=2,
    )  # fmt: skip
    return TransformerDecoder(
        [encoder], VOCABULARY, "target", 48, 4, 4, 1, 8, embeddings_source=encoder.input_sequence
    )


MODELS = {
    "transformer": transformer,
    "untied, smoothed": lambda: transformer(tie_embeddings=False, label_smoothing=0.1),
    "cross-attending encoder": crossing,
    "gru": recurrent,
    "lstm, tied": lambda: recurrent(stacked(), rnn_cell="LSTM", tie_embeddings=True),
    "conditional": lambda: recurrent(
        conditional_gru=True,
        encoder_projection=decoders.nematus_projection(),
        output_projection=decoders.maxout_output(20),
    ),
    "input feeding": lambda: recurrent(
        FactoredEncoder([VOCABULARY] * 2, ["source"] * 2, [6, 6], 12),
        attention_on_input=True,
        rnn_size=None,
    ),
}
STRATEGIES = {
    name: lambda name=name: transformer(
        ("source", "other"),
        attention_combination_strategy=name,
        n_heads_hier=2 if name == "hierarchical" else None,
    )
    for name in ("serial", "parallel", "flat", "hierarchical")
}
EVERY = MODELS | STRATEGIES | {"one head": lambda: transformer(heads=1)}
every = pytest.mark.parametrize("make", EVERY.values(), ids=EVERY)


def data(count=24):
    examples = {**reversal(count), "other": sentences(count, seed=5)}
    examples["source"][1] = []
    return examples


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_learns_to_reverse(make):
    decoder = make()
    runner = BeamSearchRunner("target", BeamSearchDecoder(decoder, 2))
    train, test = reversal(2000, longest=3), reversal(50, seed=1, longest=3)
    assert accuracy_after_training(decoder, runner, train, test, steps=200) >= 0.9


class Inheriting(Decoder):
    pass


class Declaring(Decoder, short_rehearsal=True):
    pass


@pytest.mark.parametrize(("kind", "steps"), [(Decoder, 6), (Inheriting, 9), (Declaring, 6)])
def test_a_rehearsal_is_short_only_for_a_class_that_says_so(kind, steps):
    decoder = kind([], VOCABULARY, "target", 9, embedding_size=4, rnn_size=4)
    decoder.output.bias.data[END] = -100
    nodes = [decoder.decoded, decoder.targets]
    graph, batch = Graph(nodes), Corpus(Dataset("data", data()), fields_of(nodes)).take([0])
    assert graph(batch, nodes, options=PassOptions(rehearsal=True))[0].shape[1] == steps
    assert graph(batch, nodes)[0].shape[1] == 9


@pytest.mark.parametrize("make", STRATEGIES.values(), ids=STRATEGIES)
def test_learns_a_task_that_needs_both_sources(make):
    def task(count, seed):
        source, other = (sentences(count, seed + each, 1, 1) for each in (0, 1))
        target = [sorted(one + two) for one, two in zip(source, other, strict=True)]
        return {"source": source, "other": other, "target": target}

    decoder = make()
    runner = GreedyRunner("target", decoder)
    assert accuracy_after_training(decoder, runner, task(800, 0), task(50, 7), steps=120) >= 0.95


@every
def test_padding_changes_no_loss(make):
    decoder = make()
    assert_padding_changes_nothing(decoder.cost, data())
    ((together, mask),) = compute([decoder.xents], data())
    for index in range(0, 24, 5):
        ((alone, _),) = compute([decoder.xents], data(), [index])
        assert_close(together[index, mask[index]], alone[0], atol=1e-4, rtol=1e-4)


@every
def test_cached_decoding_equals_uncached(make):
    decoder = make()
    (decoding,) = compute([decoder], data())
    tokens = torch.randint(UNKNOWN, len(VOCABULARY), (24, 6))
    tokens[:, 0], state = START, decoding.state
    for time in range(1, 7):
        cached, state = decoder.step(decoding.memory, state, tokens[:, time - 1 : time])
        whole, _ = decoder.step(decoding.memory, decoding.state, tokens[:, :time])
        assert_close(cached[:, 0], whole[:, -1], atol=1e-4, rtol=1e-4)


@every
def test_a_beam_scores_its_hypotheses_as_an_uncached_pass_does(make):
    decoder = make()
    search = BeamSearchDecoder(decoder, 3, length_normalization=0.0)
    decoding, found = compute([decoder, search.hypotheses], reversal(6) | {"other": sentences(6)})
    for rank in range(3):
        forced = token_log_probs(decoding, found.tokens[:, rank]).sum(dim=1)
        assert_close(found.scores[:, rank], forced, atol=1e-4, rtol=1e-4)


def test_output_is_empty_only_where_all_inputs_are():
    decoder = transformer(("source", "other"), tie_embeddings=False)
    decoder.output.bias.data[END] = -50
    (ids,) = compute([decoder.decoded], {"source": [[], [], ["a"]], "other": [[], ["b"], []]})
    assert (ids[:, 0] == END).tolist() == [True, False, False]


@pytest.mark.parametrize("suppress", [False, True])
def test_suppress_unk(suppress):
    decoder = recurrent(suppress_unk=suppress)
    decoder.output.bias.data[UNKNOWN] = 50
    (ids,) = compute([decoder.decoded], reversal(4))
    assert (ids == UNKNOWN).any() != suppress


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["transformer", "conditional"])
def test_reduced_precision_learns_too(name, precision):
    decoder = MODELS[name]()
    trainer = CrossEntropyTrainer([decoder]).configure(optimizer=adam())
    task = reversal(200, longest=1)
    runners = [GreedyRunner("target", decoder)]
    outputs, _ = fit(trainer, runners, task, task, 40, batch_size=8, precision=precision)
    assert outputs["target"] == task["target"]
