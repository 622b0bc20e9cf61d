"""What a reader of the run will want to know of how it was started."""

import platform
import subprocess
import sys
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from runner._run_folder import ASSETS, GIT_DIFF, RunFolder
from runner._storage import write_text
from runner.experiment._model import Model

_PACKAGES = (
    "runner",
    "torch",
    "numpy",
    "sacrebleu",
    "sentencepiece",
    "safetensors",
    "transformers",
)


def provenance(model: Model, folder: RunFolder, number: int) -> dict[str, Any]:
    """The record of one start or resume. The diff of the user's repository goes to a file."""
    document = model.builder.document
    home = document.folders[0] if document.folders and document.folders[0].is_dir() else Path.cwd()
    commit = _git(home, "rev-parse", "HEAD")
    name = f"{ASSETS}/{GIT_DIFF}.{number}" if number else GIT_DIFF
    diff = ""
    if commit and (diff := _git(home, "diff", "--no-ext-diff", "--no-textconv", "HEAD")):
        (folder / name).parent.mkdir(exist_ok=True)
        write_text(folder / name, diff)
    return {
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": sys.argv,
        "directory": str(Path.cwd()),
        "hardware": str(model.hardware),
        "versions": {"python": platform.python_version(), **_versions()},
        "environment": document.environment,
        "git_commit": commit.strip() or None,
        "git_diff": name if diff else None,
    }


def _versions() -> dict[str, str]:
    installed = (each for name in _PACKAGES for each in metadata.distributions(name=name))
    return {each.name: each.version for each in installed}


def _git(folder: Path, *arguments: str) -> str:
    """What git prints, or nothing where there is no git or no repository."""
    try:
        command = ["git", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")
