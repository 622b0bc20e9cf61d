"""Users' own recurrent steps, the values that parts expose, and losses on those values."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from runner.attention import Attention, HierarchicalMultiAttention
from runner.decoders import BeamSearchDecoder, Decoder, WordAlignmentDecoder, empty_initial_state
from runner.encoders import EmbeddedSequence, ScanEncoder, SentenceEncoder
from runner.errors import SettingError
from runner.graph import Graph
from runner.runners import GreedyRunner, RepresentationRunner, WordAlignmentRunner
from runner.search._decoding import token_log_probs
from runner.trainers import CrossEntropyTrainer, ExposedValueObjective, GenericTrainer
from tests.support import (
    VOCABULARY,
    Project,
    accuracy_after_training,
    adam,
    assert_padding_changes_nothing,
    compute,
    fit,
    reversal,
)

MANUAL = (Path(__file__).parents[2] / "docs" / "recurrence.md").read_text(encoding="utf-8")


class Lstm(torch.nn.Module):
    def __init__(self, input_size, size):
        super().__init__()
        self.cell = torch.nn.LSTMCell(input_size, size)

    def forward(self, input, c, h):
        h, c = self.cell(input, (h, c))
        return {"c": c, "h": h, "output": h, "energy": h.square().sum(dim=1)}


def embedded(**options):
    return EmbeddedSequence(VOCABULARY, "source", 12, **options)


def decoder_of(encoder, attention=None, **options):
    attention = attention or Attention(encoder)
    attention.name = "attention"
    options |= {"embedding_size": 12, "rnn_size": 24, "attentions": [attention]}
    return Decoder([encoder], VOCABULARY, "target", 8, **options)


def stepping(**options):
    return decoder_of(ScanEncoder(embedded(), Lstm, 12, "bidirectional"), rnn_cell=Lstm, **options)


def data(count=8):
    examples = reversal(count)
    examples["links"] = [np.eye(len(each))[::-1] for each in examples["source"]]
    examples["source"][1] = []
    return examples


def test_steps_learn_as_encoder_and_as_cell():
    decoder = stepping()
    train, test = reversal(1000, longest=2), reversal(50, seed=1, longest=2)
    runner = GreedyRunner("target", decoder)
    assert accuracy_after_training(decoder, runner, train, test, 130, 2e-2) >= 0.9


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_function_is_a_step(direction):
    encoder = ScanEncoder(embedded(), lambda x, total: {"total": total + x}, None, direction)
    inputs, encoded = compute([encoder.input_sequence, encoder], data())
    assert_close(encoded.output, inputs.values.sum(dim=1))


@pytest.mark.parametrize("feeding", [False, True])
def test_a_step_as_cell_ignores_padding_and_serves_a_beam(feeding):
    decoder = stepping(attention_on_input=feeding)
    assert_padding_changes_nothing(decoder.cost, data())
    search = BeamSearchDecoder(decoder, 3, length_normalization=0.0)
    decoding, found = compute([decoder, search.hypotheses], reversal(6))
    forced = token_log_probs(decoding, found.tokens[:, 2]).sum(dim=1)
    assert_close(found.scores[:, 2], forced, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("step", [torch.tanh, torch.nn.Tanh()])
def test_a_step_without_a_state_is_refused(step):
    with pytest.raises(SettingError, match="takes no state"):
        ScanEncoder(embedded(), step)


def test_objectives_on_exposed_values_ignore_padding():
    decoder = stepping(attention_on_input=True)
    for part, name in (
        (decoder, "attention"),
        (decoder, "energy"),
        (decoder.encoders[0], "backward_c"),
    ):
        assert_padding_changes_nothing(ExposedValueObjective(part, name, torch.exp).loss, data())
    (loss,) = compute([ExposedValueObjective(decoder, "attention").loss], reversal(8))
    assert float(loss.total / loss.size) == pytest.approx(1)


def test_an_entropy_objective_sharpens_attention():
    decoder = decoder_of(SentenceEncoder(VOCABULARY, "source", 12, 12))
    objective = ExposedValueObjective(decoder, "attention", torch.special.entr)
    trainer = GenericTrainer([objective]).configure(optimizer=adam(3e-2))
    runner = RepresentationRunner("weights", decoder, "train_attention")
    outputs, _ = fit(trainer, [runner], reversal(200), reversal(9, seed=1, shortest=4), steps=30)
    assert np.concatenate([each.max(axis=1) for each in outputs["weights"]]).mean() > 0.9


def test_the_cost_and_the_objectives_share_one_pass_and_leave_nothing_behind():
    decoder, calls = decoder_of(encoder := SentenceEncoder(VOCABULARY, "source", 12, 12)), []
    decoder.cell.register_forward_hook(lambda *_: calls.append(1))
    alignment = WordAlignmentDecoder(encoder, decoder, "links")
    nodes = [decoder.cost, alignment.cost, ExposedValueObjective(decoder, "attention").loss]
    graph = Graph(nodes)
    before = [set(vars(each)) for each in graph.modules()]
    compute(nodes, data(), graph=graph)
    assert len(calls) == 1
    assert [set(vars(each)) for each in graph.modules()] == before


def test_alignment_is_learnt():
    decoder = decoder_of(encoder := SentenceEncoder(VOCABULARY, "source", 12, 12))
    trainer = CrossEntropyTrainer([decoder, WordAlignmentDecoder(encoder, decoder, "links")])
    # Reversing needs the opposite alignment, so only the alignment's loss can teach this one.
    train = reversal(500, shortest=2, longest=2) | {"links": [np.eye(2)] * 500}
    runner = WordAlignmentRunner("aligned", decoder.attentions[0], decoder)
    test = reversal(9, seed=1, shortest=2, longest=2)
    outputs, _ = fit(trainer.configure(optimizer=adam()), [runner], train, test, steps=70)
    assert_close(
        np.array(outputs["aligned"])[:, :, :2], np.float32([np.eye(2)] * 9), atol=0.1, rtol=0
    )


def test_the_alignment_cost_skips_a_start_symbol_and_links_past_the_end():
    encoder = embedded(add_start_symbol=True)
    inner = Attention(encoder)
    decoder = decoder_of(
        encoder, HierarchicalMultiAttention([inner], 8), encoder_projection=empty_initial_state
    )
    cost = WordAlignmentDecoder(encoder, decoder, "links").cost
    links = np.zeros((9, 9))
    links[0, 1] = links[1, 7] = links[8, 0] = 1
    example = {"source": ["a b"], "target": ["b a"], "links": [links]}
    loss, trace = compute([cost, decoder.train_trace], example)
    assert_close(loss.total, -trace.exposed[inner.name][0, 0, 2].log())
    assert loss.size == 1
    assert_padding_changes_nothing(cost, data())


@pytest.mark.parametrize(
    ("links", "message"),
    [(["0-1"], "expected a number"), ([1, 0], r"shape \[2\]"), ([[-1]], "at least 0")],
)
def test_unfit_alignments_are_refused(links, message):
    decoder = decoder_of(encoder := SentenceEncoder(VOCABULARY, "source", 12, 12))
    with pytest.raises(SettingError, match=message):
        compute(
            [WordAlignmentDecoder(encoder, decoder, "links").cost], reversal(1) | {"links": [links]}
        )


@pytest.fixture
def documented(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    (tmp_path / "cells.py").write_text(re.findall(r"```python\n(.*?)```", MANUAL, re.S)[1])
    kept = re.sub(
        r"\[(encoder|decoder|trainer)\]\n.*?\n\n", "", project.ini.read_text(), flags=re.S
    )
    project.ini.write_text("\n".join([kept, *re.findall(r"```ini\n(.*?)```", MANUAL, re.S)]))
    project.edit("[<greedy>]", "[<greedy>, <inspect>]")
    project.edit('"out/test.out")', '"out/test.out"), ("inspected", "out/inspected.npz")')
    return project


def test_the_manual_runs(documented):
    exec(re.findall(r"```python\n(.*?)```", MANUAL, re.S)[0], {})
    documented.experiment("main.epochs=1").train()
    written = np.load("out/inspected.npz")
    assert written["encoder.gate"].shape == (10, 5, 16)
    assert written["decoder.attention"][:, 0].sum(axis=1) == pytest.approx(1, abs=1e-5)


def test_a_module_with_a_section_and_a_file_of_links_train(documented):
    documented.edit("step=cells.Gated", "step=<cell>")
    documented.edit("<cost>, <sharp>", "<cost>, <sharp>, <aligned>")
    documented.edit('"target"]', '"target", "pairs", "links"]')
    documented.edit('"train.tgt"]', '"train.tgt", "train.ali", (<matrices>, "pairs")]')
    documented.write("train.ali", ["0-1 1-0"] * 160)
    documented.append(
        "[cell]\nclass=cells.Gated\ninput_size=32\nsize=16\n"
        "[matrices]\nclass=processors.alignment.WordAlignmentPreprocessor\n"
        "source_len=3\ntarget_len=12\n"
        "[aligned]\nclass=trainers.CostObjective\ndecoder=<alignment>\n"
        "[alignment]\nclass=decoders.word_alignment_decoder.WordAlignmentDecoder\n"
        'encoder=<encoder>\ndecoder=<decoder>\ndata_id="links"'
    )
    documented.experiment("main.epochs=1").train()
    weights = documented.weights()
    ahead, back = (weights[f"encoder.layers.{each}.step.layer.weight"] for each in (0, 1))
    assert not torch.equal(ahead, back)
    assert "alignment/cost" in documented.lines("out/metrics.jsonl")[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["gate",', '["gaet",', "'gate'"),
        ('value="attention"', 'value="atention"', "'attention'"),
        ("function=torch.special.entr", "function=torch.sum", "argument's shape"),
        ("rnn_cell=cells.Gated", 'rnn_cell="GUR"', "GRU"),
        ("step=cells.Gated", "step=torch.nn.Bilinear", "cannot be made from"),
        ('series="inspected"', 'series="inspected"\nselect_session=1', "no model 1"),
    ],
)
def test_a_check_finds_mistakes_at_their_lines(documented, old, new, message):
    line = documented.edit(old, new)
    (found,) = [each for each in documented.diagnostics() if each.severity == "error"]
    assert message in str(found)
    assert found.location.line == line
