"""Adds a peft adapter to a model, and refuses one that would not train what it names."""

import copy
from collections.abc import Iterator
from typing import Any

from torch import nn

from runner.errors import Problem, Setting, SettingError, did_you_mean, require


def add_adapter(network: Any, adapter: Any, new_ids: list[int]) -> Any:
    """The peft model around `network`, whose layers it changes in place.

    The embeddings of the tokens `new_ids` are trained beside the adapter.
    """
    peft = require("peft", "peft")
    if not isinstance(adapter, peft.PeftConfig):
        message = f"expected a section of peft.LoraConfig or the like, not {type(adapter).__name__}"
        raise SettingError(message, "adapter")
    if adapter.is_prompt_learning or adapter.is_adaption_prompt:
        message = f"{type(adapter).__name__} adds to the input, and only adapters of layers work"
        raise SettingError(message, "adapter", hint="use peft.LoraConfig")
    # These take a part of the base's weights for the adapter, and a run does not store the base.
    start = str(getattr(adapter, "init_lora_weights", "")).lower()
    if start.startswith(("pissa", "olora", "loftq", "corda", "lora_ga")):
        message = f"'{start}' changes the base model's own weights, which a run does not keep"
        raise SettingError(message, Setting(adapter, "init_lora_weights"))
    # peft builds these, but they act only through its own model or calls in the training loop.
    for name, is_used in (
        ("AdaLoRA", isinstance(adapter, peft.AdaLoraConfig)),
        ("activated LoRA", bool(getattr(adapter, "alora_invocation_tokens", None))),
        ("EVA", start == "eva"),
    ):
        if is_used:
            message = f"{name} needs steps of its own in training, which a run does not take"
            raise SettingError(message, Setting(adapter), hint="use a plain peft.LoraConfig")
    if problems := list(_unmatched_names(network, adapter)):
        raise SettingError.gather(problems)
    own = copy.deepcopy(adapter)  # peft fills in what it finds, and the section may be shared.
    own.task_type = "SEQ_2_SEQ_LM" if network.config.is_encoder_decoder else "CAUSAL_LM"
    if hasattr(own, "fan_in_fan_out"):  # GPT-2's layers store their weights transposed.
        own.fan_in_fan_out |= any(type(each).__name__ == "Conv1D" for each in network.modules())
    if new_ids:
        _train_rows(network, own, new_ids, Setting(adapter, "trainable_token_indices"))
    try:
        return peft.get_peft_model(network, own)
    except ValueError as error:
        raise SettingError(str(error).strip().partition("\n")[0], Setting(adapter)) from error


def adapter_scales(network: nn.Module) -> str | None:
    """The factors of the adapter's updates, such as LoRA's `lora_alpha / r`, if it has any."""
    by_layer = (vars(layer).get("scaling") for layer in network.modules())
    factors = {x for each in by_layer if isinstance(each, dict) for x in each.values()}
    return " and ".join(f"{each:g}" for each in sorted(factors)) or None


def _train_rows(network: Any, adapter: Any, ids: list[int], setting: Setting) -> None:
    if getattr(adapter, "trainable_token_indices", True):
        raise SettingError("new_tokens needs a peft.LoraConfig without these indices", setting)
    layers = [network.get_input_embeddings(), network.get_output_embeddings()]
    if layers[0].weight is layers[1].weight:  # peft then trains both together.
        del layers[1]
    paths = [path for path, module in network.named_modules() if any(module is x for x in layers)]
    whole = tuple(adapter.modules_to_save or ())
    rows = {path: ids for path in paths if not path.endswith(whole)}
    adapter.trainable_token_indices = rows or None


def _unmatched_names(network: nn.Module, adapter: Any) -> Iterator[Problem]:
    """peft complains only if no name at all matches, so a single slip would go untrained."""
    paths = [path for path, _ in network.named_modules(remove_duplicate=False)]
    layers = (path for path, each in network.named_modules() if hasattr(each, "weight"))
    known = list(dict.fromkeys(path.rpartition(".")[2] for path in layers))
    for argument in "target_modules", "modules_to_save", "exclude_modules":
        names = getattr(adapter, argument, None)
        # One string is a pattern, which peft refuses itself if it matches nothing.
        for name in sorted(names) if names and not isinstance(names, str) else []:
            if not any(path == name or path.endswith(f".{name}") for path in paths):
                hint = did_you_mean(name, known) or f"its layers are: {', '.join(known)}"
                message = f"'{name}' matches no layer of the model"
                yield Problem(message, Setting(adapter, argument), hint)
