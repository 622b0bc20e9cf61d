import math
from collections import Counter
from itertools import groupby, product

import pytest
import torch

from runner.decoders import CTCDecoder
from runner.encoders import EmbeddedSequence, RecurrentEncoder, SequenceSplitter
from runner.runners import CTCDebugRunner, PlainRunner
from runner.vocabulary import Vocabulary
from tests.support import (
    VOCABULARY,
    accuracy_after_training,
    assert_padding_changes_nothing,
    compute,
    sentences,
)

MERGING = pytest.mark.parametrize("merge", [True, False])
TWO = Vocabulary(["a", "b"])


def small(**options):
    return CTCDecoder(EmbeddedSequence(VOCABULARY, "source", 8), TWO, "target", **options)


def collapsed(path, merge):
    tokens = [token for token, _ in groupby(path)] if merge else path
    return tuple(token for token in tokens if token != "<BLANK>")


def all_texts(decoder, source):
    """The probability of each output, summed over all the paths that give it."""
    (frames,) = compute([decoder.frames], {"source": [source]})
    rows = frames.values[0, : len(source), 3:].exp().tolist()
    classes, texts = ["<unk>", "a", "b", "<BLANK>"], Counter()
    for path in product(range(4), repeat=len(source)):
        text = collapsed([classes[each] for each in path], decoder.merge_repeated_outputs)
        texts[text] += math.prod(row[each] for row, each in zip(rows, path, strict=True))
    return texts


@MERGING
def test_learns_to_drop_a_letter(merge):
    def task(count, seed):
        source = sentences(count, seed)
        return {"source": source, "target": [[x for x in each if x != "a"] for each in source]}

    encoder = RecurrentEncoder(EmbeddedSequence(VOCABULARY, "source", 16), [(32, "forward")])
    split = SequenceSplitter(encoder, 2)
    decoder = CTCDecoder(split, VOCABULARY, "target", merge_repeated_outputs=merge, beam_width=2)
    runner = PlainRunner("out", decoder)
    assert accuracy_after_training(decoder, runner, task(300, 0), task(40, 1), 80, 3e-2) > 0.9


@MERGING
@pytest.mark.parametrize("target", ["", "a", "a a", "a b b", "a a a", "a b a b a"])
def test_the_loss_sums_all_paths_and_skips_what_cannot_fit(merge, target):
    decoder, source = small(merge_repeated_outputs=merge), list("abcd")
    (loss,) = compute([decoder.cost], {"source": [source], "target": [target]})
    expected = -math.log(all_texts(decoder, source)[tuple(target.split())] or 1)
    assert (float(loss.total), loss.size) == (pytest.approx(expected, rel=1e-4), 1)


def test_repeated_targets_are_merged():
    decoder = small(merge_repeated_targets=True)
    (loss,) = compute([decoder.cost], {"source": ["a b c"], "target": ["a a <pad> a b b"]})
    assert math.exp(-loss.total) == pytest.approx(all_texts(decoder, list("abc"))["a", "b"], 1e-4)


@MERGING
def test_a_wide_beam_finds_the_likeliest_text(merge):
    decoder = small(merge_repeated_outputs=merge, beam_width=200)
    source = sentences(15, shortest=0, longest=4)
    found = PlainRunner("out", decoder).outputs(*compute([decoder.decoded], {"source": source}))
    assert found == [list(all_texts(decoder, each).most_common(1)[0][0]) for each in source]


@MERGING
def test_greedy_search_collapses_the_frames_of_the_debug_runner(merge):
    decoder, source = small(merge_repeated_outputs=merge), sentences(20, shortest=0)
    ids, frames = compute([decoder.decoded, decoder.frames], {"source": source})
    paths = CTCDebugRunner("frames", decoder).outputs(frames)
    assert list(map(len, paths)) == list(map(len, source))
    assert PlainRunner("out", decoder).outputs(ids) == [list(collapsed(x, merge)) for x in paths]


@MERGING
def test_padding_and_precision_change_little(merge):
    cost = small(merge_repeated_outputs=merge).cost
    data = {"source": ["", "", "a b c d e", "a", "b c"], "target": ["", "a", "a b", "a b", ""]}
    assert_padding_changes_nothing(cost, data)
    (exact,) = compute([cost], data)
    with torch.autocast("cpu", torch.bfloat16):
        (reduced,) = compute([cost], data)
    assert float(reduced.total) == pytest.approx(float(exact.total), rel=0.05)
