"""How prompts, answers and conversations become the tokens of a pretrained model, and back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from runner.errors import SettingError
from runner.feeding import ExampleError
from runner.pretrained._chat import ChatTemplate, Conversation, as_conversation, is_conversation
from runner.pretrained._encoder import Encoder
from runner.vocabulary import SpecialIds, Vocabulary
from runner.writers import ExactText

# So many of a prompt's last characters are enough to tell how an answer's first token looks.
_ANCHOR_LENGTH = 40


@dataclass(frozen=True)
class _Form:
    """How an answer is written: in a chat, or as plain text.

    Attributes:
        end: Its stop token.
        lead: The text before it.
        tail: The text between it and the stop token.
        anchors: Texts after which it is tokenized, so that SentencePiece adds no space to it. The
            first that does not merge with the answer is used.
    """

    end: int
    lead: str = ""
    tail: str = ""
    anchors: tuple[str, ...] = ()


class Tokenization(Vocabulary):
    """A pretrained model's tokenizer and chat template, as a vocabulary.

    Padding and the start symbol are one id past the model's last, since any real token may occur
    in a text. Many models even use their end token as their padding.

    Args:
        size: How many tokens the model scores.
        stop_ids: The tokens at which the model's own settings end a generation.
        limit: The most positions that the model can read.
        with_template: Whether the tokenizer's chat template is used.
        has_prompts: Whether the prompts are a series of their own.
        notes: Is stored with the run. It remembers whether the data held conversations.

    Attributes:
        template: The chat template, if one is used.
        other_ends: Tokens that end a generation, besides the one that is trained.
    """

    segments = True

    def __init__(
        self,
        tokenizer: Any,
        size: int,
        stop_ids: Sequence[int],
        limit: int,
        is_encoder_decoder: bool,
        with_template: bool,
        has_prompts: bool,
        notes: dict[str, Any],
    ) -> None:
        super().__init__([])
        self.tokenizer, self.limit, self.is_encoder_decoder = tokenizer, limit, is_encoder_decoder
        self._has_prompts, self._notes = has_prompts, notes
        self.words = [each or "" for each in tokenizer.convert_ids_to_tokens(list(range(size)))]
        own_ends = [tokenizer.eos_token_id, *stop_ids]
        ends = [each for each in own_ends if each is not None and 0 <= each < size]
        stops = [self.words[each] for each in ends if self.words[each]]
        self.template = template = ChatTemplate(tokenizer, stops) if with_template else None

        added = tokenizer.get_added_vocab()
        frame = [*template.frame, *filter(None, [template.stop])] if template else []
        source = str(tokenizer.chat_template) if template else ""
        markup = [each for each in added if each.strip() and each in source]
        self._encoder = Encoder(tokenizer, frame, markup)
        end = ends[0] if ends else size
        if template and template.stop and not is_encoder_decoder:
            end = tokenizer.convert_tokens_to_ids(template.stop)
        if end >= size:
            hint = "set the tokenizer's eos_token, or end the template's turns with a known token"
            raise SettingError("this model has no stop token that it can write", "model", hint=hint)
        self.special = SpecialIds(pad=size, start=size, end=end, unknown=size)
        self.other_ends = tuple(each for each in dict.fromkeys(ends) if each != end)
        self._ends = {end, *ends}

        self._before_prompt, self._after_prompt = _around(tokenizer(text="x"))
        self._before_answer: list[int] = []
        if is_encoder_decoder:
            self._before_answer = _around(tokenizer(text_target="x"))[0]
        else:
            self._after_prompt = []  # An end token there would close the text before its answer.
        self._plain, self._chat = self._forms(ends[0] if ends else end)
        named = [tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id]
        self._silent = {*named, *map(added.get, frame), *self._before_answer, size}
        # Text is decoded after another token, or SentencePiece would drop its first space.
        (self._opening,) = self._encoder.encode(["a"])
        self._margins = {each: self._margins_of(each) for each in (self._plain, self._chat)}

    def _forms(self, plain_end: int) -> tuple[_Form, _Form]:
        plain = _Form(plain_end)
        if self.is_encoder_decoder:
            return plain, plain
        first, second = self._encoder.encode(["a", "b"])
        adds_space = self._encoder.decode([first + second])[0].endswith(" b")
        if adds_space:
            plain = _Form(plain_end, lead=" ", anchors=("\n",))
        if (template := self.template) is None:
            return plain, plain
        anchors = (template.prompt[-_ANCHOR_LENGTH:], "\n", ".") if adds_space else ()
        return plain, _Form(self.special.end, template.lead, template.tail, anchors)

    def _margins_of(self, form: _Form) -> tuple[str, str]:
        """What decoding gives before and after an answer's own text."""
        (ids,) = self._continuations([(f"{form.lead}7{form.tail}", form)])
        before, _, after = self._spoken([ids])[0].rpartition("7")
        return before, after

    @property
    def uses_chat(self) -> bool:
        """Whether a prompt that is a plain string is a user's turn in the chat template."""
        is_chat = self._has_prompts or self._notes.get("conversations", False)
        return self.template is not None and is_chat

    def note_kind(self, example: Any) -> None:
        """The first example of a run decides whether the run converses or continues text."""
        self._notes.setdefault("conversations", is_conversation(example))

    # Prompts

    def prompt_ids(self, prompt: Any) -> list[int]:
        """The tokens after which the model answers a text or a whole conversation."""
        return self.prompts([prompt])[0]

    def prompts(self, examples: list[Any], holds_answer: bool = False) -> list[list[int]]:
        """The tokens after which the model answers. With `holds_answer`, that one is left out."""
        texts = _each(lambda example: self._prompt_text(example, holds_answer), examples)
        rows = self._encoder.encode(texts)
        for index, example in enumerate(examples):
            if not (self.uses_chat or is_conversation(example)):
                rows[index] = self._before_prompt + rows[index] + self._after_prompt
        return [row or self.start_ids() for row in rows]

    def contexts(self, examples: list[Any]) -> list[list[int]]:
        """What precedes the answer in whole examples. Earlier answers are given as `~id`."""

        def context(example: Any) -> list[int]:
            if not is_conversation(example):
                return self.start_ids()
            text, spans = self._history(example)
            return self._encoder.encode_marked(text, list(filter(None, spans)))

        return _each(context, examples)

    def start_ids(self) -> list[int]:
        """What a plain text follows."""
        start = self.tokenizer.bos_token_id
        return [self._plain.end if start is None else start]

    def rewrites_turns(self, example: Any) -> bool:
        """Whether the template changes earlier answers or their prompts, which go untrained."""
        if not is_conversation(example):
            return False
        roles = [each["role"] for each in as_conversation(example).turns[:-1]]
        return "assistant" in roles and None in self._history(example)[1]

    def _prompt_text(self, example: Any, holds_answer: bool) -> str:
        if not is_conversation(example):
            if not self.uses_chat:
                return self._encoder.quoted(plain_text(example))
            example = [{"role": "user", "content": plain_text(example)}]
        return self._template().render(self._asked(example, holds_answer))

    def _history(self, example: Any) -> tuple[str, list[tuple[int, int] | None]]:
        asked, template = self._asked(example, holds_answer=True), self._template()
        text = template.render(asked)
        return text, template.earlier_answers(asked, text)

    def _asked(self, example: Any, holds_answer: bool) -> Conversation:
        conversation = self._quoted(as_conversation(example))
        self._template().require_whole(conversation)
        if not holds_answer or conversation.answer is None:
            return conversation
        if len(conversation.turns) == 1:
            raise ValueError("this conversation has no turn before the assistant's")
        return conversation.before(-1)

    def _quoted(self, conversation: Conversation) -> Conversation:
        # A system turn may show the model its own markup, as in "answer inside <tool_call>".
        turns = [
            self._encoder.quoted(each, with_markup=each["role"] not in ("assistant", "system"))
            for each in conversation.turns
        ]
        return Conversation(turns, self._encoder.quoted(conversation.tools, with_markup=True))

    def _template(self) -> ChatTemplate:
        if self.template is None:
            hint = "set the decoder's chat_template, or use the model's instruction-tuned form"
            raise SettingError("a conversation needs a chat template", hint=hint)
        return self.template

    # Answers

    def answer_ids(self, answer: Any) -> list[int]:
        """The tokens of an answer, with the token that ends it."""
        return self.answers([answer])[0]

    def answers(self, examples: list[Any]) -> list[list[int]]:
        """The tokens of each answer and its stop. A conversation that is a prompt has none."""
        written = _each(self._written, examples)
        rows = iter(self._continuations(list(filter(None, written))))
        return [
            [*self._before_answer, *next(rows), each[1].end] if each else [] for each in written
        ]

    def reference(self, example: Any) -> Any:
        """What evaluators compare an output with: of a conversation, its last answer."""
        return self.answer_text(example) if is_conversation(example) else example

    def answer_text(self, example: Any) -> ExactText:
        """What the model should write for this answer."""
        text, form = self._written(example) or ("", self._chat)
        text = self._encoder.unquoted(text)
        return ExactText(text.removeprefix(form.lead).removesuffix(form.tail))

    def _written(self, example: Any) -> tuple[str, _Form] | None:
        if is_conversation(example):
            form, conversation = self._chat, as_conversation(example)
        else:
            form = self._chat if self._has_prompts else self._plain
            conversation = Conversation([{"role": "assistant", "content": plain_text(example)}])
        is_in_chat = is_conversation(example) or (self._has_prompts and self.uses_chat)
        if self._has_prompts and conversation.answer is None:
            raise ValueError("an answer must end with the assistant's turn")
        if (turn := self._encoder.quoted(conversation.answer)) is None:
            return None
        if turn.get("weight") == 0:
            raise ValueError("the last answer has weight 0; end the conversation before it")
        if not is_in_chat or self._template().is_plain(turn):
            return form.lead + turn["content"] + form.tail, form
        template = self._template()
        template.require_whole(Conversation([{"role": "user", "content": "?"}, turn]))
        text, stop = template.written(turn, conversation.tools)
        if stop is None and template.stop is not None:
            raise SettingError(
                f"the chat template ends this turn with {text[-20:]!r}, at which generation would "
                "not stop",
                hint="add its stop token to eos_token_id in the model's generation_config.json",
            )
        if stop is not None and not self.is_encoder_decoder:
            form = replace(form, end=self.tokenizer.convert_tokens_to_ids(stop))
        return text, form

    def _continuations(self, written: list[tuple[str, _Form]]) -> list[list[int]]:
        """The tokens of texts that follow a prompt, without changing the prompt's own tokens."""
        rows: dict[int, list[int]] = {}
        for anchors in {form.anchors for _, form in written}:
            left = [index for index, (_, form) in enumerate(written) if form.anchors == anchors]
            for anchor in *anchors, "":
                texts = [anchor + written[index][0] for index in left]
                own, *joined = self._encoder.encode([anchor, *texts])
                for index, ids in zip(left, joined, strict=True):
                    if ids[: len(own)] == own:
                        rows[index] = ids[len(own) :]
                left = [index for index in left if index not in rows]
        return [rows[index] for index in range(len(written))]

    def merges(self, prompt: list[int], answer: list[int]) -> bool:
        """Whether, in one text, a token would span the end of a prompt and its answer's start."""
        before, joined = self._encoder.decode([prompt, prompt + answer])
        own, together = self._encoder.encode([before, joined])
        return together[: len(own)] != own

    # Back to text

    def decode(self, ids: Iterable[int]) -> Any:
        """The text, exactly, of the ids that come before the first stop token."""
        return self.answer_texts([ids.tolist() if hasattr(ids, "tolist") else list(ids)])[0]

    def answer_texts(self, rows: list[list[int]]) -> list[ExactText]:
        before, after = self._margins[self._chat if self.uses_chat else self._plain]
        texts = self._spoken(rows)
        return [ExactText(each.removeprefix(before).removesuffix(after)) for each in texts]

    def spelled(self, rows: list[list[int]]) -> list[str]:
        """The text of any tokens, control tokens included."""
        opening, *texts = self._encoder.decode([self._opening + each for each in [[], *rows]])
        return [each[len(opening) :] for each in texts]

    def _spoken(self, rows: list[list[int]]) -> list[str]:
        ended = (takewhile(lambda index: index not in self._ends, row) for row in rows)
        return self.spelled([[each for each in row if each not in self._silent] for row in ended])


def plain_text(example: Any) -> str:
    """A text, or the words that a reader has split it into."""
    if isinstance(example, str):
        return example
    if isinstance(example, list | tuple) and all(isinstance(each, str) for each in example):
        return " ".join(example)
    raise ValueError(f"expected text or a conversation, found {type(example).__name__}")


def _each(function: Callable[[Any], Any], examples: list[Any]) -> list[Any]:
    results = []
    for index, example in enumerate(examples):
        try:
            results.append(function(example))
        except SettingError as error:
            problem = error.problems[0]
            raise ExampleError(problem.message, index, hint=problem.hint) from None
        except ValueError as error:
            raise ExampleError(str(error), index) from None
    return results


def _around(encoded: Any) -> tuple[list[int], list[int]]:
    """The tokens that a tokenizer has put before and after a text."""
    ids = encoded["input_ids"]
    own = [place for place, each in enumerate(encoded.sequence_ids()) if each is not None]
    return ids[: own[0]], ids[own[-1] + 1 :]
