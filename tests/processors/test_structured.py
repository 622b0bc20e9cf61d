import numpy as np
import pytest
import python_speech_features as peer
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Indel

from runner import dataset, processors, vocabulary
from runner.errors import DataError, SettingError

SENTENCES = st.lists(st.sampled_from("abc"), max_size=8)
NOISE = np.random.default_rng(0).integers(-999, 999, 4000)


def script(source, target):
    series = {"s": lambda: iter([source]), "t": lambda: iter([target])}
    return next(processors.EditsPreprocessor("s", "t")(series))


def applied(source, edits):
    return processors.EditsPostprocessor("s", "e")({"s": [source], "e": [[]]}, {"e": [edits]})[0]


@given(SENTENCES, SENTENCES)
def test_a_script_is_shortest_and_gives_the_target(source, target):
    edits = script(source, target)
    assert applied(source, edits) == target
    assert len(edits) - edits.count("<keep>") == Indel.distance(source, target)


def test_ties_and_scripts_that_do_not_fit():
    assert script("a", "b") == ["b", "<delete>"]
    assert script("a a", "a") == ["<delete>", "<keep>"]
    assert applied("a b", "<keep> <keep> <keep> c") == ["a", "b", "c"]
    assert applied("a b", "c <delete>") == ["c", "b"]


def test_alignments():
    matrix = processors.WordAlignmentPreprocessor(2, 3)("0-0 1:0/3 1-2 2-0")
    assert matrix.tolist() == [[0.25, 0.75], [0, 0], [0, 1]]
    raw = processors.WordAlignmentPreprocessor(2, 1, "int32", normalize=False, zero_based=False)
    assert raw("2-1/3").tolist() == [[0, 3]]


def test_a_preprocessor_refuses_an_example_at_its_line(tmp_path):
    (tmp_path / "links").write_text("0-0\n0=1\n")
    entries = [str(tmp_path / "links"), (processors.WordAlignmentPreprocessor(2, 2), "links")]
    with pytest.raises(DataError, match=r"links:2.*'0=1' is not"):
        list(dataset.load("d", ["links", "matrix"], entries).get_series("matrix"))


def test_speech_features_are_the_librarys():
    features = processors.SpeechFeaturesPreprocessor(delta_order=2, numcep=5)((8000, NOISE))
    plain = peer.mfcc(NOISE, 8000, numcep=5)
    expected = np.hstack([plain, peer.delta(plain, 2), peer.delta(peer.delta(plain, 2), 2)])
    assert features == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["fbank", "logfbank", "ssc"])
def test_stereo_at_a_high_rate_keeps_whole_windows(kind, caplog):
    features = processors.SpeechFeaturesPreprocessor(kind, nfilt=8)
    assert np.array_equal(features((44100, np.c_[NOISE, NOISE])), features((44100, NOISE)))
    assert features((44100, NOISE)).shape == (8, 8)
    assert not caplog.records


def test_a_misspelt_speech_option():
    with pytest.raises(SettingError, match="did you mean 'numcep'"):
        processors.SpeechFeaturesPreprocessor(num_cep=5)


def test_wordpieces_are_the_longest_matches():
    split = processors.WordpiecePreprocessor(vocabulary.Vocabulary(["ab", "abc", "c_", *"abc_"]))
    assert split("abcc abé") == ["abc", "c_", "ab", *"\\233;_"]


@given(st.lists(st.text("abu_\\1;é ", min_size=1), max_size=4))
def test_wordpieces_join_again(tokens):
    split = processors.WordpiecePreprocessor(vocabulary.Vocabulary(["ab", *"abu_\\0123456789;"]))
    assert processors.postprocess_wordpieces([split(tokens)]) == [tokens]


def test_german():
    text = "EU geht mit keinem zur Haus>><<tür"
    parts = processors.GermanPreprocessor()(text)
    assert " ".join(parts) == "EU geht mit kein <<em zu der Haus >><< Tür"
    assert processors.GermanPostprocessor()([parts]) == [text.replace(">><<", "").split()]
    assert processors.GermanPreprocessor(False, False, False)(text) == text.split()
    assert processors.GermanPostprocessor(False, False, False)([parts]) == [parts]


def test_a_label_with_spaces():
    assert processors.as_label(["very", "good"]) == ["very good"]
