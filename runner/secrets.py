"""Recognises tokens, keys and passwords, so that they stay out of what a run writes."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache

HIDDEN = "***"

# Names that can only mean a secret.
_CERTAIN_NAME = re.compile(
    r"(pass(word|wd|phrase)|secret|_pwd|(^|_)(credentials?|authorization|cookie|webhook)"
    r"|(api|access|private|secret|license|account|subscription|auth)_?key"
    r"|(api|access|auth|bearer|refresh|session|hf|hub|github|gitlab|bot)_?token)s?(?![a-z])"
)
# In a model, a "token" or a "key" is often something else, so the value has to decide.
_POSSIBLE_NAME = re.compile(r"(token|(^|_)(key|auth|pass|pw|pat|sig|signature|jwt|dsn))\d*($|_)")
# These are a model's tokens and a table's keys, whatever their values are.
_SETTING_NAME = re.compile(
    r"(^|_)((pad|padding|bos|eos|unk|unknown|sep|cls|mask|blank|start|end|stop|lang|sub)_?token"
    r"|(sort|text|label|source|target|src|tgt|input|output|group|index|id)_key)(_id)?$"
)
# `TOKEN_FILE` and `KEY_COLUMN` say where something is, and are no secrets themselves.
_HARMLESS_ENDING = re.compile(r"_(file|path|dir|folder|column|field|name|size|len|length|sock)$")

# In each pattern, the last group is the secret.
_URL_PASSWORD = re.compile(r"://[^\s/:@\"']*:([^\s/\"']+)@")
_URL_TOKEN_AS_USER = re.compile(r"https?://([^\s/:@\"']+)(?::x-oauth-basic)?@")
_URL_PARAMETER = re.compile(r"[?&;]([\w.-]{1,40})=([^\s&#;\"']+)")
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]{1,80})[\"']?\s?=\s?[\"']?([^\s&;\"',]+)")
_QUOTED_VALUE = re.compile(r"""(?<![\w.-])([\w.-]{1,80})(?:["']\s?:|\s?=)\s?["']([^"'\n]+)["']""")
_ODBC_PASSWORD = re.compile(r";\s?pwd=([^\s;\"']+)", re.IGNORECASE)
_URL_WEBHOOK = re.compile(r"https://[\w.-]+/(?:services(?=/T[A-Z0-9]+/B)|api/webhooks)/([\w/-]+)")
# A name such as `sk-en-transformer-2024` begins as a key does, but has no long random stretch.
_VENDOR_TOKEN = re.compile(
    r"(?<![\w/.-])((?:(?:hf_|sk-)(?=[\w-]*[A-Za-z0-9]{16})|gh[opsu]_|github_pat_|glpat-|xox[bp]-"
    r"|AKIA)(?=[\w-]*[A-Z0-9]{2})[\w-]{16,})(?![\w/]|\.\w)"
)
# `{NAME}` and `$NAME` in an INI file only stand for a secret, and `<name>` is a section.
_NO_SECRET = re.compile(r"(\w+ )?\{\w+\}|\$\w+|<[\w.]+>|None|True|False|\*+")
_SHORTEST_TO_SEARCH_FOR = 6  # Shorter texts would be found in innocent places.


@lru_cache(maxsize=1024)  # `hide` asks about each variable of the environment in each call.
def is_secret_name(name: str) -> bool:
    """Whether a variable or argument of this name may hold a secret, like `MY_TOKEN`."""
    words = _words(name)
    return is_certain_name(name) or bool(
        _POSSIBLE_NAME.search(words)
        and not (_HARMLESS_ENDING.search(words) or _SETTING_NAME.search(words))
    )


def is_certain_name(name: str) -> bool:
    """Whether the name can only mean a secret, like `password` and unlike `pad_token`."""
    words = _words(name)
    return bool(_CERTAIN_NAME.search(words)) and not _HARMLESS_ENDING.search(words)


def is_secret(name: str, text: str) -> bool:
    """Whether a text that was written down under this name is a secret as a whole."""
    looks_random = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+=.-]{16,}", text)
    return bool(text) and (is_certain_name(name) or (is_secret_name(name) and bool(looks_random)))


def find(text: str) -> list[tuple[int, int]]:
    """The start and end of each part of a text that its form shows to be a secret."""
    matches = [
        *_URL_PASSWORD.finditer(text),
        *_URL_TOKEN_AS_USER.finditer(text),
        *(each for each in _URL_PARAMETER.finditer(text) if is_secret_name(each[1])),
        *(each for each in _ASSIGNMENT.finditer(text) if is_secret(each[1], each[2])),
        *(each for each in _QUOTED_VALUE.finditer(text) if is_secret(each[1], each[2])),
        *_ODBC_PASSWORD.finditer(text),
        *_URL_WEBHOOK.finditer(text),
        *_VENDOR_TOKEN.finditer(text),
    ]
    spans = (match.span(match.re.groups) for match in matches)
    return sorted({span for span in spans if not _NO_SECRET.fullmatch(text, *span)})


def hide(text: str, known: Iterable[str] = (), keep_length: bool = False) -> str:
    """The text with stars for what `find` finds, for `known`, and for the environment's secrets."""
    in_environment = (
        value
        for name, value in os.environ.items()
        # A short value such as `SORT_KEY=length` is more likely a word that others use too.
        if is_secret_name(name) and (is_certain_name(name) or len(value) >= 10)
    )
    spans = find(text)
    for secret in {*known, *in_environment}:
        if len(secret) >= _SHORTEST_TO_SEARCH_FOR:
            spans += [match.span() for match in re.finditer(re.escape(secret), text)]
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], "" if keep_length else HIDDEN]
        if keep_length:
            pieces.append("*" * (end - max(start, done)))
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _words(name: str) -> str:
    """`apiKey` and `API-KEY` both become `api_key`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
