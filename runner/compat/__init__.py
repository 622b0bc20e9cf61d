"""Neural Monkey's spellings. `runner.config` consults these tables, which need no torch."""

from runner.compat.arguments import OLD_ARGUMENTS
from runner.compat.names import OLD_NAMES, REFUSED_NAMES

__all__ = ["OLD_ARGUMENTS", "OLD_NAMES", "REFUSED_NAMES"]
