"""Whether a pretrained model would learn what its data says, and one example to show it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby, islice
from typing import Any, NamedTuple, cast

import numpy as np

from runner.config.diagnostics import printable
from runner.decoders import BeamSearchDecoder, PretrainedDecoder
from runner.errors import Problem, Setting, warning
from runner.feeding import Arrays, Corpus, Field, Window
from runner.pretrained import Answers, as_conversation, is_conversation, plain_text
from runner.running.dataset_run import DatasetRun
from runner.training.plan import TrainingPlan

# A token can span a prompt and its answer only within so many tokens of where they meet.
_SEAM_TOKENS = 3
_DECODED_AT_ONCE = 1024
# Of a long stretch of the shown example, so many characters are kept at each end.
_SHOWN_CHARACTERS = 150
_SHOWN_STRETCHES = 8
# A message quotes so many characters of a template's text.
_QUOTED = 50


class _Example(NamedTuple):
    """An example as it was read, and its uncut tokens. `context` holds trained ones as `~id`."""

    number: int
    prompt: Any
    answer: Any
    context: np.ndarray
    target: np.ndarray


@dataclass(frozen=True)
class _Fault:
    """What is wrong with an example. `text` follows "3 of the 10 examples of 'train'"."""

    text: str
    hint: str
    argument: str = "data_id"
    is_fatal_for_all: bool = False


_UNTRAINED = _Fault(
    "have no trained token",
    "an example needs an answer, and a prompt that leaves room for it",
    is_fatal_for_all=True,
)
_SPANNED = _Fault(
    "would have a token that spans prompt and answer, so they are split in an unusual place",
    "end the prompt with a line break or a colon, and move a space at its end to the answer",
)
_REWRITTEN = _Fault(
    "have earlier answers that are not trained, since the chat template rewrites earlier turns",
    "to train each answer, also give the conversation up to that answer as an example",
    "chat_template",
)
_STARTED_TWICE = _Fault(
    "begin with the start token, which is read as plain text to avoid a doubled start token",
    "remove it from the data; it is added where the model needs it",
)
_STOPPED_EARLY = _Fault(
    "have a token inside the answer at which generation would stop",
    "see eos_token_id in the model's generation_config.json",
)
_ALTERED = _Fault(
    "have text that the tokenizer cannot give back",
    "the model reads and writes it changed; a model with a byte-level tokenizer keeps all text",
    "model",
)


def language_model_problems(plan: TrainingPlan) -> Iterator[Problem]:
    """The faults of each pretrained decoder's template, and those of all its examples."""
    for decoder in _decoders(plan):
        training = _training_corpora(plan, decoder)
        if training and decoder.tokenization.uses_chat:
            yield from _template_problems(decoder)
        for corpus in training:
            for answers in _answer_fields(decoder, corpus):
                yield from _counted(decoder, corpus, answers, _faults(decoder, corpus, answers))
        for dataset_run in plan.dataset_runs.values():
            yield from _reference_problems(decoder, dataset_run)
        for corpus in training:
            yield from _overlap_problems(decoder, corpus, plan)


def _decoders(plan: TrainingPlan) -> list[PretrainedDecoder]:
    return [each for each in plan.assembly.graph.parts if isinstance(each, PretrainedDecoder)]


def _training_corpora(plan: TrainingPlan, decoder: PretrainedDecoder) -> list[Corpus]:
    return [each for each in plan.corpora.values() if _answer_fields(decoder, each)]


def _answer_fields(decoder: PretrainedDecoder, corpus: Corpus) -> list[Answers]:
    """One field for each series of answers, of which preferences have two."""
    by_series: dict[str, Answers] = {}
    for field in corpus.fields if decoder.contexts in corpus.fields else ():
        if isinstance(field, Answers) and field.tokenization is decoder.tokenization:
            by_series.setdefault(field.series, field)
    return list(by_series.values())


def _template_problems(decoder: PretrainedDecoder) -> Iterator[Problem]:
    words, setting = decoder.tokenization, Setting(decoder, "chat_template")
    template, tokenizer = words.template, words.tokenizer
    assert template is not None
    if words.prompt_ids("Question")[:2] == [tokenizer.bos_token_id] * 2:
        message = f"the chat template begins with a doubled start token, {tokenizer.bos_token}"
        yield Problem(message, setting, "give a chat_template that writes it once")
    if words.is_encoder_decoder:
        return
    prompt, header = template.prompt, template.header
    if not header.startswith(prompt) or (template.lead.strip() and not template.opens_answers):
        yield Problem(
            "the chat template's prompt tokens differ between training and inference: an answer "
            f"follows {header[-_QUOTED:]!r}, but is asked for with {prompt[-_QUOTED:]!r}",
            setting,
            "give a chat_template whose add_generation_prompt writes what precedes an answer",
            # A reasoning model's prompt may go on to open a thought. We train on that prompt too.
            severity="warning" if prompt.startswith(header) else "error",
        )
    if template.stop is None and (ending := template.ending.strip()):
        yield Problem(
            f"the chat template ends an answer with {ending!r}, which is no stop token of this "
            "model, so generation would not stop at it",
            setting,
            "end the template's answers with {{ eos_token }}",
        )


def _arrays(window: Window, field: Field) -> list[np.ndarray]:
    arrays = cast(Arrays, window.columns[field]).arrays
    return [arrays[row] for row in window.rows.tolist()]


def _examples(decoder: PretrainedDecoder, corpus: Corpus, answers: Answers) -> Iterator[_Example]:
    """The examples that training keeps."""
    series = map(corpus.dataset.exact_series, [decoder.contexts.series, answers.series])
    texts = enumerate(zip(*series, strict=True))
    for window in corpus.kept():
        encoded = _arrays(window, decoder.contexts), _arrays(window, answers)
        for index, context, target in zip(window.indices.tolist(), *encoded, strict=True):
            prompt, answer = next(pair for number, pair in texts if number == index)
            yield _Example(index, prompt, answer, context, target)


def _ids(context: np.ndarray) -> np.ndarray:
    return np.where(context < 0, ~context, context)


def _room(decoder: PretrainedDecoder, context: np.ndarray) -> int:
    """How many tokens of an answer fit after this context."""
    words = decoder.tokenization
    return words.limit if words.is_encoder_decoder else max(0, words.limit - len(context))


def _faults(
    decoder: PretrainedDecoder, corpus: Corpus, answers: Answers
) -> Iterator[tuple[int, list[_Fault]]]:
    """The number and the faults of each example."""
    words = decoder.tokenization
    merges = cache(lambda before, after: words.merges(list(before), list(after)))
    stops, start = {words.special.end, *words.other_ends}, words.tokenizer.bos_token
    examples = _examples(decoder, corpus, answers)
    while chunk := list(islice(examples, _DECODED_AT_ONCE)):
        contexts = [_ids(each.context).tolist() for each in chunk]
        targets = [each.target.tolist() for each in chunk]
        decoded = words.spelled(contexts), words.answer_texts(targets)
        for example, context, target, read, written in zip(
            chunk, contexts, targets, *decoded, strict=True
        ):
            faults = list(filter(None, [_length_fault(decoder, answers, example)]))
            has_prompt = decoder.prompt_id is not None or is_conversation(example.prompt)
            asked = _prompt_texts(example.prompt) if has_prompt else []
            wanted = words.answer_text(example.answer)
            if not stops.isdisjoint(target[:-1]):
                faults.append(_STOPPED_EARLY)
            # A template may trim a turn's text.
            elif written != wanted or not all(each.strip() in read for each in asked):
                faults.append(_ALTERED)
            if start and (asked or [wanted])[0].startswith(start):
                faults.append(_STARTED_TWICE)
            seam = tuple(context[-_SEAM_TOKENS:]), tuple(target[:_SEAM_TOKENS])
            if has_prompt and not words.is_encoder_decoder and merges(*seam):
                faults.append(_SPANNED)
            if decoder.prompt_id is None and words.rewrites_turns(example.prompt):
                faults.append(_REWRITTEN)
            yield example.number, faults


def _prompt_texts(prompt: Any) -> list[str]:
    if not is_conversation(prompt):
        return [plain_text(prompt)]
    turns = as_conversation(prompt).turns
    return [each["content"] for each in turns if each["role"] in ("system", "user")]


def _length_fault(decoder: PretrainedDecoder, answers: Answers, example: _Example) -> _Fault | None:
    limit, room = decoder.tokenization.limit, _room(decoder, example.context)
    kept = len(example.target[: answers.max_length][:room])
    has_earlier_answers = bool((example.context[:limit] < 0).any())
    if not kept and not has_earlier_answers:
        if len(example.context) < limit:
            return _UNTRAINED
        text = f"have no trained token, since the prompt fills all {limit:,} positions"
        return replace(_UNTRAINED, text=text, argument="max_length")
    if kept < len(example.target):
        by_model = kept == room
        bound = f"the limit of {limit:,} tokens" if by_model else f"max_output_len={kept}"
        return _Fault(
            f"have an answer that is cut by {bound}, and so no trained stop token",
            "raise the limit, or shorten or remove these examples",
            "max_length" if by_model else "max_output_len",
            # A model that never learns to stop is of use only for continuing text.
            is_fatal_for_all=decoder.prompt_id is not None,
        )
    if len(example.context) > limit:
        text = f"have a prompt that is cut to {limit:,} tokens"
        return _Fault(text, "raise the limit, or shorten these examples", "max_length")
    return None


def _counted(
    decoder: PretrainedDecoder,
    corpus: Corpus,
    answers: Answers,
    found: Iterable[tuple[int, list[_Fault]]],
) -> Iterator[Problem]:
    """One problem for each kind of fault, at the first example that has it."""
    numbers: dict[_Fault, list[int]] = {}
    total = 0
    for number, faults in found:
        total += 1
        for fault in faults:
            numbers.setdefault(fault, []).append(number)
    dataset = corpus.dataset
    series = "" if answers.series == decoder.data_id else f" (series '{answers.series}')"
    for fault, faulty in numbers.items():
        yield Problem(
            f"{len(faulty):,} of the {total:,} examples of '{dataset.name}'{series} {fault.text}; "
            f"the first is example {faulty[0] + 1}",
            Setting(decoder, fault.argument, remark=f"'{decoder.name}' reads them"),
            fault.hint,
            severity="error" if fault.is_fatal_for_all and len(faulty) == total else "warning",
            location=dataset.locate(answers.series, faulty[0]),
        )


def _reference_problems(decoder: PretrainedDecoder, dataset_run: DatasetRun) -> Iterator[Problem]:
    """References that no output can equal, since generation is cut off before their end."""
    corpus = dataset_run.corpus
    limits = [
        each.decoder.max_steps
        for each in dataset_run.runners
        if isinstance(each.decoder, BeamSearchDecoder) and each.decoder.parent_decoder is decoder
    ]
    if not limits and decoder.prompts in corpus.fields:
        limits = [decoder.max_output_len]
    if not limits or not (decoder.prompt_id or decoder.tokenization.uses_chat):
        return
    limit = min(limits)
    fault = _Fault(
        f"have a reference that is longer than generation may write ({limit:,} tokens, and "
        f"{decoder.tokenization.limit:,} with the prompt)",
        "their scores will be too low; raise max_output_len, or a beam's max_steps",
        "max_output_len",
    )

    def found(answers: Answers) -> Iterator[tuple[int, list[_Fault]]]:
        for window in corpus.windows():
            encoded = _arrays(window, decoder.contexts), _arrays(window, answers)
            for index, context, target in zip(window.indices.tolist(), *encoded, strict=True):
                # An output is whole even if there is no room for its stop token.
                is_long = len(target) - 1 > min(limit, _room(decoder, context))
                yield index, [fault] * is_long

    for answers in _answer_fields(decoder, corpus):
        if answers.series == decoder.data_id:
            yield from _counted(decoder, corpus, answers, found(answers))


def _overlap_problems(
    decoder: PretrainedDecoder, train: Corpus, plan: TrainingPlan
) -> Iterator[Problem]:
    """Validation and test prompts that are also in training, with whatever answer."""
    has_prompts = decoder.prompt_id is not None or decoder.tokenization.uses_chat
    fields = [decoder.contexts, decoder.prompts] if has_prompts else _answer_fields(decoder, train)

    def keys(windows: Iterable[Window], field: Field) -> Iterator[tuple[int, int]]:
        for window in windows:
            for index, ids in zip(window.indices.tolist(), _arrays(window, field), strict=True):
                yield index, hash(_ids(ids).tobytes())

    known = cache(lambda: {key for _, key in keys(train.kept(), fields[0])})
    for dataset, dataset_run in plan.dataset_runs.items():
        corpus = dataset_run.corpus
        field = next((each for each in fields if each in corpus.fields), None)
        # Whoever names the training set itself for validation knows that it overlaps.
        if field is None or dataset is train.dataset:
            continue
        if seen := [index for index, key in keys(corpus.windows(), field) if key in known()]:
            problem = warning(
                f"{len(seen):,} of the {len(corpus):,} {'prompts' if has_prompts else 'texts'} of "
                f"'{dataset.name}' are also in '{train.dataset.name}'; the first is example "
                f"{seen[0] + 1}",
                Setting(dataset, "data"),
                "its scores will flatter the model; remove them from one of the two",
                Setting(train.dataset, "data", remark="the training data is named here"),
            )
            yield replace(problem, location=dataset.locate(field.series, seen[0]))


def shown_examples(plan: TrainingPlan) -> Iterator[str]:
    """For each pretrained decoder, the lines that show an example as the model is trained on it."""
    for decoder in _decoders(plan):
        for corpus in _training_corpora(plan, decoder)[:1]:
            answers = _answer_fields(decoder, corpus)[0]
            for example in islice(_examples(decoder, corpus, answers), 1):
                yield (
                    f"Example {example.number + 1} of '{corpus.dataset.name}' as '{decoder.name}' "
                    "reads it, with the trained tokens in [[ ]]:"
                )
                lines = _marked(decoder, answers, example).split("\n")
                yield from (f"  | {printable(line)}" for line in lines)


def _marked(decoder: PretrainedDecoder, answers: Answers, example: _Example) -> str:
    words = decoder.tokenization
    target = example.target[: answers.max_length][: _room(decoder, example.context)]
    tokens = np.concatenate([example.context[: words.limit], ~target]).tolist()
    stretches = []
    for is_trained, run in groupby(tokens, lambda each: each < 0):
        (text,) = words.spelled([[~each if is_trained else each for each in run]])
        if len(text) > 3 * _SHOWN_CHARACTERS:
            text = f"{text[:_SHOWN_CHARACTERS]} (...) {text[-_SHOWN_CHARACTERS:]}"
        stretches.append(f"[[{text}]]" if is_trained else text)
    if len(stretches) > _SHOWN_STRETCHES:
        stretches[_SHOWN_STRETCHES // 2 : -_SHOWN_STRETCHES // 2] = ["\n(...)\n"]
    return "".join(stretches)
