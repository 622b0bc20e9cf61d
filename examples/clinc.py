"""CLINC150's JSON file as datasets."""

import json

from runner.arguments import InputGlob
from runner.dataset import Dataset
from runner.readers import read_text


def load(name: str, path: InputGlob, split: str) -> Dataset:
    """The queries of "train", "val" or "test". Those out of scope are in other splits."""
    queries, intents = zip(*json.loads(read_text(path))[split], strict=True)
    return Dataset(name, {"query": queries, "intent": intents})
