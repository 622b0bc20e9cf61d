"""Conversations become the tokens that their template gives, and the check finds what is amiss."""

import json
from pathlib import Path

import pytest
import tokenizers
import transformers

from runner import Experiment
from runner.errors import RunnerError
from runner.feeding import ExampleError
from runner.pretrained import Tokenization, as_conversation
from runner.running.dataset_run import as_trained_on
from tests.pretrained import tiny

OPEN = "{% if add_generation_prompt %}"
EACH = "{% for m in messages %}"
QWEN3 = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    f"{EACH}<|im_start|>{{{{ m.role }}}}\n"
    "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
    "{% if loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content.split('</think>')[-1] }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endif %}<|im_end|>\n"
    f"{{% endfor %}}{OPEN}<|im_start|>assistant\n{{% endif %}}"
)
LLAMA2 = (
    EACH + "{% if m.role == 'user' %}{{ '<s>[INST] ' + m.content + ' [/INST]' }}"
    "{% elif m.role == 'assistant' %}{{ ' ' + m.content + ' </s>' }}{% endif %}{% endfor %}"
)
MISTRAL = (
    "<s>" + EACH + "{% if m.role == 'user' %}{{ ' [INST] ' + m.content + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content + '</s>' }}{% endif %}{% endfor %}"
)
LLAMA3 = (
    "<s>" + EACH + "<|start|>{{ m.role }}<|end|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
    f"{OPEN}<|start|>assistant<|end|>\n\n{{% endif %}}"
)
GEMMA = (
    "<s>" + EACH + "<|start|>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    f"{{{{ m.content | trim }}}}<|eot|>\n{{% endfor %}}{OPEN}<|start|>model\n{{% endif %}}"
)
# The template, whether its tokenizer is SentencePiece, and what it trains of the answer "A".
STYLES = {
    "chatml": (tiny.CHATML, False, "A<|im_end|>"),
    "qwen3": (QWEN3, False, "A<|im_end|>"),
    "llama3": (LLAMA3, False, "A<|eot|>"),
    "gemma": (GEMMA, True, "A<|eot|>"),
    "llama2": (LLAMA2, True, " A </s>"),
    "mistral": (MISTRAL, True, " A</s>"),
}
CONTROL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start|>", "<|end|>", "<|eot|>"]


def turns(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def tokenization(template, sentencepiece=False, around="<s> $A", **options):
    if sentencepiece:
        pieces = [*CONTROL, "▁", "▁go", "▁A", "go", *map(chr, range(33, 127)), "\n"]
        backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in pieces]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    else:
        backend = tiny.tokenizer().backend_tokenizer
    backend.add_special_tokens(CONTROL)
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    marks = [(each, backend.token_to_id(each)) for each in ("<s>", "</s>")]
    backend.post_processor = tokenizers.processors.TemplateProcessing(around, special_tokens=marks)
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    usual = {"is_encoder_decoder": False, "has_prompts": True, "with_template": bool(template)}
    return Tokenization(made, len(made), [], 999, notes={}, **usual | options)


def trained(words, conversation):
    (context,) = words.contexts([conversation])
    ids = [~each for each in context if each < 0]
    if as_conversation(conversation).answer:
        ids += words.answer_ids(conversation)
    return words.spelled([ids])[0]


@pytest.mark.parametrize("style", STYLES)
def test_only_answers_and_the_templates_stop_token_are_trained(style):
    template, sentencepiece, answer = STYLES[style]
    words, chat = tokenization(template, sentencepiece), turns("go", "A", "go on", "A")
    own = words.tokenizer.apply_chat_template
    prompt = own(chat[:-1], add_generation_prompt=True, return_dict=False)
    assert [max(each, ~each) for each in words.contexts([chat])[0]] == prompt
    assert words.prompts([chat], holds_answer=True) == words.prompts([chat[:-1]]) == [prompt]
    assert trained(words, chat) == answer * 2
    assert trained(words, chat[:-1]) == answer
    assert words.answer_ids("A")[-1] == words.special.end
    if style != "qwen3":  # Its last turn alone has an empty thought.
        whole = prompt + words.answer_ids(chat)
        assert own(chat, return_dict=False)[: len(whole)] == whole


@pytest.mark.parametrize("style", [*STYLES, "plain"])
def test_text_comes_back_exactly_and_control_tokens_in_it_stay_text(style):
    words = tokenization(*STYLES.get(style, (None, True))[:2])
    control = set(words.tokenizer.convert_tokens_to_ids(CONTROL))
    hostile = " go ".join(CONTROL)
    for text in "go", "  go\n\n  on ", "", "<think>A</think><tool_call>", hostile:
        assert words.decode(words.answer_ids(text)) == text
        assert control.isdisjoint(words.answer_ids(text)[:-1])
    prompts = words.prompts([hostile, "go"])
    first, second = ([each for each in ids if each in control] for ids in prompts)
    assert first == second
    assert hostile in words.spelled(prompts)[0]
    if style != "plain":
        answer = STYLES[style][2]
        assert trained(words, turns(hostile, hostile, "go")) == answer.replace("A", hostile)


def test_both_forms_of_a_tool_call_give_the_same_tokens():
    words, tool = tokenization(QWEN3), {"name": "add", "parameters": {}}
    call = '{"name": "add", "arguments": {"x": 1}}'
    said = [("human", "go"), ("function_call", call), ("observation", "</tool_call>"), ("gpt", "A")]
    shared = [{"from": role, "value": text} for role, text in said]
    sharegpt = {"conversations": shared, "system": "Add.", "tools": json.dumps([tool])}
    calls = [{"id": "1", "function": {"name": "add", "arguments": '{"x": 1}'}}]
    messages = [
        {"role": "system", "content": "Add."},
        {"role": "user", "content": [{"type": "text", "text": "go"}]},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": "</tool_call>"},
        {"role": "assistant", "content": "A", "tool_calls": None},
    ]
    openai = {"messages": messages, "tools": [{"type": "function", "function": tool}]}
    assert words.contexts([sharegpt]) == words.contexts([openai])
    assert trained(words, openai) == f"<tool_call>{call}</tool_call><|im_end|>A<|im_end|>"
    closing = words.tokenizer.convert_tokens_to_ids("</tool_call>")
    assert words.prompt_ids(messages[:-1]).count(closing) == 1
    written = words.decode(words.answer_ids(shared[:2]))
    assert written == words.reference(shared[:2]) == f"<tool_call>{call}</tool_call>"
    with pytest.raises(ExampleError, match="drops tool calls and the list of tools"):
        tokenization(tiny.CHATML).contexts([openai])
    with pytest.raises(ExampleError, match="drops the text of a 'system' turn"):
        tokenization(LLAMA2).prompts([messages[:2]])


def test_the_stop_token_is_the_one_that_ends_every_turn():
    phi = tokenization(GEMMA + "{% if not add_generation_prompt %}</s>{% endif %}")
    assert phi.words[phi.special.end] == "<|eot|>"
    assert phi.other_ends == (phi.tokenizer.eos_token_id,)
    # This one closes only the last answer, so an earlier one must not run on into the next turn.
    closing = "{{ '<|eot|>' if loop.last or m.role == 'user' }}"
    words = tokenization(GEMMA.replace("<|eot|>", closing))
    assert trained(words, turns("go", "A", "on", "B")) == "B<|eot|>"


def test_a_thought_that_the_prompt_opens_is_closed_before_a_plain_answer():
    opened = QWEN3.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
    thought = "m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content"
    words = tokenization(opened.replace("m.reasoning_content", thought))
    plain, reasoned = words.answers(["A", "<think>go</think>A"])
    assert words.spelled([plain]) == ["\n</think>\n\nA<|im_end|>"]
    assert words.decode(plain) == "A"
    assert words.decode(reasoned) == "go\n</think>\n\nA"


@pytest.mark.parametrize("around", ["$A </s>", "<s> $A </s>"])
def test_an_encoder_decoder_has_its_tokenizers_own_form(around):
    words = tokenization(None, True, around, is_encoder_decoder=True)
    assert words.prompt_ids("go A") == words.answer_ids("go A") == words.tokenizer.encode("go A")
    assert words.decode(words.answer_ids("go A")) == "go A"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.lay_out()


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def messages_of(experiment):
    return [f"{each.location} {each.message}" for each in experiment.check()]


def test_the_check_counts_faulty_examples_and_shows_a_sound_one(folder):
    pairs = [("red", "go"), ("x" * 300, "go"), ("a", "x" * 30), ("b", "x" * 40)]
    pairs.append(("<|endoftext|>c", "go"))
    write("train.jsonl", [{"prompt": prompt, "answer": answer} for prompt, answer in pairs])
    write("val.jsonl", [{"prompt": "new", "answer": "x" * 30}, {"prompt": "red", "answer": "no"}])
    with Path("exp.ini").open("a") as file:
        file.write('[val:train]\ndata=[("val.jsonl", <prompts>), ("val.jsonl", <answers>)]\n')
    experiment = tiny.experiment("val_dataset=<val>")
    found = messages_of(experiment)
    expected = [
        ("train.jsonl:2", "1 of the 5 examples of 'train' have no trained token"),
        ("train.jsonl:3", "2 of the 5 examples of 'train' have an answer that is cut"),
        ("val.jsonl:1", "1 of the 2 examples of 'val' have a reference that is longer"),
        ("val.jsonl:2", "1 of the 2 prompts of 'val' are also in 'train'"),
    ]
    for place, text in expected:
        assert any(place in each and text in each for each in found), found
    assert (
        "  | red<|im_end|>\n  | <|im_start|>assistant\n  | [[go<|im_end|>]]" in experiment.summary()
    )


def test_the_check_finds_a_spanning_token_and_a_start_token_in_the_data(folder):
    pairs = [("red:", " go"), ("the ", "sky"), ("<|endoftext|>red:", " go")]
    write("train.jsonl", [{"prompt": prompt, "answer": answer} for prompt, answer in pairs])
    spanned, doubled = messages_of(tiny.experiment("model.chat_template=False"))
    assert "train.jsonl:2" in spanned and "spans prompt and answer" in spanned
    assert "train.jsonl:3" in doubled and "doubled start token" in doubled


def test_a_prompt_that_is_cut_is_reported(folder):
    tiny.experiment("max_steps=1", "model.max_length=80").train()
    with pytest.warns(UserWarning, match=r"are cut, being longer than the max_length of 'model'"):
        Experiment.load("out").predict(["x" * 99])


def test_the_check_finds_text_that_the_tokenizer_changes(folder):
    words = tiny.tokenizer()
    words.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("  ", " ")
    words.save_pretrained("base")
    (found,) = messages_of(tiny.experiment())
    assert "train.jsonl:1" in found and "2 of the 4 examples" in found and "give back" in found


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ bos_token * 2 }}" + tiny.CHATML, "doubled start token"),
        (tiny.CHATML.replace(">assistant\n", ">assistant: "), "differ between training and"),
        (tiny.CHATML.partition(OPEN)[0], "differ between training and"),
        (tiny.CHATML.replace("<|im_end|>", "<done>"), "would not stop"),
    ],
    ids=["start", "other-prompt", "no-prompt", "stop"],
)
def test_a_faulty_template_is_an_error(folder, template, message):
    tiny.tokenizer(template).save_pretrained("base")
    with pytest.raises(RunnerError, match=message):
        tiny.experiment().check()


def test_a_run_on_conversations_is_scored_on_last_turns_and_takes_a_string_as_a_turn(folder):
    tiny.tokenizer(QWEN3).save_pretrained("base")
    chats = [turns("red", "go"), turns("a", "<think>b</think>c", "d", "e"), turns("a", "b", "c")]
    write("train.jsonl", [{"answer": each} for each in chats])
    data = 'train.data=[("train.jsonl", <answers>)]'
    experiment = tiny.experiment("model.prompt_id=None", 'train.series=["answer"]', data)
    (found,) = messages_of(experiment)
    assert "train.jsonl:2" in found and "1 of the 3" in found and "rewrites earlier turns" in found
    assert as_trained_on(experiment.section("runner"), [], chats)[1] == ["go", "e", ""]
    experiment.train()
    words = Experiment.load("out").section("model").tokenization
    assert words.prompt_ids("red") == words.prompt_ids(turns("red"))


def test_an_evaluator_scores_the_last_turn_of_each_conversation():
    tiny.lay_out()
    chats = [turns("a", "b", "c", "go on"), turns("d", "stop")]
    Path("train.jsonl").write_text("".join(json.dumps({"messages": x}) + "\n" for x in chats))
    Path("exp.ini").write_text(tiny.INI + "[turns]\nclass=readers.conversation_reader\n")
    tiny.experiment(
        'train.series=["answer"]',
        'train.data=[("train.jsonl", <turns>)]',
        "model.prompt_id=None",
        "val_dataset=<train>",
        'evaluation=[("answer", evaluators.ChrF3)]',
    ).train()
    assert "answer/ChrF-3" in Path("out/metrics.jsonl").read_text()


def test_a_model_of_conversations_scores_answers_as_the_assistants_turns():
    tiny.lay_out()
    tiny.tokenizer(end="<|endoftext|>").save_pretrained("base")
    Path("train.jsonl").write_text(json.dumps({"messages": turns("a", "b")}) + "\n")
    sections = (
        "[turns]\nclass=readers.conversation_reader\n"
        "[beam]\nclass=decoders.BeamSearchDecoder\nparent_decoder=<model>\nbeam_size=1\nmax_steps=2\n"
        '[search]\nclass=runners.BeamSearchRunner\ndecoder=<beam>\noutput_series="answer"\n'
    )
    Path("exp.ini").write_text(tiny.INI + sections)
    data = 'train.series=["answer"]', 'train.data=[("train.jsonl", <turns>)]'
    tiny.experiment(*data, "model.prompt_id=None", "runners=[<search>]").train()
    model = Experiment.load("out")
    ((best,),) = model.n_best(["a"], 1)
    whole = {"messages": turns("a", str(best.output))}
    assert model.score([], [whole]) == pytest.approx([best.score], abs=1e-4)
    with pytest.raises(RunnerError, match="no answer to score"):
        model.score([], [{"messages": turns("a")}])
