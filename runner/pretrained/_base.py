"""Loads a model of transformers, and tells whether it is still the one that a run started from."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from runner.errors import SettingError, require
from runner.storage import cached, digest, file_digest, write_text

_FORMAT_VERSION = 1
# A run folder's copy of a model has this file in place of the weights.
_RECORD = "base.json"
_TOKENIZER_HINT = "save the tokenizer into the same folder, with tokenizer.save_pretrained"
# On a machine with a GPU, these download compiled code, whatever `use_kernels` says.
_MODELS_WITH_OWN_KERNELS = ("mra", "rwkv", "yoso")
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class BaseModel:
    """Which pretrained model a part builds on.

    Attributes:
        name: Its name on the hub, or the absolute path of its folder.
        revision: The commit on the hub; None for a folder.
        hash: A hash of its weights and its configuration.
        is_needed: False in a run that trains all the weights, and so stores them all.
        notes: What the part has learnt about its data, and must know again when it is loaded.
    """

    name: str
    revision: str | None
    hash: str
    notes: dict[str, Any]
    is_needed: bool = True

    def write(self, folder: Path) -> None:
        write_text(folder / _RECORD, json.dumps({"format": _FORMAT_VERSION, **asdict(self)}) + "\n")

    @classmethod
    def read(cls, folder: str) -> "BaseModel | None":
        """The record in a run folder's copy, or None if `folder` is no such copy."""
        if not (path := Path(folder, _RECORD)).is_file():
            return None
        try:
            record = json.loads(path.read_bytes())
            if record.pop("format") > _FORMAT_VERSION:
                raise SettingError(f"'{path}' needs a later version of runner", "model")
            return cls(**record)
        except (ValueError, LookupError, TypeError) as error:
            raise SettingError(f"'{path}' is damaged: {error}", "model") from None


def load_base(model: str, revision: str | None) -> tuple[Any, BaseModel]:
    """The network with its weights in the type that they are stored in, and what it is.

    `model` may be a run folder's copy. The base that it names is then loaded, if it is unchanged.
    """
    transformers = require("transformers", "transformers")
    recorded = BaseModel.read(model)
    if recorded and not recorded.is_needed:
        return _without_weights(transformers, model), recorded
    name, revision = (recorded.name, recorded.revision) if recorded else (model, revision)
    is_folder = Path(name).is_dir()
    if revision is not None and is_folder:
        raise SettingError("a folder has no revisions", "revision")
    if recorded and revision is None and not is_folder:
        message = f"this run needs its base model, which is no longer at '{name}'"
        raise SettingError(message, "model", hint="give its new place by overriding `model`")
    config = load_config(name, revision)
    try:
        with without_progress_bars():
            network, report = _auto_class(transformers, config).from_pretrained(
                name,
                config=config,
                revision=revision,
                dtype="auto",
                use_kernels=False,
                trust_remote_code=False,
                output_loading_info=True,
            )
        files = _model_files(transformers, name, revision)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise SettingError(f"cannot load '{name}': {_first_line(error)}", "model") from error
    if missing := sorted(report["missing_keys"]):
        message = f"'{name}' lacks {len(missing)} weights of a language model, such as {missing[0]}"
        raise SettingError(message, "model", hint="they would start at random")
    base = BaseModel(
        str(Path(name).resolve()) if is_folder else name,
        # The hub's cache keeps each commit's files in a folder that is named after it.
        None if is_folder else files[0].parent.name,
        digest(*map(_remembered_digest, files)),
        recorded.notes if recorded else {},
    )
    if recorded and recorded.hash != base.hash:
        message = f"the base model '{name}' has changed since this run was trained on it"
        raise SettingError(message, "model", hint="put the original back, or train again")
    return network, base


def _without_weights(transformers: Any, folder: str) -> Any:
    """The architecture in a run folder's copy. The run's own weights are loaded into it next."""
    from transformers.initialization import no_init_weights

    config = load_config(folder)
    with no_init_weights():
        network = _auto_class(transformers, config).from_config(config, dtype=torch.float32)
    network.tie_weights()
    for parameter in network.parameters():
        parameter.data.normal_(std=0.02)  # Trying the fast paths needs sensible numbers.
    network.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return network.eval()


def _auto_class(transformers: Any, config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


@torch.no_grad()
def add_tokens(network: Any, tokenizer: Any, tokens: list[str]) -> list[int]:
    """Make each text one token, and give their ids. New embeddings start at the others' mean."""
    tokenizer.add_tokens([each for each in tokens if each not in tokenizer.get_vocab()])
    ids: list[int] = tokenizer.convert_tokens_to_ids(tokens)
    size = len(network.get_input_embeddings().weight)
    if ids and max(ids) >= size:
        network.resize_token_embeddings(max(ids) + 1, mean_resizing=False)
        for layer in network.get_input_embeddings(), network.get_output_embeddings():
            layer.weight[size:] = layer.weight[:size].mean(dim=0)
            if getattr(layer, "bias", None) is not None:
                layer.bias[size:] = layer.bias[:size].mean()
    return ids


def load_config(model: str, revision: str | None = None) -> Any:
    """A model's configuration, set so that loading it fetches and runs no code."""
    transformers = require("transformers", "transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(
            model, revision=revision, trust_remote_code=False
        )
    except (OSError, ValueError, ImportError) as error:
        message = f"cannot load '{model}': {_first_line(error)}"
        raise SettingError(message, "model") from error
    if getattr(config, "quantization_config", None):
        hint = "such a model needs kernels from the hub; use its unquantized original"
        raise SettingError(f"'{model}' is quantized", "model", hint=hint)
    if config.model_type in _MODELS_WITH_OWN_KERNELS and torch.cuda.is_available():
        message = f"beside a GPU, a model of type '{config.model_type}' downloads and runs code"
        raise SettingError(message, "model")
    # The model's own files could name kernels on the hub. None means torch's own code.
    config._attn_implementation = config._experts_implementation = None
    return config


def load_tokenizer(model: str, **options: Any) -> Any:
    """A model's fast tokenizer. `options` go to `from_pretrained`."""
    transformers = require("transformers", "transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            model, trust_remote_code=False, **options
        )
    except Exception as error:  # Each class of tokenizer fails in its own way without its files.
        message = f"'{model}' has no tokenizer that can be loaded: {_first_line(error)}"
        raise SettingError(message, "model", hint=_TOKENIZER_HINT) from error
    if not tokenizer.is_fast:
        raise SettingError(
            f"the {type(tokenizer).__name__} of '{model}' cannot tell which word a piece is from",
            "model",
            hint="use a model with a fast tokenizer, which has word_ids and a tokenizer.json",
        )
    # Without its files, transformers makes up a tokenizer of little more than special tokens.
    pieces = tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)
    if not any(character.isalnum() for piece in pieces for character in piece):
        message = f"'{model}' has no tokenizer files, so every word would be unknown"
        raise SettingError(message, "model", hint=_TOKENIZER_HINT)
    return tokenizer


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Silence the bars that transformers draws as it loads and saves, even into a log file."""
    from transformers.utils import logging

    earlier = logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier)


def _model_files(transformers: Any, name: str, revision: str | None) -> list[Path]:
    """The configuration and the weight files that `from_pretrained` has just read."""

    def find(file: str) -> Path | None:
        try:
            found = transformers.utils.cached_file(
                name, file, revision=revision, local_files_only=True
            )
        except OSError:
            return None
        return Path(found) if found else None

    config, weights = find("config.json"), next(filter(None, map(find, _WEIGHT_FILES)), None)
    if config is None or weights is None:
        raise OSError("its weights are not in a file with one of the usual names")
    if not weights.name.endswith(".index.json"):
        return [config, weights]
    shards = sorted(set(json.loads(weights.read_bytes())["weight_map"].values()))
    return [config, *(weights.parent / shard for shard in shards)]


def _remembered_digest(path: Path) -> str:
    """A file of many gigabytes is hashed once, and again only if it has been touched."""
    status = path.stat()
    key = digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return cached("hashes", key, lambda into: write_text(into, file_digest(path))).read_text()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
