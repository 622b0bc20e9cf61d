"""`runner run` on a terminal: a conversation with a language model."""

import re
import sys
from contextlib import suppress

from runner.config.diagnostics import printable
from runner.conversing import Replier, Reply
from runner.feeding import ExampleError

_Turns = list[dict[str, str]]

_HELP = "Type a message. /new starts anew, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."


def converse(replier: Replier) -> None:
    """Answer each typed line, knowing the earlier turns. Only the answers go to stdout."""
    _note(_HELP)
    turns: _Turns = []
    while (line := _typed()) is not None and line.strip() != "/exit":
        if line.strip() == "/new":
            turns = []
            _note("This is a new conversation.")
        elif line.strip():
            try:
                turns = _answered(replier, [*turns, {"role": "user", "content": line}]) or turns
            except ExampleError as error:
                _note(f"error: {error.diagnostics[0].message}")


def _typed() -> str | None:
    """The next line, or None if the user has left."""
    with suppress(ImportError):
        import readline  # noqa: F401, since importing it gives `input` line editing and history.
    try:
        line = input("> ")
    except (EOFError, KeyboardInterrupt):
        print()
        return None
    return line.encode(errors="replace").decode()  # A terminal may send bytes that are no text.


def _answered(replier: Replier, turns: _Turns) -> _Turns | None:
    """Print the answer, and give the turns to remember. None if the last one cannot fit."""
    decoder = replier.decoder
    limit = decoder.tokenization.limit
    wanted = min(decoder.max_output_len, max(1, limit // 4))
    kept = turns
    while (room := replier.measure(kept)[1]) < wanted and len(kept) > 1:
        kept = kept[2:]
    if not room:
        _note(f"error: this message leaves no room for an answer in the model's {limit:,} tokens")
        return None
    if dropped := len(turns) - len(kept):
        _note(f"note: the oldest {dropped} turns are dropped, as the model reads {limit:,} tokens")
    reply = Reply(kept, min(room, decoder.max_output_len), _show)
    with suppress(KeyboardInterrupt):
        replier.write([reply])
    print(flush=True)
    if reply.finish_reason == "length":
        _note(f"note: the answer is cut at {reply.max_tokens:,} tokens")
    return [*kept, {"role": "assistant", "content": reply.text}]


def _show(piece: str) -> None:
    """Line breaks and tabs are real. Other control characters are spelled out."""
    print(re.sub(r"[^\n\t]+", lambda found: printable(found[0]), piece), end="", flush=True)


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
