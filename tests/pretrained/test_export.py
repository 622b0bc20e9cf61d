"""An exported language model answers through transformers and peft as it does through us."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

from runner.cli import main
from runner.errors import RunnerError
from runner.export import export
from runner.export._transformers import TransformersExporter
from tests.pretrained.tiny import PAIRS, experiment, lay_out, load_class

NEW_TOKEN = 'model.new_tokens=["blue"]'


def trained(*changes):
    model = experiment(*changes)
    model.train()
    return model


def their_answers(model, folder):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    settings = transformers.GenerationConfig.from_pretrained(folder)
    for prompt in PAIRS:
        if words.chat_template:
            turn = [{"role": "user", "content": prompt}]
            ids = words.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        else:
            ids = words(prompt, return_tensors="pt")
        made = model.generate(**ids, generation_config=settings)[0]
        start = 1 if model.config.is_encoder_decoder else ids["input_ids"].shape[1]
        yield words.decode(made[start:], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("kind", "sizes", "changes"),
    [
        ("t5", {}, [NEW_TOKEN]),
        ("llama", {"tie_word_embeddings": True}, [NEW_TOKEN]),
        ("gpt2", {}, ["model.adapter=None", "model.chat_template=False"]),
        ("llama", {"tie_word_embeddings": True}, ['lora.target_modules=["q_proj", "lm_head"]']),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_merged_model_gives_our_answers(kind, sizes, changes):
    lay_out(kind=kind, **sizes)
    ours = trained(*changes, "model.max_output_len=6")
    assert export(ours, "merged").kind == "transformers"
    theirs = load_class(kind).from_pretrained("merged")
    assert list(their_answers(theirs, "merged")) == ours.predict(list(PAIRS))


def test_an_adapter_names_its_base_and_leaves_out_the_bases_way_to_generate():
    lay_out()
    stops = {"eos_token_id": [2, 0], "repetition_penalty": 5.0}
    Path("base/generation_config.json").write_text(json.dumps(stops))
    ours = trained("model.max_output_len=6", NEW_TOKEN)
    assert main(["export", "out", "adapter", "--adapter"]) == 0
    settings = json.loads(Path("adapter/generation_config.json").read_text())
    assert settings["eos_token_id"] == [2, 0]
    assert json.loads(Path("adapter/export.json").read_text())["kind"] == "peft"
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    assert list(their_answers(theirs, "adapter")) == ours.predict(list(PAIRS))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_bfloat16_rounds_neither_the_update_nor_the_base(stored):
    lay_out()
    base = load_class("llama").from_pretrained("base").to(stored)
    base.save_pretrained("base")
    ours = trained('precision="bfloat16"', "adam.lr=1e-6", "model.max_output_len=4")
    before = ours.score(list(PAIRS), list(PAIRS.values()))
    export(ours, "merged")
    merged = load_class("llama").from_pretrained("merged")
    name = "model.layers.0.mlp.up_proj.weight"
    update = (merged.get_parameter(name) - base.get_parameter(name)).abs()
    assert update.median() > 1e-7 and update.max() < 1e-4
    assert ours.score(list(PAIRS), list(PAIRS.values())) == before


def test_what_is_refused_or_differs_leaves_nothing(monkeypatch):
    lay_out()
    ours = trained("model.adapter=None", "model.max_output_len=6")
    Path("base").rename("moved")  # A run that has trained all weights does not need its base.
    assert main(["export", "out", "whole"]) == 0
    files = set(Path().iterdir())
    with pytest.raises(RunnerError, match="'model' has no adapter"):
        export(ours, "made", adapter=True)
    with pytest.raises(RunnerError, match="float32 only"):
        export(ours, "made", int8=True)
    with monkeypatch.context() as patch:
        base = load_class("llama").from_pretrained("moved")
        patch.setattr(TransformersExporter, "_merged", lambda _: base)
        with pytest.raises(RunnerError, match="log-probabilities differ"):
            export(ours, "made")
    early = transformers.GenerationConfig(eos_token_id=list(range(300)), pad_token_id=2)
    monkeypatch.setattr(TransformersExporter, "_generation_config", lambda _: early)
    with pytest.raises(RunnerError, match="the export answers"):
        export(ours, "made")
    assert set(Path().iterdir()) == files
