"""A little made-up data for each example, where the example looks for the real thing."""

import random
import shutil
from collections.abc import Callable
from pathlib import Path

from runner.writers import text_writer

_HOME = Path(__file__).resolve().parent.parent / "examples"
EXAMPLES = sorted(_HOME.glob("*.ini"))


def lay_out(example: str, folder: Path) -> list[str]:
    """Put the modules and this example's data in `folder`; return overrides to run it with."""
    for module in _HOME.glob("*.py"):
        shutil.copy(module, folder)
    return _LAYOUTS[example](folder)


def _words(count: int, seed: object) -> list[str]:
    draw = random.Random(str(seed))
    return ["".join(draw.choices("abcdefghijklmnop", k=draw.randint(2, 9))) for _ in range(count)]


def _g2p(folder: Path) -> list[str]:
    # Beside the INI, this module takes the place of the package.
    entries = "\n".join(f"{word} {' '.join(word.upper())}" for word in _words(400, 0))
    (folder / "cmudict.py").write_text(f"def dict_string():\n    return {entries!r}\n")
    return ["batch_tokens=64"]


def _translation(folder: Path) -> list[str]:
    for split, count in ("train", 1500), ("val", 2), ("test_2016_flickr", 2):
        for language in "en", "de":
            words = _words(3 * count, (split, language))
            lines = [words[start::count] for start in range(count)]
            text_writer()(str(folder / f"multi30k/{split}.{language}.gz"), lines)
    return ["batch_tokens=64"]


_LAYOUTS: dict[str, Callable[[Path], list[str]]] = {
    "g2p.ini": _g2p,
    "translation.ini": _translation,
}
