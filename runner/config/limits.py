"""Bounds on INI input. They are far above real use; past them, reading refuses quickly."""

from typing import Final

MAX_BYTES: Final = 4_000_000  # a file together with all that it includes
MAX_FILES: Final = 200
MAX_LINE_LENGTH: Final = 1_000_000
MAX_NESTING: Final = 50
MAX_INCLUDE_DEPTH: Final = 20
MAX_INHERITANCE_DEPTH: Final = 100
MAX_VARIABLE_DEPTH: Final = 50  # a chain of variables, each of which uses one further down
MAX_EXPANSION: Final = 10_000_000  # characters that variables and inheritance copy, in all
MAX_FORMAT_WIDTH: Final = 1000
MAX_DIAGNOSTICS: Final = 100
