import json
import shutil

import ctranslate2
import pytest
import sentencepiece

from runner import Experiment
from runner.cli import main
from runner.errors import RunnerError
from runner.export import _ctranslate2, export

STANDARD = "decoder.n_heads_self=2", "decoder.n_heads_enc=2"


@pytest.mark.parametrize("flags", [[], ["--int8"]])
def test_ctranslate2_alone_gives_our_translations(reverser, project, flags, capsys):
    assert main(["export", str(reverser), "exported", *flags]) == 0
    assert "On 20 validation examples" in capsys.readouterr().out
    record = json.loads((project.folder / "exported/export.json").read_text())
    translator = ctranslate2.Translator("exported", compute_type=record["compute_type"])
    pieces = sentencepiece.SentencePieceProcessor(f"exported/{record['source_tokens']}")
    lines, targets = (
        project.lines(f"train.{side}") + project.lines(f"test.{side}") for side in ("src", "tgt")
    )
    found = translator.translate_batch(pieces.encode(lines, out_type=str), **record["options"])
    outputs = [pieces.decode(each.hypotheses[0]) for each in found]
    same = sum(map(str.__eq__, outputs, Experiment.load(reverser).predict(lines)))
    assert same >= (0.95 if flags else 1) * len(lines)
    assert sum(map(str.__eq__, outputs, targets)) >= 0.8 * len(lines)


@pytest.mark.parametrize(
    "changes",
    [
        ["decoder.tie_embeddings=False", "encoder.use_att_transform_bias=True", "encoder.depth=2"],
        ["embedded.add_start_symbol=True", "embedded.scale_embeddings_by_depth=True"],
        ["decoder.suppress_unk=True", "embedded.add_end_symbol=False", "embedded.max_length=4"],
    ],
)
def test_each_option_carries_over(project, changes):
    project.experiment(*STANDARD, *changes, "epochs=1").train()
    result = export("out", "exported")
    assert result.agreement == 1 and result.difference < 1e-4


def test_the_agreement_is_that_of_the_beam_that_it_ships_with(project, capsys):
    project.append(
        "[beam]\nclass=decoders.BeamSearchDecoder\nparent_decoder=<decoder>\nbeam_size=5"
    )
    beam = "greedy.class=runners.BeamSearchRunner", "greedy.decoder=<beam>"
    project.experiment(*STANDARD, *beam, "beam.length_normalization=2.0", "epochs=2").train()
    assert main(["export", "out", "exported"]) == 0
    record = json.loads((project.folder / "exported/export.json").read_text())
    lines = project.lines("val.src")
    translator = ctranslate2.Translator("exported")
    found = translator.translate_batch([each.split() for each in lines], **record["options"])
    outputs = [" ".join(each.hypotheses[0]) for each in found]
    same = sum(map(str.__eq__, outputs, Experiment.load("out").predict(lines)))
    assert record["options"]["beam_size"] == 5 and all(outputs)
    assert same < len(lines), "the test needs a model whose two beams differ"
    assert record["verified"]["agreement"] == pytest.approx(same / len(lines))
    said = capsys.readouterr()
    assert "with a beam of 5" in said.out and f"warning: {len(lines) - same} of" in said.err


def test_an_export_that_differs_is_not_written(reverser, project, monkeypatch):
    spec_of = _ctranslate2.spec_of

    def spoiled(*parts):
        spec = spec_of(*parts)
        spec.decoder.layer[0].ffn.linear_1.weight.numpy()[:] *= 1.1
        return spec

    monkeypatch.setattr(_ctranslate2, "spec_of", spoiled)
    with pytest.raises(RunnerError, match="differ from the model's"):
        export(reverser, "exported")
    assert not list(project.folder.glob("exported/*")) and not list(project.folder.glob(".*"))


def test_what_it_cannot_express_is_named(project, capsys):
    project.experiment("max_steps=1").train()
    assert main(["export", "out", "exported"]) == 1
    said = capsys.readouterr().err
    assert "'decoder' cannot be exported to CTranslate2" in said and "n_heads_self=4" in said
    assert not (project.folder / "exported").exists()


def test_only_an_earlier_export_is_replaced(reverser, project):
    with pytest.raises(RunnerError, match="holds no export"):
        export(reverser, ".", overwrite=True)
    export(reverser, "exported")
    project.write("exported/notes.txt", ["mine"])
    with pytest.raises(RunnerError, match="already holds an export"):
        export(reverser, "exported")
    export(reverser, "exported", int8=True, overwrite=True)
    assert project.lines("exported/notes.txt") == ["mine"]


def test_without_its_data_it_is_verified_on_given_or_made_up_text(reverser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(reverser, "moved")
    (tmp_path / "new.txt").write_text("a b\nc d e\nf\n")
    assert export("moved", "one", inputs={"source": "new.txt"}).examples == 3
    assert export("moved", "two").source == "made-up"
    cut = Experiment.load("moved", ["embedded.max_length=9"])
    assert export(cut, "three").left_out == ["cutting </s> off sources of 9 tokens or more"]
