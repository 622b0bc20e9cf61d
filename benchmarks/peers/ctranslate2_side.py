"""What CTranslate2's own interpreter runs. Both commands take a folder of `ctranslate2_export`.

convert FOLDER float32
translate FOLDER float32 INPUT OUTPUT COST_FILE OPTIONS_JSON
"""

import json
import sys
import time
from functools import reduce
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import sentencepiece
from timed_run import write_cost


def convert(folder: Path, compute_type: str) -> None:
    description = json.loads((folder / "description.json").read_text(encoding="utf-8"))
    spec = ctranslate2.specs.TransformerSpec.from_config(
        description["layers"], description["heads"]
    )
    for path, array in np.load(folder / "variables.npz").items():
        *owners, name = path.split("/")
        setattr(reduce(_child, owners, spec), name, array)
    spec.encoder.scale_embeddings, spec.decoder.scale_embeddings = description["scale_embeddings"]
    for name, value in description["config"].items():
        setattr(spec.config, name, value)
    spec.register_source_vocabulary(description["source_vocabulary"])
    spec.register_target_vocabulary(description["target_vocabulary"])
    spec.validate()
    spec.optimize(quantization=compute_type)
    (folder / compute_type).mkdir(exist_ok=True)
    spec.save(str(folder / compute_type))


def _child(owner: Any, name: str) -> Any:
    return owner[int(name)] if name.isdigit() else getattr(owner, name)


def translate(
    folder: Path, compute_type: str, source: str, output: str, cost: str, options: str
) -> None:
    """From text to text, as `runner run` does. The time leaves out the loading of the model."""
    search = json.loads(options)
    threads = {name: search.pop(name) for name in ("inter_threads", "intra_threads")}
    translator = ctranslate2.Translator(
        str(folder / compute_type), compute_type=compute_type, **threads
    )
    subwords = sentencepiece.SentencePieceProcessor(str(folder / "subwords.model"))
    lines = Path(source).read_text(encoding="utf-8").removesuffix("\n").split("\n")
    started = time.perf_counter()
    results = translator.translate_batch(subwords.encode(lines, out_type=str), **search)
    texts = subwords.decode([result.hypotheses[0] for result in results])
    write_cost(cost, started)
    Path(output).write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")


if __name__ == "__main__":
    command, folder, *rest = sys.argv[1:]
    {"convert": convert, "translate": translate}[command](Path(folder), *rest)
