"""Weights as safetensors files. INI files name them without the suffix."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from runner._run_folder import SUFFIX, weights_file
from runner._storage import atomic
from runner.errors import Problem, Setting, SettingError, did_you_mean
from runner.graph import Graph, Part
from runner.vocabulary import Vocabulary

_FORMAT_VERSION = 1


@dataclass
class Weights:
    """Tensors by name, and a fingerprint of the vocabularies of each part that has any."""

    tensors: dict[str, Tensor]
    vocabularies: dict[str, str]
    origin: str = "the checkpoint"

    @classmethod
    def of(cls, graph: Graph, parts: Sequence[Part] | None = None) -> "Weights":
        tensors = {name: tensor.detach() for name, tensor in graph.weights(parts).items()}
        return cls(tensors, _fingerprints(graph.parts if parts is None else parts))

    @classmethod
    def read(cls, name: str | Path, setting: Setting | None = None) -> "Weights":
        path = weights_file(name)
        if not path.is_file():
            beside = [str(each).removesuffix(SUFFIX) for each in path.parent.glob(f"*{SUFFIX}")]
            hint = did_you_mean(str(name), beside)
            if Path(f"{name}.index").exists():
                hint = "TensorFlow checkpoints cannot be read; train the model again"
            raise SettingError(f"there are no weights at '{path}'", setting, hint=hint)
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            version = int(metadata.get("runner_format", _FORMAT_VERSION))
            vocabularies = json.loads(metadata.get("vocabularies", "{}"))
        except (SafetensorError, OSError, ValueError) as error:
            raise SettingError(f"the weights at '{path}' are damaged: {error}", setting) from None
        if version > _FORMAT_VERSION:
            raise SettingError(f"'{path}' needs a later version of runner", setting)
        return cls(tensors, vocabularies, f"'{path}'")

    @classmethod
    def mean(cls, files: Sequence[Path]) -> "Weights":
        """The mean of each floating-point tensor. Counters are the first file's."""
        first = cls.read(files[0])
        sums = {k: v.double() for k, v in first.tensors.items() if v.is_floating_point()}
        for file in files[1:]:
            tensors = cls.read(file).tensors
            sums = {name: total + tensors[name] for name, total in sums.items()}
        means = {k: (v / len(files)).to(first.tensors[k].dtype) for k, v in sums.items()}
        return cls(first.tensors | means, first.vocabularies)

    def write(self, name: str | Path) -> None:
        path = weights_file(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        metadata = {
            "runner_format": str(_FORMAT_VERSION),
            "vocabularies": json.dumps(self.vocabularies),
        }
        tensors = {key: tensor.contiguous().cpu() for key, tensor in self.tensors.items()}
        with atomic(path) as scratch:
            # Written by Python, so that a full disk is an OSError like any other.
            scratch.write_bytes(save(tensors, metadata))

    def load_into(
        self,
        graph: Graph,
        setting: Setting | None = None,
        parts: Sequence[Part] | None = None,
        partial: bool = False,
    ) -> list[str]:
        """Copy the weights in. If `partial`, some may be absent, and their names are returned."""
        chosen = graph.parts if parts is None else parts
        # Another model may have known a shared tensor by another of its names.
        found = {
            id(tensor): (part, name)
            for part in reversed(chosen)
            for name, tensor in graph.weights([part]).items()
            if name in self.tensors
        }
        wanted = graph.weights(chosen)
        absent = [name for name, tensor in wanted.items() if id(tensor) not in found]
        pairs = [(*found[id(tensor)], tensor) for tensor in wanted.values() if id(tensor) in found]
        problems = list(self._mismatches(pairs, setting or Setting()))
        if absent and (not partial or not found):
            held = dict.fromkeys(name.partition(".")[0] for name in self.tensors)
            message = f"{self.origin} lacks {summarised(absent)}"
            hint = f"it holds the parts {', '.join(held)}; a part's name is its prefix"
            problems.append(Problem(message, setting or Setting(), hint))
        if problems:
            raise SettingError.gather(problems)
        with torch.no_grad():
            for _, name, tensor in pairs:
                tensor.copy_(self.tensors[name])
        return absent

    def _mismatches(
        self, pairs: list[tuple[Part, str, Tensor]], setting: Setting
    ) -> Iterator[Problem]:
        """The first mismatch of each part."""
        fingerprints = _fingerprints(dict.fromkeys(part for part, _, _ in pairs))
        blamed = set()
        for part, name, tensor in pairs:
            stored, own = self.tensors[name], fingerprints.get(part.name)
            if stored.shape != tensor.shape:
                message = (
                    f"{self.origin} has '{name}' of shape {list(stored.shape)}, "
                    f"but the model's is {list(tensor.shape)}"
                )
            elif own is not None and self.vocabularies.get(part.name, own) != own:
                message = f"{self.origin} was trained with another vocabulary in '{part.name}'"
            else:
                continue
            if part not in blamed:
                blamed.add(part)
                here = Setting(part, remark="the part is defined here")
                placed = setting.argument is not None
                yield Problem(message, setting if placed else here, related=(here,) * placed)


def summarised(names: Sequence[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:3])
    return shown + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _fingerprints(parts: Iterable[Part]) -> dict[str, str]:
    found = {}
    for part in parts:
        used = getattr(part, "vocabularies", None) or [getattr(part, "vocabulary", None)]
        if prints := [each.fingerprint for each in used if isinstance(each, Vocabulary)]:
            found[part.name] = " ".join(prints)
    return found
