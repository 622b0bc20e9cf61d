"""A virtual environment for each peer, made on first use."""

import json
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

TORCH = "2.13.0"
VERSIONS = {"eole": "0.6.4", "sockeye": "3.1.34", "ctranslate2": "4.9.4", "trl": "1.20.0"}
DEFAULT_FOLDER = user_cache_path("runner") / "peers"

# The peers go in without their own requirements: Sockeye's would bring an old torch, and Eole's
# gigabytes that training never imports.
_REQUIREMENTS = {
    "eole": f"""torch=={TORCH} numpy aiohttp configargparse fastapi huggingface_hub pillow protobuf
        pyahocorasick pydantic pyonmttok pyyaml rapidfuzz requests rich sacrebleu safetensors
        sentencepiece<=0.2.2 six tokenizers torch-optimi uvicorn""",
    "sockeye": f"torch=={TORCH} numpy<2 packaging pyyaml sacrebleu",
    "ctranslate2": "numpy pyyaml sentencepiece setuptools",
    "trl": f"torch=={TORCH} accelerate datasets peft==0.22.0 transformers==5.27.1",
}


def python_of(peer: str, venvs: Path) -> Path:
    """The interpreter that has this peer."""
    folder = venvs.absolute() / peer
    python, receipt = folder / "bin" / "python", folder / "installed.json"
    installs = [_REQUIREMENTS[peer].split(), ["--no-deps", f"{peer}=={VERSIONS[peer]}"]]
    venvs.mkdir(parents=True, exist_ok=True)
    with FileLock(venvs / f"{peer}.lock"):
        if not receipt.exists() or json.loads(receipt.read_text()) != installs:
            print(f"Installing {peer} {VERSIONS[peer]} in {folder}", file=sys.stderr, flush=True)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            for arguments in installs:
                subprocess.run([python, "-m", "pip", "install", "-q", *arguments], check=True)
            receipt.write_text(json.dumps(installs))
    return python
