import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.dataset import BatchingScheme, Dataset, load
from runner.errors import SettingError
from runner.feeding import Field, Tokens
from runner.feeding._corpus import Corpus, Statistics
from runner.vocabulary import END, PAD, START, UNKNOWN, Vocabulary

VOCABULARY = Vocabulary(["a", "b"])
IDS = {"a": 4, "b": 5, "<pad>": PAD, "<unk>": UNKNOWN, "new": UNKNOWN}
TEXTS = st.lists(st.lists(st.sampled_from(list(IDS)), max_size=5), min_size=1, max_size=7)
FIELDS = st.builds(
    Tokens,
    st.just("text"),
    st.just(VOCABULARY),
    st.none() | st.integers(1, 6),
    st.booleans(),
    st.booleans(),
)
BUFFERS = st.none() | st.integers(1, 8)


def naive_ids(field, tokens):
    ids = [IDS[token] for token in tokens] + [END] * field.add_end
    return [START] * field.add_start + ids[: field.max_length]


@dataclass(frozen=True)
class Number(Field):
    def encode(self, examples):
        return [np.array(example, np.float32) for example in examples]

    def collate(self, encoded):
        return torch.from_numpy(np.stack(encoded))


@dataclass(frozen=True)
class Backwards(Tokens):
    def encode(self, examples):
        return super().encode([example.split()[::-1] for example in examples])


@given(TEXTS, st.lists(FIELDS, min_size=1, max_size=3), BUFFERS, st.data())
def test_tokens_are_ended_cut_started_and_padded(texts, fields, buffer_size, data):
    corpus = Corpus(Dataset("data", {"text": texts}, buffer_size=buffer_size), fields)
    indices = data.draw(st.lists(st.integers(0, len(texts) - 1), min_size=1))
    batch = corpus.take(indices)
    assert batch.indices.tolist() == indices
    for field in fields:
        rows = [naive_ids(field, texts[index]) for index in indices]
        width = max(1, *map(len, rows))
        assert batch[field].dtype == torch.int64
        assert batch[field].tolist() == [row + [PAD] * (width - len(row)) for row in rows]
        assert batch.lengths[field].tolist() == list(map(len, rows))
        assert [ids.tolist() for ids in field.encode([texts[i] for i in indices])] == rows


@given(TEXTS, FIELDS, BUFFERS)
def test_statistics_equal_plain_counts(texts, field, buffer_size):
    corpus = Corpus(Dataset("data", {"text": texts}, buffer_size=buffer_size), [field])
    fed = [len(naive_ids(field, text)) for text in texts]
    assert corpus.statistics()[field] == Statistics(
        examples=len(texts),
        tokens=sum(map(len, texts)),
        unknown=sum(text.count("new") for text in texts),
        truncated=sum(len(text) + field.add_end > (field.max_length or 99) for text in texts),
        mean_length=pytest.approx(sum(fed) / len(fed)),
        empty=texts.count([]),
        max_length=max(fed),
        longest=fed.index(max(fed)),
        first_unknown=next((index for index, text in enumerate(texts) if "new" in text), None),
    )


def test_inference_has_every_example_once(parallel, scheme, buffer_size):
    data = parallel(buffer_size=buffer_size)
    scheme.drop_remainder = scheme.batch_tokens is None
    found = [
        numbered
        for batch in data.corpus.batches(scheme)
        for numbered in zip(batch.indices.tolist(), data.read(batch), strict=True)
    ]
    assert sorted(found) == list(enumerate(data.pairs))


def test_inference_is_sorted_by_length_within_the_budget(parallel):
    data = parallel()
    batches = list(data.corpus.batches(BatchingScheme(batch_tokens=24)))
    lengths = np.concatenate([np.maximum(*batch.lengths.values()) for batch in batches]).tolist()
    assert lengths == sorted(lengths)
    assert max(batch[field].numel() for batch in batches for field in data.fields) == 24


def test_an_empty_corpus_has_no_batches(parallel, scheme, buffer_size):
    corpus = parallel(0, buffer_size=buffer_size).corpus
    assert list(corpus.batches(scheme)) == []
    assert list(corpus.statistics().values()) == [Statistics(), Statistics()]


@pytest.mark.parametrize("indices", [[], [-1], [0, 53]])
def test_take_refuses_examples_that_are_not_there(parallel, indices):
    with pytest.raises(IndexError, match="below 53"):
        parallel().corpus.take(indices)


def test_fields_may_encode_in_their_own_way(scheme, buffer_size):
    number, backwards = Number("number"), Backwards("text", VOCABULARY, add_end=True)
    data = {"number": range(25), "text": ["a b b"] * 25}
    corpus = Corpus(Dataset("data", data, buffer_size=buffer_size), [number, backwards])
    for batch in corpus.batches(scheme):
        assert batch[number].tolist() == batch.indices.tolist()
        assert batch[backwards].tolist() == [[5, 5, 4, END]] * len(batch)
        assert list(batch.lengths) == [backwards]
    assert corpus.statistics()[number] == Statistics(
        examples=25, largest=24, largest_at=24, next_largest=23
    )
    assert corpus.statistics()[backwards].truncated == 0


def test_equal_and_copied_fields_find_the_same_tensor():
    field, other = Tokens("text", VOCABULARY), Tokens("text", Vocabulary(["b", "a"]))
    corpus = Corpus(Dataset("data", {"text": ["a"]}), [field, Tokens("text", VOCABULARY), other])
    batch = corpus.take([0])
    assert corpus.fields == (field, other)
    assert (batch[copy.deepcopy(field)].item(), batch[other].item()) == (4, 5)
    assert batch.to("meta")[field].is_meta and batch[field].is_cpu


@pytest.mark.parametrize("size", [2**16 - 1, 2**16, 2**16 + 1])
def test_the_last_word_of_a_large_vocabulary_keeps_its_id(size):
    field = Tokens("text", Vocabulary(map(str, range(4, size))))
    corpus = Corpus(Dataset("data", {"text": [f"{size - 1} <unk>"]}), [field])
    assert corpus.take([0])[field].tolist() == [[size - 1, UNKNOWN]]


@pytest.mark.parametrize("buffer_size", [None, 2])
def test_an_example_that_is_not_text_is_placed_in_its_file(tmp_path, buffer_size):
    def parse(tokens):
        return [int(token) if token.isdigit() else token for token in tokens]

    path = tmp_path / "text"
    path.write_text("a\nb\na\nb 7\n")
    dataset = load("data", ["raw", "text"], [str(path), (parse, "raw")], buffer_size=buffer_size)
    with pytest.raises(SettingError) as caught:
        Corpus(dataset, [Tokens("text", VOCABULARY)]).statistics()
    assert str(caught.value).startswith(
        f"{path}:4:1: error: example 4 of series 'text' in dataset 'data': "
        "expected text, found list of int"
    )
