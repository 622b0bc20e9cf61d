"""What a reader of the run will want to know of how it was started."""

import platform
import subprocess
import sys
from collections.abc import Mapping
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from runner import secrets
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


def provenance(
    model: Model, folder: RunFolder, number: int, withheld: Mapping[str, str]
) -> dict[str, Any]:
    """The record of one start or resume, without the `withheld` secrets.

    Uncommitted changes to the experiment's INI files and code go to a file of their own.
    """
    document = model.builder.document
    home = document.folders[0] if document.folders and document.folders[0].is_dir() else Path.cwd()
    commit = _git(home, "rev-parse", "HEAD")
    name = f"{ASSETS}/{GIT_DIFF}.{number}" if number else GIT_DIFF
    diff = _diff(home, [*document.files, *model.builder.user_files().values()]) if commit else ""
    if diff:
        (folder / name).parent.mkdir(exist_ok=True)
        write_text(folder / name, secrets.hide(diff, withheld.values()))
    return {
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": [_hide_argument(each, withheld) for each in sys.argv],
        "directory": str(Path.cwd()),
        "hardware": str(model.hardware),
        "versions": {"python": platform.python_version(), **_versions()},
        "environment": {
            name: secrets.HIDDEN if name in withheld else secrets.hide(text, withheld.values())
            for name, text in document.environment.items()
        },
        "git_commit": commit.strip() or None,
        "git_diff": name if diff else None,
    }


def _hide_argument(argument: str, withheld: Mapping[str, str]) -> str:
    name, _, value = argument.rpartition("=")
    if name and value.strip("\"'") in withheld.values():
        return f"{name}={secrets.HIDDEN}"
    return secrets.hide(argument, withheld.values())


def _diff(home: Path, files: list[Path]) -> str:
    """The rest of the repository is none of the run's business, and may hold secrets."""
    root = Path(_git(home, "rev-parse", "--show-toplevel").rstrip("\n")).resolve()
    inside = [str(path) for path in map(Path.resolve, files) if path.is_relative_to(root)]
    if not inside:  # Given no paths, git would show all files.
        return ""
    options = "--no-ext-diff", "--no-textconv"
    return _git(home, "--literal-pathspecs", "diff", *options, "HEAD", "--", *inside)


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
