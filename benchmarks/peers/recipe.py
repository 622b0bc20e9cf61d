"""The model and the training that the peers copy, read from our INI file so they cannot drift."""

import ast
from configparser import ConfigParser
from pathlib import Path
from typing import Any


class Recipe:
    """`recipe["adam.lr"]` is a literal value of an INI file, by default one in this folder."""

    def __init__(self, path: str | Path) -> None:
        self.path = (Path(__file__).parent / path).with_suffix(".ini")
        self._parser = ConfigParser(interpolation=None)
        self._parser.read_string(self.path.read_text(encoding="utf-8"))

    def __contains__(self, setting: str) -> bool:
        return self._parser.has_option(*setting.split("."))

    def __getitem__(self, setting: str) -> Any:
        return ast.literal_eval(self._parser.get(*setting.split(".")))

    @property
    def is_recurrent(self) -> bool:
        return "decoder.rnn_size" in self
