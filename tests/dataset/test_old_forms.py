import pytest

from runner import dataset, processors, readers, vocabulary
from runner.compat.legacy_data import dataset_from_files, load_dataset_from_files
from runner.errors import SettingError
from runner.feeding import Tokens
from runner.feeding._corpus import Corpus
from runner.feeding._feed import TrainingFeed

CHARACTERS = processors.preprocess_char_based


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("ab\nc\n")
    (tmp_path / "b").write_text("t\nde\nf\n")
    (tmp_path / "long").write_text("\n".join(map(str, range(20))))


def contents(data):
    return {name: list(data.get_series(name)) for name in data.series}


def test_keys_name_series_and_outputs():
    data = load_dataset_from_files(
        "d",
        lazy=True,
        preprocessors=[("source", "chars", CHARACTERS)],
        s_source="a",
        s_greedy_edits_out="out",
        pre_size=lambda series: map(len, series["chars"]()),
    )
    assert contents(data) == {
        "source": [["ab"], ["c"]],
        "chars": [["a", "b"], ["c"]],
        "size": [2, 1],
    }
    assert (data.outputs[0][:2], data.buffer_size) == (("greedy_edits", "out"), 5000)


def test_every_fault_is_reported_at_its_own_key():
    with pytest.raises(SettingError) as caught:
        load_dataset_from_files(
            "d", False, [("q", "r", len)], s_a="a", s_b="b", s_c="gone", s_d=3, s_e_out=3, lazzy=1
        )
    keys = sorted(problem.setting.argument for problem in caught.value.problems)
    assert keys == ["lazzy", "preprocessors", "s_b", "s_c", "s_d", "s_e_out"]


def test_the_preprocessor_applies_to_every_series_and_to_new_input():
    data = dataset_from_files(s_x="a", s_y=("b", readers.csv_reader("t")), preprocessor=CHARACTERS)
    assert contents(data) == {"x": [["a", "b"], ["c"]], "y": [["d", "e"], ["f"]]}
    assert data.locate("y", 1).line == 3
    assert data.fingerprint("x") not in (None, dataset_from_files(s_x="a").fingerprint("x"))
    with dataset.unopened():
        empty = dataset_from_files(s_x="gone", preprocessor=CHARACTERS)
    assert contents(empty.with_inputs(lines={"x": ["gh"]})) == {"x": [["g", "h"]]}


def test_random_seed_decides_the_order():
    def order(random_seed, seed):
        data = dataset_from_files(s_x="long", random_seed=random_seed)
        corpus = Corpus(data, [Tokens("x", vocabulary.Vocabulary(["0"]))])
        return list(TrainingFeed(corpus, dataset.BatchingScheme(10), seed).next().indices)

    assert order(0, seed=1) == order(0, seed=2) != order(1, seed=2)
