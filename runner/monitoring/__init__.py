"""Looking inside a model: channels that training logs, and messages for debugging."""

from runner.monitoring._channels import is_recording, record
from runner.monitoring._debug import debug, debug_enabled, print_tensor

__all__ = ["debug", "debug_enabled", "is_recording", "print_tensor", "record"]
