"""All that `runner check` does once an experiment is built. `check.py` has the order."""

from runner.checking._tables import is_id
from runner.checking.series import CheckingException, check_dataset_and_coders

__all__ = ["CheckingException", "check_dataset_and_coders"]
