import json
from collections import Counter

import pytest
import torch

from runner.dataset import BatchingScheme, Dataset
from runner.errors import RunnerError, SettingError
from runner.feeding import Tokens
from runner.feeding._corpus import Corpus
from runner.feeding._feed import TrainingFeed
from runner.vocabulary import UNKNOWN, Vocabulary

FOURS = BatchingScheme(batch_size=4)


def groups(batches):
    return [batch.indices.tolist() for batch in batches]


def order(batches):
    return [index for group in groups(batches) for index in group]


def naive_groups(pairs, scheme):
    """One example at a time, in file order."""
    done, open_groups = [], {}
    for index, pair in enumerate(pairs):
        bucket, size = 0, scheme.batch_size
        if scheme.bucket_boundaries:
            fitting = [b for b in scheme.bucket_boundaries if b >= max(map(len, pair))]
            bucket = scheme.bucket_boundaries.index(min(fitting)) if fitting else 2
            size = scheme.bucket_batch_sizes[bucket]
        group = open_groups.setdefault(bucket, [])
        if scheme.batch_tokens and group:
            width = max(max(len(pairs[i][0]), len(pairs[i][1]) + 1) for i in [*group, index])
            if width * (len(group) + 1) > scheme.batch_tokens:
                done.append(group)
                group = open_groups[bucket] = []
        group.append(index)
        if len(group) == size:
            done.append(open_groups.pop(bucket))
    return done, [open_groups[bucket] for bucket in sorted(open_groups)]


def test_each_epoch_has_every_example_once(parallel, scheme, buffer_size, epoch):
    data = parallel(buffer_size=buffer_size)
    feed = TrainingFeed(data.corpus, scheme, 1)
    epochs = [epoch(feed) for _ in range(3)]
    assert (feed.epoch, feed.batch, feed.examples) == (3, 0, 53)
    assert feed.batches_per_epoch == len(epochs[0])
    for batches in epochs:
        assert sorted(order(batches)) == list(range(53))
        for batch in batches:
            assert data.read(batch) == [data.pairs[index] for index in batch.indices]
    assert buffer_size == 1 or len({tuple(order(batches)) for batches in epochs}) == 3


def test_batches_keep_to_their_scheme(parallel, scheme, buffer_size, epoch):
    data = parallel(buffer_size=buffer_size)
    batches = epoch(TrainingFeed(data.corpus, scheme, 1))
    if scheme.batch_size:
        assert Counter(map(len, batches)) == {4: 13, 1: 1}
    elif scheme.batch_tokens:
        assert 16 < max(batch[field].numel() for batch in batches for field in data.fields) <= 24
    else:

        def shape(group):
            lengths = [max(map(len, data.pairs[index])) for index in group]
            return len(group), frozenset((length > 3) + (length > 6) for length in lengths)

        full, rest = naive_groups(data.pairs, scheme)
        assert Counter(map(shape, groups(batches))) == Counter(map(shape, full + rest))


def test_unshuffled_batches_are_filled_in_file_order(parallel, scheme, buffer_size, epoch):
    data = parallel(buffer_size=buffer_size, shuffled=False)
    full, rest = naive_groups(data.pairs, scheme)
    feed = TrainingFeed(data.corpus, scheme, 1)
    assert groups(epoch(feed)) == groups(epoch(feed)) == full + rest


@pytest.mark.parametrize("shuffled", [True, False])
@pytest.mark.parametrize("scheme", ["size", "buckets"], indirect=True)
def test_drop_remainder_leaves_only_full_batches(parallel, scheme, buffer_size, shuffled, epoch):
    data = parallel(buffer_size=buffer_size, shuffled=shuffled)
    scheme.drop_remainder = True
    batches = epoch(TrainingFeed(data.corpus, scheme, 1))
    full, rest = naive_groups(data.pairs, scheme)
    assert rest and sorted(map(len, batches)) == sorted(map(len, full))
    assert len(set(order(batches))) == len(order(batches))


@pytest.mark.parametrize("options", [{"batch_size": 8}, {"batch_tokens": 64}])
def test_shuffled_batches_waste_little_on_padding(parallel, options, epoch):
    data = parallel(800)
    source = data.fields[0]
    feed = TrainingFeed(Corpus(data.dataset, [source]), BatchingScheme(**options), 1)
    batches = epoch(feed)
    assert sum(batch[source].numel() for batch in batches) < 1.1 * sum(map(len, data.source))
    widths = [batch[source].shape[1] for batch in batches]
    assert widths[:20] != sorted(widths[:20])


def test_an_example_over_the_budget_is_a_batch_of_its_own(parallel, epoch):
    data = parallel()
    batches = epoch(TrainingFeed(data.corpus, BatchingScheme(batch_tokens=5), 1))
    assert sorted(order(batches)) == list(range(53))
    assert all(len(b) == 1 or b[field].numel() <= 5 for b in batches for field in data.fields)


def test_ignored_series_do_not_count_towards_the_length(parallel, epoch):
    data = parallel()
    scheme = BatchingScheme(batch_tokens=24, ignore_series=["target"])
    batches = epoch(TrainingFeed(data.corpus, scheme, 1))
    source, target = (max(batch[field].numel() for batch in batches) for field in data.fields)
    assert source <= 24 < target


def test_the_seed_decides_the_order(parallel, scheme, epoch):
    first, again, other = (epoch(TrainingFeed(parallel().corpus, scheme, s)) for s in (1, 1, 2))
    assert groups(first) == groups(again) != groups(other)


def test_resuming_at_any_batch_gives_the_same_batches(parallel, scheme, buffer_size):
    corpus = parallel(23, buffer_size=buffer_size, max_length=8).corpus
    feed, states, expected = TrainingFeed(corpus, scheme, 5), [], []
    while feed.epoch < 3:
        states.append(json.loads(json.dumps(feed.state_dict())))
        expected.append(feed.next())
    for place, state in enumerate(states):
        resumed = feed if place % 2 else TrainingFeed(corpus, scheme, 5)
        resumed.load_state_dict(state)
        rest = expected[place : place + 4]
        assert groups(resumed.next() for _ in rest) == groups(rest)


def test_a_state_of_another_format_is_refused(parallel):
    with pytest.raises(RunnerError, match="has format 99"):
        TrainingFeed(parallel().corpus, FOURS, 1).load_state_dict({"version": 99})


def test_an_interruption_loses_no_batch(parallel, monkeypatch, epoch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("runner.feeding._feed._AHEAD_BATCHES", 3)
    feed = TrainingFeed(parallel(shuffled=False).corpus, FOURS, 1)
    feed.next()
    with monkeypatch.context() as patch:
        patch.setattr(Tokens, "collate", interrupt)
        assert order([feed.next(), feed.next()]) == list(range(4, 12))
        with pytest.raises(KeyboardInterrupt):
            feed.next()
    assert order(epoch(feed)) == list(range(12, 53))


def test_skipping_leaves_whole_batches_out_of_the_first_epoch(parallel, epoch):
    corpus = parallel(shuffled=False).corpus
    feed = TrainingFeed(corpus, FOURS, 1, skip_examples=9)
    assert [order(epoch(feed)) for _ in range(2)] == [list(range(12, 53)), list(range(53))]
    with pytest.raises(SettingError, match="leaves nothing of the first epoch"):
        TrainingFeed(corpus, FOURS, 1, skip_examples=53)


def test_length_limits_drop_and_count(parallel, scheme, buffer_size, epoch):
    data = parallel(90, buffer_size=buffer_size, min_length=2, max_length=8, max_length_ratio=1.5)
    kept, dropped = [], Counter()
    for index, pair in enumerate(data.pairs):
        short, long = sorted(map(len, pair))
        if short < 2:
            dropped["shorter than 2 tokens"] += 1
        elif long > 8:
            dropped["longer than 8 tokens"] += 1
        elif long > 1.5 * short:
            dropped["length ratio above 1.5"] += 1
        else:
            kept.append(index)
    feed = TrainingFeed(data.corpus, scheme, 1)
    assert (feed.examples, feed.dropped, len(dropped)) == (len(kept), dropped, 3)
    assert sorted(order(epoch(feed))) == kept
    assert sorted(order(data.corpus.batches(scheme))) == list(range(90))


def test_one_empty_side_fails_any_ratio_and_two_pass(parallel, epoch):
    data = {"source": ["a", "", ""], "target": ["", "a", ""]}
    corpus = Corpus(Dataset("data", data, max_length_ratio=100), parallel.fields)
    assert order(epoch(TrainingFeed(corpus, FOURS, 1))) == [2]


def test_having_nothing_to_train_on_is_explained(parallel, buffer_size):
    for size, options, scheme, cause in [
        (0, {}, FOURS, "it is empty"),
        (5, {"min_length": 10}, FOURS, r"drop every example \(5 shorter than 10 tokens\)"),
        (3, {}, BatchingScheme(4, drop_remainder=True), "its 3 examples fill no batch"),
    ]:
        with pytest.raises(SettingError, match=cause):
            TrainingFeed(parallel(size, buffer_size=buffer_size, **options).corpus, scheme, 1)


def test_singletons_are_sometimes_unknown_and_only_in_training():
    vocabulary = Vocabulary(["often", "once"], singletons=["once"], unk_sample_prob=0.25)
    field, shifted = Tokens("text", vocabulary), Tokens("text", vocabulary, add_start=True)
    corpus = Corpus(Dataset("data", {"text": ["often once <unk>"] * 2000}), [field, shifted])
    scheme = BatchingScheme(batch_size=2000)
    feed, resumed = TrainingFeed(corpus, scheme, 1), TrainingFeed(corpus, scheme, 1)
    first = feed.next()
    resumed.load_state_dict(feed.state_dict())
    second = feed.next()
    for batch in (first, second):
        rates = (batch[field] == UNKNOWN).float().mean(0).tolist()
        assert rates == [0, pytest.approx(0.25, abs=0.04), 1]
        assert torch.equal(batch[shifted][:, 1:], batch[field])
    assert not torch.equal(first[field], second[field])
    assert torch.equal(resumed.next()[field], second[field])
    assert next(corpus.batches(scheme))[field].tolist() == [[4, 5, UNKNOWN]] * 2000


def test_a_corpus_with_no_fields_still_counts_its_examples(parallel, scheme, buffer_size, epoch):
    corpus = Corpus(parallel(buffer_size=buffer_size).dataset, [])
    assert sorted(order(epoch(TrainingFeed(corpus, scheme, 1)))) == list(range(53))
    assert order(corpus.batches(scheme)) == list(range(53))
    assert (corpus.statistics(), len(corpus.take([3, 40]))) == ({}, 2)
