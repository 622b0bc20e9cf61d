"""Language models of transformers: loading them, their text, and running them.

`decoders.PretrainedDecoder` puts these together as a part.
"""

from runner.pretrained._adapters import adapter_scales, add_adapter
from runner.pretrained._base import (
    BaseModel,
    add_tokens,
    load_base,
    load_config,
    load_tokenizer,
    without_progress_bars,
)
from runner.pretrained._chat import as_conversation, is_conversation
from runner.pretrained._generation import Generator
from runner.pretrained._network import Network
from runner.pretrained._text import Answers, Context, Contexts, Prompt
from runner.pretrained._tokenization import Tokenization, plain_text
