import numpy as np
import pytest
import torch
from torch.utils import data as torch_data

from runner import dataset, vocabulary
from runner.errors import SettingError
from runner.feeding import Tokens
from runner.feeding._corpus import Corpus

NUMBERS = vocabulary.Vocabulary(map(str, range(99)))


class Counting(torch_data.Dataset):
    """Like a random transform, it never gives the same item twice."""

    fetched = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.fetched += 1
        return self.fetched, torch.tensor(self.fetched)


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return ({"x": torch.ones(2, dtype=torch.bfloat16) * n, "y": n, "z": 0} for n in range(3))


@pytest.mark.parametrize("buffer_size", [None, 2])
def test_items_become_arrays_and_plain_values(buffer_size):
    tensors = torch_data.TensorDataset(torch.arange(3.0).repeat(2, 1).T, torch.arange(3))
    for source in tensors, Stream():
        data = dataset.from_torch("d", source, ["x", "y"], buffer_size=buffer_size)
        assert len(data) == 3
        assert isinstance(next(data.get_series("x")), np.ndarray)
        assert np.array_equal(list(data.get_series("x")), [[0, 0], [1, 1], [2, 2]])
        assert list(map(repr, data.subset([2, 0]).get_series("y"))) == ["2", "0"]


@pytest.mark.parametrize("buffer_size", [3, 5, 10, 50])
def test_each_epoch_fetches_each_item_once_for_all_series(buffer_size):
    source = Counting()
    data = dataset.from_torch("d", source, ["x", "y"], buffer_size=buffer_size)
    hashes = data.content_hash()
    list(data.get_series("y"))  # As a vocabulary does. It must not put the series out of step.
    x, y = Tokens("x", NUMBERS), Tokens("y", NUMBERS)
    corpus = Corpus(data, [x, y])
    for _ in range(2):
        before = source.fetched
        batches = list(corpus.batches(dataset.BatchingScheme(4)))
        assert source.fetched == before + 10
        assert all(torch.equal(batch[x], batch[y]) for batch in batches)
    subset = data.head(2)
    assert list(subset.get_series("x")) == list(subset.get_series("y"))
    assert data.content_hash() == hashes


def test_unopened_fetches_nothing():
    source = Counting()
    with dataset.unopened():
        assert len(dataset.from_torch("d", source, ["x", "y"])) == source.fetched == 0


@pytest.mark.parametrize(
    ("source", "series", "message"),
    [
        (Counting(), ["x"], "2 member"),
        (Stream(), ["xx"], "did you mean 'x'"),
        (Stream(), ["x", "x"], "twice"),
        ("train.txt", ["x"], "found str"),
    ],
)
def test_what_does_not_fit(source, series, message):
    with pytest.raises(SettingError, match=message):
        dataset.from_torch("d", source, series, buffer_size=2)
