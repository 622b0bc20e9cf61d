"""From the body of an OpenAI chat completion to a checked request. No model is touched."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.errors import did_you_mean
from runner.server._request import Limits, Refusal, check_conversation, parse_json

# This many replies are written as one batch, so it is also the most that a request may ask for.
MOST_REPLIES = 32
_MOST_STOPS = 4
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_SUPPORTED = (
    *("model", "messages", "tools", "tool_choice", "stream", "stream_options", "n", "stop"),
    *("max_tokens", "max_completion_tokens", "temperature", "top_p", "seed"),
)
# Many clients always send these. With these values they ask for what we do anyway.
_NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "store": False,
}


@dataclass(frozen=True)
class ChatRequest:
    """What a client asks for, under the names of OpenAI's parameters."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    n: int
    max_tokens: int | None
    temperature: float
    top_p: float
    seed: int | None
    stop: list[str]
    stream: bool
    include_usage: bool


def parse_chat_request(body: bytes, limits: Limits) -> ChatRequest:
    given = parse_json(body)
    if not isinstance(given, dict):
        raise Refusal("body", "expected an object with 'messages'")
    given = _without_nulls(given)
    for name, value in given.items():
        if name in _NEUTRAL and value != _NEUTRAL[name]:
            raise _unsupported(name, "only its default is supported")
        if name not in _NEUTRAL and name not in _SUPPORTED:
            hint = did_you_mean(name[:100], _SUPPORTED)
            raise _unsupported(name[:100], "it is not supported" + (f"; {hint}" if hint else ""))
    if not isinstance(given.get("model", ""), str):
        raise Refusal("model", "expected a string")
    messages = _messages(given.get("messages"))
    check_conversation("messages", {"messages": messages, "tools": given.get("tools")}, limits)
    names = "max_completion_tokens", "max_tokens"
    lengths = {_number(given, name, int, 1, 2**31) for name in names if name in given}
    if len(lengths) > 1:
        raise Refusal("max_tokens", "it differs from max_completion_tokens; give one of them")
    n = _number(given, "n", int, 1, min(MOST_REPLIES, limits.max_queue), default=1)
    # The answer is the likeliest one, unless the request shows that it wants a sample.
    wants_sample = n > 1 or "seed" in given or given.get("top_p", 1) != 1
    stream, include_usage = _streaming(given)
    return ChatRequest(
        messages=messages,
        tools=_tools(given),
        n=n,
        max_tokens=next(iter(lengths), None),
        temperature=_number(given, "temperature", float, 0, 2, default=float(wants_sample)),
        top_p=_number(given, "top_p", float, 0, 1, default=1.0),
        seed=_number(given, "seed", int, -(2**63), 2**64 - 1),
        stop=_stops(given.get("stop", []), limits),
        stream=stream,
        include_usage=include_usage,
    )


def _without_nulls(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}


def _unsupported(name: str, message: str) -> Refusal:
    return Refusal(name, message, code="unsupported_parameter")


def _number(
    given: Mapping[str, Any], name: str, kind: type, low: int, high: int, default: Any = None
) -> Any:
    if name not in given:
        return default
    if type(given[name]) not in (int, kind) or not low <= given[name] <= high:
        noun = "a whole number" if kind is int else "a number"
        raise Refusal(name, f"expected {noun} from {low:,} to {high:,}")
    return given[name]


def _messages(given: Any) -> list[dict[str, Any]]:
    if not isinstance(given, list) or not given:
        raise Refusal("messages", "expected a list of at least one message")
    messages = []
    for index, each in enumerate(given):
        where = f"messages[{index}]"
        if not isinstance(each, dict) or each.get("role") not in _ROLES:
            raise Refusal(where, f"expected an object whose role is one of {', '.join(_ROLES)}")
        # A client may send our own answer back whole, with its empty fields.
        message = {key: value for key, value in each.items() if value not in (None, [])}
        if unknown := [key for key in message if key not in _MESSAGE_KEYS]:
            raise _unsupported(f"{where}.{unknown[0][:100]}", "it is not supported")
        if "content" not in message and "tool_calls" not in message:
            raise Refusal(where, "it has no content")
        content = message.get("content", "")
        if not isinstance(content, str):
            if not isinstance(content, list) or not all(map(_is_text_part, content)):
                raise Refusal(f"{where}.content", "expected a string, or parts of the type 'text'")
            message["content"] = "".join(part["text"] for part in content)
        if message["role"] == "developer":
            message["role"] = "system"
        messages.append(message)
    if messages[-1]["role"] == "assistant":
        raise Refusal("messages", "the last is the assistant's, and an answer cannot be continued")
    return messages


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _tools(given: Mapping[str, Any]) -> list[dict[str, Any]]:
    tools, choice = given.get("tools", []), given.get("tool_choice", "auto")
    if choice not in ("auto", "none"):
        raise _unsupported("tool_choice", "only 'auto' and 'none' are supported")
    if not isinstance(tools, list):
        raise Refusal("tools", "expected a list")
    for index, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Refusal(f"tools[{index}]", "expected an object with a function that has a name")
        if function.get("strict"):
            message = "the model cannot be made to follow a schema"
            raise _unsupported(f"tools[{index}].function.strict", message)
    return tools if choice == "auto" else []


def _stops(given: Any, limits: Limits) -> list[str]:
    stops = given if isinstance(given, list) else [given]
    are_texts = all(isinstance(each, str) and 0 < len(each) <= limits.max_length for each in stops)
    if not are_texts or len(stops) > _MOST_STOPS:
        message = f"expected up to {_MOST_STOPS} strings of 1 to {limits.max_length:,} characters"
        raise Refusal("stop", message)
    return stops


def _streaming(given: Mapping[str, Any]) -> tuple[bool, bool]:
    """Whether the answer is streamed, and whether the stream ends with the usage."""
    stream, options = given.get("stream", False), given.get("stream_options", {})
    if not isinstance(stream, bool):
        raise Refusal("stream", "expected true or false")
    if not isinstance(options, dict) or (options and not stream):
        raise Refusal("stream_options", "expected an object, and only when stream is true")
    options = _without_nulls(options)
    include_usage = options.pop("include_usage", False)
    if options or not isinstance(include_usage, bool):
        raise _unsupported("stream_options", "only include_usage, true or false, is supported")
    return stream, include_usage
