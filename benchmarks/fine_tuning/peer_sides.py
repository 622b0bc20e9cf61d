"""The peers' programs. They run in TRL's environment, which has no `runner`.

python peer_sides.py trl|plain MODEL PRECISION DEVSET_CSV
python peer_sides.py generate MODEL PRECISION INPUTS_CSV OUTPUTS_JSON

After each step a trainer prints its number, and its tokens in examples of the mean length. Batches
that are grouped by length are far from the mean, and only a few of them are timed.
"""

import json
import random
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
import workload


def _load(model: str, precision: str) -> tuple[Any, Any]:
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=precision)
    return network, transformers.AutoTokenizer.from_pretrained(model)


def _report(step: int, examples: float) -> None:
    print(f"\nstep {step} examples {examples}", flush=True)


def with_trl(model: str, precision: str, data: str) -> None:
    """Its fastest settings on a CPU: narrow weights, grouping by length and no recomputation."""
    import datasets
    import peft
    import trl

    class Reporting(transformers.TrainerCallback):
        seen = 0

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            _report(state.global_step, (state.num_input_tokens_seen - self.seen) / mean_length)
            self.seen = state.num_input_tokens_seen

    network, tokenizer = _load(model, precision)
    rows = [
        {"prompt": workload.turn("user", prompt), "completion": workload.turn("assistant", answer)}
        for prompt, answer in workload.read_pairs(data)
    ]
    config = trl.SFTConfig(
        per_device_train_batch_size=workload.BATCH_SIZE,
        learning_rate=workload.LEARNING_RATE,
        use_cpu=True,
        bf16=precision == "bfloat16",
        gradient_checkpointing=False,
        train_sampling_strategy="group_by_length",
        include_num_input_tokens_seen="non_padding",
        disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(
        network,
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **workload.LORA),
        callbacks=[Reporting()],
    )
    mean_length = fmean(map(len, trainer.train_dataset[:]["input_ids"]))
    trainer.train()


def with_plain_loop(model: str, precision: str, data: str) -> None:
    """transformers and peft alone, on batches of examples that are sorted by length."""
    import peft

    network, tokenizer = _load(model, precision)
    network = peft.get_peft_model(network, peft.LoraConfig(**workload.LORA)).train()
    trained = [each for each in network.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, workload.LEARNING_RATE)

    pairs = workload.read_pairs(data)
    turns = [workload.turn("user", prompt) for prompt, _ in pairs]
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    answers = tokenizer([answer + tokenizer.eos_token for _, answer in pairs])["input_ids"]
    examples = sorted(zip(prompts, answers, strict=True), key=lambda each: sum(map(len, each)))
    mean_length = fmean(sum(map(len, each)) for each in examples)
    starts = list(range(0, len(examples), workload.BATCH_SIZE))
    random.Random(0).shuffle(starts)

    for step, start in enumerate(starts, 1):
        batch = examples[start : start + workload.BATCH_SIZE]
        inputs = tokenizer.pad({"input_ids": [x + y for x, y in batch]}, return_tensors="pt")
        labels = torch.full_like(inputs["input_ids"], -100)
        for row, (prompt, answer) in zip(labels, batch, strict=True):
            row[len(prompt) : len(prompt) + len(answer)] = torch.tensor(answer)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = network(**inputs, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        _report(step, int(inputs["attention_mask"].sum()) / mean_length)


def with_generate(model: str, precision: str, inputs: str, outputs: str) -> None:
    """Greedy answers in batches of similar length. It writes them with their seconds, as JSON."""
    network, tokenizer = _load(model, precision)
    tokenizer.padding_side = "left"
    prompts = [prompt for prompt, _ in workload.read_pairs(inputs)]
    started = time.perf_counter()
    ordered = sorted(prompts, key=lambda prompt: len(tokenizer.encode(prompt)))
    answers: dict[str, str] = {}
    for start in range(0, len(ordered), workload.GENERATION_BATCH_SIZE):
        batch = ordered[start : start + workload.GENERATION_BATCH_SIZE]
        turns = [workload.turn("user", prompt) for prompt in batch]
        given = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        made = network.generate(**given, do_sample=False, max_new_tokens=workload.LONGEST_ANSWER)
        texts = tokenizer.decode(made[:, given["input_ids"].shape[1] :], skip_special_tokens=True)
        answers.update(zip(batch, texts, strict=True))
    result = [time.perf_counter() - started, [answers[prompt] for prompt in prompts]]
    Path(outputs).write_text(json.dumps(result))


if __name__ == "__main__":
    {"trl": with_trl, "plain": with_plain_loop, "generate": with_generate}[sys.argv[1]](
        *sys.argv[2:]
    )
