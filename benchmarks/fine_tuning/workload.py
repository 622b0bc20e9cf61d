"""What every side does. The peers import this too, so it needs only the standard library."""

import csv
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
BATCH_SIZE = 16
LEARNING_RATE = 1e-3
GENERATION_BATCH_SIZE = 64
LONGEST_ANSWER = 100


def read_pairs(path: str | Path) -> list[tuple[str, str]]:
    """The inputs and the descriptions of one of E2E's files."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        return [(row["mr"], row["ref"]) for row in csv.DictReader(file)]


def write_pairs(path: Path, pairs: list[tuple[str, str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("mr", "ref"), *pairs])


def turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]
