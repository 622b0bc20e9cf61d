"""Runs side by side: a table, a test of significance, and a page. Only the test may need torch."""

from runner.report._comparison import Comparison, Significance, compare
from runner.report._run import Run

# What users may name. The other imports above are for runner's own packages.
__all__ = ["Comparison", "Significance", "compare"]
