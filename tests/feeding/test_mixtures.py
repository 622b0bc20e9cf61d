from collections import Counter
from dataclasses import replace

import pytest

from runner.dataset import BatchingScheme, Dataset, mix
from runner.feeding._corpus import Corpus
from runner.feeding._feed import TrainingFeed

TENS = BatchingScheme(batch_size=10)


def order(batches):
    return [index for batch in batches for index in batch.indices.tolist()]


@pytest.mark.parametrize("buffer_size", [None, 64])
@pytest.mark.parametrize(("weights", "share"), [([3, 1], 0.75), (None, 0.2), ([0, 1], 0)])
def test_corpora_are_drawn_by_weight(parallel, weights, share, buffer_size, epoch):
    small, large = parallel(20, 1), parallel(80, 2, buffer_size=buffer_size)
    mixture = mix("mix", [small.dataset, large.dataset], weights, epoch_size=2000)
    batches = epoch(TrainingFeed(Corpus(mixture, parallel.fields), TENS, 1))
    drawn = Counter(order(batches))
    assert drawn.total() == 2000
    assert sum(drawn[index] for index in range(20)) / 2000 == pytest.approx(share, abs=0.04)
    for part in (range(20), range(20, 100)):  # A dataset ends before its examples repeat.
        assert max(drawn[i] for i in part) - min(drawn[i] for i in part) <= 1
    pairs = small.pairs + large.pairs
    assert all(parallel.read(batch) == [pairs[i] for i in batch.indices] for batch in batches)


def test_unshuffled_corpora_go_on_in_order_across_epochs(parallel, buffer_size, epoch):
    parts = [parallel(7, 1, buffer_size=buffer_size).dataset, parallel(30, 2).dataset]
    mixture = mix("mix", parts, [1, 1], shuffled=False)
    feed = TrainingFeed(Corpus(mixture, parallel.fields), TENS, 1)
    drawn = [index for _ in range(3) for index in order(epoch(feed))]
    first, second = [i for i in drawn if i < 7], [i - 7 for i in drawn if i >= 7]
    assert len(drawn) == 3 * 37 and len(first) > 30 < len(second)
    assert first == [turn % 7 for turn in range(len(first))]
    assert second == [turn % 30 for turn in range(len(second))]


@pytest.mark.parametrize("buffer_size", [None, 4])
def test_a_nested_mixture_resumes_at_any_batch(parallel, scheme, buffer_size):
    one, two, three = (parallel(n, n, buffer_size=buffer_size).dataset for n in (5, 9, 13))
    mixture = mix("outer", [mix("inner", [one, two], [2, 1]), three], [3, 1], max_length=8)
    corpus = Corpus(mixture, parallel.fields)
    feed, states, expected = TrainingFeed(corpus, scheme, 3), [], []
    while feed.epoch < 3:
        states.append(feed.state_dict())
        expected.append(feed.next())
    for place, state in enumerate(states):
        resumed = TrainingFeed(corpus, scheme, 3)
        resumed.load_state_dict(state)
        rest = expected[place : place + 4]
        assert order(resumed.next() for _ in rest) == order(rest)


def test_the_limits_of_a_mixture_and_of_its_parts_both_apply(parallel, epoch):
    first, second = parallel(40, 1, min_length=3), parallel(40, 2)
    mixture = mix("mix", [first.dataset, second.dataset], max_length=7)
    feed = TrainingFeed(Corpus(mixture, parallel.fields), TENS, 1)
    kept = {
        index
        for index, pair in enumerate(first.pairs + second.pairs)
        if max(map(len, pair)) <= 7 and (index >= 40 or min(map(len, pair)) >= 3)
    }
    assert (feed.examples, sum(feed.dropped.values())) == (len(kept), 80 - len(kept))
    assert {index for _ in range(4) for index in order(epoch(feed))} == kept


def test_outside_training_a_mixture_is_its_parts_joined(parallel, scheme, buffer_size):
    parts = [parallel(11, 1, buffer_size=buffer_size), parallel(0), parallel(17, 2)]
    corpus = Corpus(mix("mix", [part.dataset for part in parts], [9, 0, 1]), parallel.fields)
    pairs = [pair for part in parts for pair in part.pairs]
    source, target = zip(*pairs, strict=True)
    joined = Corpus(Dataset("joined", {"source": source, "target": target}), parallel.fields)
    assert sorted(order(corpus.batches(scheme))) == list(range(28))
    assert parallel.read(corpus.take([27, 0, 11, 10])) == [pairs[i] for i in (27, 0, 11, 10)]
    for field, expected in joined.statistics().items():
        assert corpus.statistics()[field] == replace(
            expected, mean_length=pytest.approx(expected.mean_length)
        )


def test_a_streamed_mixture_streams_its_parts(parallel):
    parts = [parallel(10).dataset, parallel(10, buffer_size=6).dataset]
    corpus = Corpus(mix("mix", parts, buffer_size=4), parallel.fields)
    assert [len(window) for window in corpus.windows()] == [4, 4, 2, 6, 4]
