"""The check reports targets that a decoder would otherwise cut or skip in silence."""

import pytest

INI = """
[main]
output="out"
train_dataset=<train>
trainer=<trainer>
runners=[<runner>]
evaluation=[]
batch_size=2
epochs=1
[train]
class=dataset.load
series=["source", "raw", "whole"]
data=["x", "y", (processors.as_label, "raw")]
[words]
class=vocabulary.labels
datasets=[<train>]
series_ids=["source", "raw", "whole"]
[encoder]
class=encoders.SentenceEncoder
vocabulary=<words>
data_id="source"
embedding_size=4
rnn_size=4
[trainer]
class=trainers.CrossEntropyTrainer
decoders=[<decoder>]
[runner]
class=runners.GreedyRunner
decoder=<decoder>
output_series="raw"
[decoder]
vocabulary=<words>
data_id="raw"
"""


def prepare(project, decoder, targets):
    project.ini.write_text(INI + decoder)
    project.write("x", ["a b", "b a", "a a"])
    project.write("y", targets)


def test_a_label_with_spaces(project):
    prepare(project, "class=decoders.Classifier\nencoders=[<encoder>]", ["ok", "very good", "ok"])
    assert project.diagnostics() == []
    assert project.diagnostics('decoder.data_id="whole"') == []
    split = "words.class=vocabulary.from_dataset", 'words.series_ids=["source", "raw"]'
    (found,) = project.diagnostics(*split)
    assert found.severity == "error" and "vocabulary.labels" in found.hint
    assert (found.location.file, found.location.line) == ("y", 2)


@pytest.mark.parametrize(("overlong", "severities"), [(0, []), (1, ["warning"]), (3, ["error"])])
def test_references_too_long_for_ctc(project, overlong, severities):
    targets = ["a b a"] * overlong + ["a b"] * (3 - overlong)
    prepare(project, "class=decoders.CTCDecoder\nencoder=<encoder>", targets)
    found = project.diagnostics()
    assert [each.severity for each in found] == severities
    assert all(f"{overlong} of the 3 references" in each.message for each in found)
