"""Neural Monkey's spellings. Lower layers consult these tables, which import nothing of theirs."""

from runner.compat.arguments import OLD_ARGUMENTS
from runner.compat.names import OLD_NAMES, OLD_PARAMETERS, REFUSED_NAMES

__all__ = ["OLD_ARGUMENTS", "OLD_NAMES", "OLD_PARAMETERS", "REFUSED_NAMES"]
