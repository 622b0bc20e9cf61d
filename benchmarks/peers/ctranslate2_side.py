"""What CTranslate2's own interpreter runs, on a folder that `runner export` wrote.

ctranslate2_side.py FOLDER INPUT OUTPUT COST_FILE OPTIONS_JSON
"""

import json
import sys
import time
from pathlib import Path

import ctranslate2
import sentencepiece
from timed_run import write_cost


def translate(folder: Path, source: str, output: str, cost: str, options: str) -> None:
    """From text to text, as `runner run` does. The time leaves out the loading of the model."""
    search = json.loads(options)
    threads = {name: search.pop(name) for name in ("inter_threads", "intra_threads")}
    translator = ctranslate2.Translator(str(folder), compute_type=folder.name, **threads)
    subwords = sentencepiece.SentencePieceProcessor(str(folder / "source.spm"))
    lines = Path(source).read_text(encoding="utf-8").removesuffix("\n").split("\n")
    started = time.perf_counter()
    results = translator.translate_batch(subwords.encode(lines, out_type=str), **search)
    texts = subwords.decode([result.hypotheses[0] for result in results])
    write_cost(cost, started)
    Path(output).write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")


if __name__ == "__main__":
    translate(Path(sys.argv[1]), *sys.argv[2:])
