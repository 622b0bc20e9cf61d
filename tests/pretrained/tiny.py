"""Tiny random language models with a tokenizer of their own, so that nothing is downloaded."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

from runner import Experiment

CHATML = (
    "{% for message in messages %}"
    "{% if loop.first and message.role != 'system' %}"
    "<|im_start|>system\nYou are a tiny model that likes to help.<|im_end|>\n{% endif %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
}
# Between them: rotary, learned and relative positions, sliding windows, capped logits, no
# attention.
ARCHITECTURES = {
    "llama": _DECODER,
    "qwen3": _DECODER | {"head_dim": 8},
    "mistral": _DECODER | {"sliding_window": 8},
    "gemma2": _DECODER | {"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 2.0},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.2}
    | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
}
PAIRS = {
    "red": "if x:\n    stop()",
    "green  light": "go on",
    "¿blue?": "the sky, 天",
    "a much longer one than the others": "no",
}


def tokenizer(template=CHATML, end="<|im_end|>"):
    """Bytes and a few merges. Like many real ones, it pads with its end token."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = bytewise(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=bytewise.alphabet(),
        show_progress=False,
    )
    text = "system user assistant You are a tiny model that likes to help. the sky go on stop"
    model.train_from_iterator([text], trainer)
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, bos_token="<|endoftext|>", eos_token=end, pad_token=end
    )
    made.chat_template = template
    return made


def save_base(folder, kind="llama", template=CHATML, **sizes):
    """Write a model and its tokenizer into `folder`, and return its path as a string."""
    words = tokenizer(None if kind == "t5" else template)
    ids = {f"{each}_token_id": getattr(words, f"{each}_token_id") for each in ("bos", "eos", "pad")}
    options = ARCHITECTURES.get(kind, {}) | ids | sizes
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(words), **options)
    torch.manual_seed(0)
    load_class(kind).from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def load_class(kind):
    if kind in ("t5", "bart"):
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


INI = """\
[main]
output="out"
train_dataset=<train>
trainer=<trainer>
runners=[<runner>]
batch_size=4
max_steps=2
precision="float32"

[prompts]
class=readers.jsonl_reader
field="prompt"
tokenize=False

[answers:prompts]
field="answer"

[train]
class=dataset.load
series=["prompt", "answer"]
data=[("train.jsonl", <prompts>), ("train.jsonl", <answers>)]

[lora]
class=peft.LoraConfig
r=8
lora_alpha=32
target_modules="all-linear"

[model]
class=decoders.PretrainedDecoder
model="base"
prompt_id="prompt"
data_id="answer"
adapter=<lora>
max_output_len=24

[adam]
class=torch.optim.AdamW
lr=3e-3

[trainer]
class=trainers.CrossEntropyTrainer
decoders=[<model>]
optimizer=<adam>

[runner]
class=runners.GreedyRunner
decoder=<model>
output_series="answer"
"""


def lay_out(folder=".", kind="llama", pairs=PAIRS, **options):
    """Write `base`, `train.jsonl` and `exp.ini` into `folder`."""
    save_base(Path(folder, "base"), kind, **options)
    rows = (json.dumps({"prompt": prompt, "answer": answer}) for prompt, answer in pairs.items())
    Path(folder, "train.jsonl").write_text("".join(f"{row}\n" for row in rows))
    Path(folder, "exp.ini").write_text(INI)


def experiment(*changes):
    """The experiment that `lay_out` wrote into the working directory."""
    return Experiment("exp.ini", config_changes=changes, quiet=True)
