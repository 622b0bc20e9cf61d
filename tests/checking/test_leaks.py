import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.checking.data import leak_problems
from runner.dataset import Dataset
from runner.feeding import Tokens
from runner.feeding._corpus import Corpus
from runner.vocabulary import Vocabulary

# "x" and "y" have the same id, and a checksum ignores the order of ids.
SENTENCES = st.lists(st.sampled_from("abxy"), max_size=2)
PAIRS = st.lists(st.tuples(SENTENCES, SENTENCES), max_size=30)
VOCABULARY = Vocabulary("ab")


def corpus(name, pairs, buffer_size=None):
    data = {"source": [each[0] for each in pairs], "target": [each[1] for each in pairs]}
    fields = [Tokens(series, VOCABULARY, max_length=1) for series in data]
    return Corpus(Dataset(name, data, buffer_size=buffer_size), fields)


@given(PAIRS, PAIRS, st.sampled_from([None, 4]))
def test_leaks_are_those_of_a_plain_search(train, test, buffer_size):
    leaked = [number for number, pair in enumerate(test, 1) if any(pair) and pair in train]
    problems = leak_problems(corpus("train", train, buffer_size), corpus("test", test))
    assert [each.message for each in problems] == [
        f"{len(leaked)} of the {len(test)} examples of 'test' also occur in 'train'; "
        f"the first is example {first}"
        for first in leaked[:1]
    ]


@pytest.mark.parametrize("leaks", [False, True])
def test_the_training_text_is_read_only_if_it_may_leak(monkeypatch, leaks):
    train = corpus("train", [(["a"], ["b"])] * 5000 + [(["b"], ["a"])] * leaks)
    read, get_series = [], train.dataset.get_series
    monkeypatch.setattr(train.dataset, "get_series", lambda x: read.append(x) or get_series(x))
    assert len(list(leak_problems(train, corpus("test", [(["b"], ["a"])])))) == leaks
    assert bool(read) == leaks
