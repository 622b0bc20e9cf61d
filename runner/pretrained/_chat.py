"""Conversations in the forms that files have, and the text that a chat template makes of them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from runner.errors import SettingError

Turn = dict[str, Any]

_TURN_KEYS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
_QUESTION: Turn = {"role": "user", "content": "Question"}
# This stands in for an answer while we find out what a template writes around one.
_ANSWER = "Zq1answer"
_THOUGHT_KEYS = ("reasoning_content", "thinking")
_THOUGHT_END = "</think>"
_OTHER_TEMPLATE = "give the decoder a chat_template that does, or use another model"


@dataclass(frozen=True)
class Conversation:
    """Turns and tools in the form that chat templates take."""

    turns: list[Turn]
    tools: list[Any] | None = None

    @property
    def answer(self) -> Turn | None:
        """The last turn, if it is the assistant's."""
        return self.turns[-1] if self.turns[-1]["role"] == "assistant" else None

    def before(self, index: int) -> "Conversation":
        return replace(self, turns=self.turns[:index])


def is_conversation(example: Any) -> bool:
    if isinstance(example, list | tuple):
        return any(isinstance(each, Mapping) for each in example)
    return isinstance(example, Mapping)


def as_conversation(example: Any) -> Conversation:
    """Read the `messages` or the ShareGPT form. Raises `ValueError` for anything else."""
    record = example if isinstance(example, Mapping) else {"messages": example}
    given = next((record[key] for key in _TURN_KEYS if record.get(key)), None)
    if not isinstance(given, list | tuple):
        raise ValueError("a conversation needs a list of turns in 'messages' or 'conversations'")
    turns = [_turn(each, number) for number, each in enumerate(given, 1)]
    if system := _content(record.get("system")):
        if turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": system})
        elif turns[0]["content"] != system:
            raise ValueError("this conversation has both 'system' and a different system turn")
    _link_results_to_calls(turns)
    tools = [
        each if "function" in each else {"type": "function", "function": each}
        for each in _objects(record.get("tools"), "'tools'")
    ]
    return Conversation(turns, tools or None)


def _turn(given: Any, number: int) -> Turn:
    if not isinstance(given, Mapping):
        raise ValueError(f"turn {number} is a {type(given).__name__}, without a role")
    # Tables give each turn every key, with null where it has no value.
    turn = {key: value for key, value in given.items() if value is not None}
    role, content = turn.pop("from", turn.get("role")), turn.pop("value", turn.get("content"))
    if not isinstance(role, str):
        raise ValueError(f"turn {number} has neither 'role' nor 'from'")
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if role == "function_call":
        role, content, calls = "assistant", None, content
    if content is None and not calls:
        raise ValueError(f"turn {number} has neither 'content' nor 'value'")
    role = _ROLES.get(role, role)
    if role == "tool" and isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False)
    turn |= {"role": role, "content": _content(content)}
    if calls := _objects(calls, f"the tool call of turn {number}"):
        turn["tool_calls"] = [_call(each, number, place) for place, each in enumerate(calls)]
    return turn


def _content(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list | tuple) else [content]
    if not all(isinstance(each, Mapping) and isinstance(each.get("text"), str) for each in parts):
        raise ValueError(f"a turn's content must be text, and one is {str(content)[:60]}")
    return "".join(each["text"] for each in parts)


def _objects(value: Any, name: str) -> list[Any]:
    """JSON objects, which files hold singly or in a list, and often inside a string."""
    if isinstance(value, str) and value:
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(f"{name} is not valid JSON: {error}") from None
    objects = list(value) if isinstance(value, list | tuple) else [value] if value else []
    if not all(isinstance(each, Mapping) for each in objects):
        raise ValueError(f"{name} must hold JSON objects")
    return objects


def _call(call: Mapping[str, Any], number: int, place: int) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"the tool call of turn {number} has no 'name'")
    given = function.get("arguments", function.get("parameters"))
    arguments = _objects(given, f"'arguments' in turn {number}")
    if len(arguments) > 1:
        raise ValueError(f"'arguments' in turn {number} must be one JSON object")
    return {
        # Mistral's templates refuse a call without an id of nine characters.
        "id": call.get("id") or f"call{number:03}{place:02}",
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments[0] if arguments else {}},
    }


def _link_results_to_calls(turns: list[Turn]) -> None:
    waiting: list[str] = []
    for turn in turns:
        if turn["role"] != "tool":
            waiting = [call["id"] for call in turn.get("tool_calls", ())]
        elif waiting:
            turn.setdefault("tool_call_id", waiting.pop(0))


class ChatTemplate:
    """A tokenizer's chat template, and what it writes around an answer.

    Args:
        stops: The tokens at which the model's own settings end a generation.

    Attributes:
        prompt: The text that it makes of one short question.
        header: What precedes the answer to that question once the answer is written.
        ending: What follows that answer.
        opens_answers: Whether `add_generation_prompt` adds anything.
        lead: What it puts between a prompt and the text of the answer, such as a space.
        tail: What it puts between that text and the stop token.
        stop: The token with which it ends an answer, if there is one.
        frame: Its tokens that open and close turns.
    """

    def __init__(self, tokenizer: Any, stops: list[str]) -> None:
        self._tokenizer = tokenizer
        self._tried: set[tuple[Any, ...]] = set()
        answer = {"role": "assistant", "content": _ANSWER}
        try:
            self.prompt = self.render(Conversation([_QUESTION]))
            self.opens_answers = self.prompt != self.render(Conversation([_QUESTION]), False)
            last = self.render(Conversation([_QUESTION, answer]), False)
            earlier = self.render(Conversation([_QUESTION, answer, _QUESTION]), False)
        except ValueError as error:
            raise SettingError(str(error), "chat_template") from None
        if _ANSWER not in last:
            raise SettingError("the chat template drops the assistant's turns", "chat_template")
        self.header, _, self.ending = last.partition(_ANSWER)
        # Qwen3 gives only the last turn an empty thought, which is no part of a given answer.
        header, _, following = earlier.partition(_ANSWER)
        following = following.partition(_QUESTION["content"])[0]
        # But if the prompt itself opens a thought, only the last turn shows how to close it.
        usable = (each for each in (header, self.header) if each.startswith(self.prompt))
        self.lead = next(usable, "")[len(self.prompt) :]

        added = [each for each in tokenizer.get_added_vocab() if each.strip()]
        # Some templates write an empty thought into every turn, but its tokens are the model's.
        self.frame = [each for each in added if each in earlier and "think" not in each]
        found = (
            # Phi writes its end token after the last turn only, so that is not what ends a turn.
            any_of([each for each in stops if each in following]).search(self.ending)
            or any_of(added).search(self.ending)
            # Some models, such as GLM, end an answer by opening the user's next turn.
            or any_of(stops).match(following)
        )
        self.stop = found[0] if found else None
        self.tail = found.string[: found.start()] if found else ""
        self._stops = any_of([*stops, *filter(None, [self.stop])])

    def render(self, conversation: Conversation, opened: bool = True) -> str:
        """The conversation as text. If `opened`, the assistant's answer comes next."""
        try:
            return self._tokenizer.apply_chat_template(
                conversation.turns,
                tools=conversation.tools,
                add_generation_prompt=opened,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"the chat template fails: {error}") from None

    def require_whole(self, conversation: Conversation) -> None:
        """Raise `ValueError` if the template leaves out a turn, a tool call or the tools."""
        turns = conversation.turns
        shape = [
            (each["role"], bool(each["content"]), len(each.get("tool_calls", ()))) for each in turns
        ]
        if (key := (*shape, bool(conversation.tools))) in self._tried:
            return
        # Each text is replaced by a mark, since a template may rightly quote or trim a text.
        meanings: dict[str, str] = {}

        def mark(meaning: str) -> str:
            meanings[text := f"Zq{len(meanings)}mark"] = meaning
            return text

        def renamed(call: Any, meaning: str) -> Any:
            return {**call, "function": {**call["function"], "name": mark(meaning)}}

        marked = [dict(each) for each in turns]
        for turn in marked:
            if calls := turn.get("tool_calls"):
                turn["tool_calls"] = [renamed(each, "tool calls") for each in calls]
            if turn["content"]:
                beside = " beside a tool call" if calls else ""
                turn["content"] = mark(f"the text of a '{turn['role']}' turn{beside}")
        tools = [renamed(each, "the list of tools") for each in conversation.tools or ()]
        text = self.render(Conversation(marked, tools or None), conversation.answer is None)
        if lost := list(dict.fromkeys(what for each, what in meanings.items() if each not in text)):
            raise SettingError(
                f"the chat template drops {' and '.join(lost)}",
                hint=f"it must write all of a conversation; {_OTHER_TEMPLATE}",
            )
        self._tried.add(key)

    def is_plain(self, turn: Turn) -> bool:
        """Whether the model writes this turn as `lead`, its text and `tail`."""
        # A lead that closes an empty thought must give way to an answer's own thought.
        thinks = _THOUGHT_END in self.lead and _THOUGHT_END in turn["content"]
        return not (thinks or "tool_calls" in turn or any(map(turn.get, _THOUGHT_KEYS)))

    def written(self, turn: Turn, tools: list[Any] | None) -> tuple[str, str | None]:
        """What the model writes for a turn with tool calls or thoughts, and the stop after it."""
        asked, answered = Conversation([_QUESTION], tools), Conversation([_QUESTION, turn], tools)
        prompt, whole = self.render(asked), self.render(answered, False)
        if not whole.startswith(prompt):
            raise SettingError(
                "the chat template writes another prompt before this answer than in inference",
                hint=f"it must keep the prompt; {_OTHER_TEMPLATE}",
            )
        text, unasked = whole[len(prompt) :], self.header[len(self.prompt) :]
        if text.startswith(unasked):
            text = self.lead + text[len(unasked) :]
        stop = self._stops.search(text)
        return (text[: stop.start()], stop[0]) if stop else (text.rstrip(), None)

    def earlier_answers(
        self, conversation: Conversation, text: str
    ) -> list[tuple[int, int] | None]:
        """Where each answer is in `text`, which is the rendered conversation, with its stop token.

        None stands for one that is not there as the model would have read and written it.
        """
        return [
            self._span(conversation, index, text)
            for index, turn in enumerate(conversation.turns)
            if index and turn["role"] == "assistant" and turn.get("weight") != 0
        ]

    def _span(self, conversation: Conversation, index: int, text: str) -> tuple[int, int] | None:
        turn, prompt = conversation.turns[index], self.render(conversation.before(index))
        if not text.startswith(prompt):
            return None
        start, wanted = len(prompt), self.lead + turn["content"] + self.tail
        if not self.is_plain(turn):
            wanted = self.written(turn, conversation.tools)[0]
        if self.stop is None:
            place = text.find(wanted.strip(), start)
            end = text_end = place + len(wanted.strip()) if place >= 0 else start
        elif stop := self._stops.search(text, start):
            text_end, end = stop.span()
        else:
            return None
        # Many templates trim a turn's text, which changes nothing that matters.
        return (start, end) if text[start:text_end].split() == wanted.split() else None


def any_of(tokens: list[str]) -> re.Pattern[str]:
    """A pattern that finds the longest of these tokens, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
