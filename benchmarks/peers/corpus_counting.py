"""The `runner` command, which also says how many sentences it has SentencePiece split."""

import runpy
from typing import Any

from sentencepiece import SentencePieceProcessor

_encode = SentencePieceProcessor.encode


def _counted(processor: SentencePieceProcessor, text: str | list[str], **options: Any) -> Any:
    print(f"tokenised {1 if isinstance(text, str) else len(text)}", flush=True)
    return _encode(processor, text, **options)


if __name__ == "__main__":
    SentencePieceProcessor.encode = _counted
    runpy.run_module("runner", run_name="__main__")
