import numpy as np
import pytest

from runner import dataset, writers
from runner.dataset import BatchingScheme, Dataset, Output
from runner.dataset._dataset import LengthFilter
from runner.errors import Location, SettingError


def test_a_dataset_in_memory():
    outputs = [("b", "one"), ("a", "two", writers.T2TWriter)]
    data = Dataset("d", {"source": iter(["a b", "c"])}, outputs=outputs, max_length=5)
    assert (len(data), "source" in data, data.maybe_get_series("x")) == (2, True, None)
    assert data.outputs == [Output("b", "one", writers.AutoWriter), Output(*outputs[1])]
    assert (data.length_filter, data.shuffled) == (LengthFilter(None, 5, None), None)
    assert (data.fingerprint("source"), data.locate("source", 0), data.files()) == (None, None, [])
    with pytest.raises(KeyError, match="did you mean 'source'"):
        data.get_series("sorce")
    with pytest.raises(SettingError, match="'b' has 1, and 'a' has 2"):
        Dataset("d", {"a": [1, 2], "b": [1]})
    with pytest.raises(SettingError, match="list of examples"):
        Dataset("d", {"a": "train.txt"})


def test_content_hashes_see_every_value():
    def hashed(*examples):
        return Dataset("d", {"s": examples}).content_hash()["s"]

    zeros, one = np.zeros(5000), np.eye(1, 5000, 2500)[0]
    assert hashed(zeros, ["a"]) == hashed(zeros.copy(), ["a"])
    assert len({hashed(zeros), hashed(one), hashed(["a", "b"]), hashed(["a"], ["b"])}) == 4


def test_a_subset_is_in_memory_and_knows_its_lines(files):
    data = dataset.load("d", ["t", "n"], ["tgt", (str, "t")], outputs=[("t", "o")], buffer_size=2)
    subset, head = data.subset([2, 0, 2]), data.head(9)
    files({"tgt": "gone"})
    assert list(subset.get_series("n")) == ["['z']", "['x']", "['z']"]
    assert (subset.name, subset.outputs, subset.buffer_size, len(head)) == ("d", [], None, 3)
    assert subset.head(1).locate("n", 0) == Location("tgt", 3)
    with pytest.raises(IndexError):
        data.subset([3])


def test_a_mixture_concatenates_the_common_series(files):
    first = dataset.load("a", ["s", "t"], ["src", "tgt"])
    second = Dataset("b", {"t": [["w"]], "u": [1]})
    mixture = dataset.mix("m", [second, first], epoch_size=9)
    assert (mixture.series, len(mixture), mixture.epoch_size) == (["t"], 4, 9)
    assert list(mixture.get_series("t")) == [["w"], ["x"], ["y"], ["z"]]
    assert list(mixture.subset([3, 0]).get_series("t")) == [["z"], ["w"]]
    assert mixture.locate("t", 1) == Location("tgt", 1)
    assert mixture.weights == [0.25, 0.75]
    assert dataset.mix("m", [first, second], [4, 1]).weights == [0.8, 0.2]


@pytest.mark.parametrize(
    ("series", "weights", "blamed"),
    [("a", [1], "weights"), ("a", [0, 0], "weights"), ("b", None, "datasets")],
)
def test_bad_mixtures(series, weights, blamed):
    with pytest.raises(SettingError) as caught:
        dataset.mix("m", [Dataset("x", {"a": [1]}), Dataset("y", {series: [1]})], weights)
    assert caught.value.problems[0].setting.argument == blamed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has none"),
        ({"batch_size": 2, "batch_tokens": 9}, "has batch_size and batch_tokens"),
        ({"batch_size": 0}, "at least 1"),
        ({"bucket_boundaries": [5], "bucket_batch_sizes": [2]}, "needs 2 sizes, and has 1"),
        ({"batch_size": 2, "bucket_batch_sizes": [2]}, "needs bucket_boundaries"),
        ({"batch_tokens": 9, "drop_remainder": True}, "no meaning"),
    ],
)
def test_bad_batching(options, message):
    with pytest.raises(SettingError, match=message):
        BatchingScheme(**options)


def test_a_preprocessor_is_cached_only_under_a_key_that_it_declares_itself(tmp_path):
    class Lower:
        cache_key = "v1"

        def __call__(self, tokens):
            return [token.lower() for token in tokens]

    class Inherited(Lower):
        pass

    class Declared(Lower):
        cache_key = "v1"

    (path := tmp_path / "text").write_text("A\n")
    first, again, inherited, declared = (
        dataset.load("d", ["raw", "s"], [str(path), (kind(), "raw")]).fingerprint("s")
        for kind in (Lower, Lower, Inherited, Declared)
    )
    assert inherited is None
    assert None not in (first, declared) and first == again != declared
