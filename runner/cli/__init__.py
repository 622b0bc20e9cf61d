"""The `runner` command. Nothing here imports torch until a command needs it."""

from runner.cli._main import main

__all__ = ["main"]
