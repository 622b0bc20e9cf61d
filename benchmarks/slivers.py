"""A little made-up data for each example, in the place and format of its real data."""

import gzip
import itertools
import json
import random
import shutil
import string
from collections.abc import Callable
from pathlib import Path

import numpy as np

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
            words = _words(4 * count, (split, language))  # BLEU counts runs of four.
            lines = [words[start::count] for start in range(count)]
            text_writer()(str(folder / f"multi30k/{split}.{language}.gz"), lines)
    return ["batch_tokens=64"]


def _intents(folder: Path) -> list[str]:
    splits = {}
    for split, count in ("train", 800), ("val", 4), ("test", 4):
        words = _words(3 * count, split)
        splits[split] = [(" ".join(words[at::count]), f"i{at % 4}") for at in range(count)]
    (folder / "data_full.json").write_text(json.dumps(splits))
    return []


def _intents_pretrained(folder: Path) -> list[str]:
    tiny_bert(folder / "sentence-transformers/all-MiniLM-L6-v2")
    return _intents(folder)


def tiny_bert(folder: Path) -> str:
    """An untrained encoder, 32 wide, whose tokenizer splits words into letters."""
    import transformers

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces += [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(pieces))
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 32}
    config = transformers.BertConfig(
        vocab_size=len(pieces), num_attention_heads=2, max_position_embeddings=64, **sizes
    )
    transformers.BertModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return str(folder)


def _e2e(folder: Path) -> list[str]:
    from tests.pretrained.tiny import save_base

    save_base(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    for file, count in ("devset", 20), ("testset_w_refs", 2):
        names = _words(count, file)
        rows = [f'"name[{x}], area[city]",{x} is {y} town.' for x in names for y in ("in", "near")]
        text_writer()(str(folder / f"e2e/{file}.csv"), ["mr,ref", *rows])
    return ["model.max_output_len=24"]


def _tagging(folder: Path) -> list[str]:
    for split in "train", "dev", "test":
        lines = []
        for sentence in range(10):
            for number, word in enumerate(_words(3 + sentence % 3, (split, sentence)), 1):
                lines.append("\t".join([str(number), word, "_", f"T{number % 3}", *"______"]))
            lines.append("")
        text_writer()(str(folder / f"ud-afrikaans/{split}.conllu.gz"), lines)
    return []


def _preferences(folder: Path) -> list[str]:
    from tests.pretrained.tiny import save_base

    save_base(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    pairs = [
        {"instruction": word, "input": word[4:], "chosen": f"{word}, please", "rejected": word}
        for word in _words(40, "pairs")
    ]
    (folder / "instruction-data-with-preference.json").write_text(json.dumps(pairs, indent=4))
    return []


def _digits(folder: Path) -> list[str]:
    import soundfile

    (folder / "recordings").mkdir()
    for digit, take in itertools.product(range(3), (0, 5, 10)):
        samples = np.random.default_rng([digit, take]).uniform(-0.5, 0.5, 900 + 300 * digit)
        soundfile.write(folder / f"recordings/{digit}_voice_{take}.wav", samples, 8000)
    return []


def _fashion(folder: Path) -> list[str]:
    draw = np.random.default_rng(0)
    for split in "train", "t10k":
        images, labels = (
            bytes(16) + draw.bytes(20 * 28 * 28),
            bytes([*[0] * 8, *range(10), *range(10)]),
        )
        for kind, content in ("images-idx3", images), ("labels-idx1", labels):
            (folder / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))
    return ['vars.data="."', "train_images.stop=16", "validation_images.start=16"]


def _augmented(folder: Path) -> list[str]:
    return [_fashion(folder)[0], "train_loader.held_out=4"]


def _shakespeare(folder: Path) -> list[str]:
    lines = [_words(6, line) for line in range(60)]
    text_writer()(str(folder / "tinyshakespeare/input.txt"), lines)
    return []


_LAYOUTS: dict[str, Callable[[Path], list[str]]] = {
    "augmented.ini": _augmented,
    "vae.ini": lambda folder: _fashion(folder)[:1],
    "digits.ini": _digits,
    "e2e.ini": _e2e,
    "fashion.ini": _fashion,
    "intents.ini": _intents,
    "intents_pretrained.ini": _intents_pretrained,
    "shakespeare.ini": _shakespeare,
    "tagging.ini": _tagging,
    "g2p.ini": _g2p,
    "own_part.ini": lambda folder: [],  # It makes up its own data.
    "preferences.ini": _preferences,
    "translation.ini": _translation,
    "translation_best.ini": _translation,
}
