"""Each faster path of generation gives what reading the whole sequence again gives."""

import pytest
import torch

from runner.decoders import PretrainedDecoder
from runner.graph import PassOptions
from runner.hardware import Hardware
from runner.search import beam_search
from runner.search._single import greedy_search
from tests.pretrained.tiny import ARCHITECTURES, PAIRS, save_base

PROMPTS = [*PAIRS, "red", "red and green"]


def prepared(kind, adapter=None, dtype=torch.float32, template=False, **sizes):
    folder = save_base("base", kind, **sizes)
    decoder = PretrainedDecoder(folder, "answer", "prompt", adapter, chat_template=template)
    decoder.prepare(Hardware(torch.device("cpu"), dtype, 1))
    return decoder.eval()


def decoding(decoder, prompts=PROMPTS):
    return decoder(decoder.prompts.collate(decoder.prompts.encode(prompts)), PassOptions())


def searches(decoder, steps=8):
    return greedy_search(decoding(decoder), steps), beam_search(decoding(decoder), 3, steps)


def paths(decoder):
    return [type(each).__name__ for each in decoder.generator.paths]


def assert_all_paths_agree(decoder, steps=8):
    found = []
    while decoder.generator.paths:
        found.append(searches(decoder, steps))
        del decoder.generator.paths[0]
    for each in found[:-1]:
        torch.testing.assert_close(each, found[-1], rtol=1e-4, atol=1e-4)
    return found[-1]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_batched_equals_single_and_cached_equals_uncached(kind):
    decoder = prepared(kind)
    assert "_OwnCache" in paths(decoder)
    singles = [greedy_search(decoding(decoder, [each]), 8) for each in PROMPTS[:2]]
    greedy, _ = assert_all_paths_agree(decoder)
    for row, single in enumerate(singles):
        assert torch.equal(single.tokens[0], greedy.tokens[row, :, : single.tokens.shape[2]])
        assert single.scores.item() == pytest.approx(greedy.scores[row].item(), abs=1e-4)


def test_a_row_at_the_position_limit_ends_and_the_others_go_on():
    decoder = prepared("gpt2", n_positions=32)
    lengths = [len(each) for each in decoder.prompts.encode(PROMPTS)]
    greedy, _ = assert_all_paths_agree(decoder, steps=12)
    written = (greedy.tokens[:, 0] != decoder.pad_id).sum(dim=1).tolist()
    assert written[:4] == [min(12, 32 - each + 1) for each in lengths[:4]]
    assert written[3] < written[0]
