"""Users' programs import what released docs have shown, so those names must stay where they are.

Add to `documented_names.txt` when the docs show a new name.
"""

import pkgutil
from pathlib import Path

NAMES = Path(__file__).with_name("documented_names.txt").read_text().split()


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_each_documented_name_can_be_imported():
    assert "runner.Experiment.predict" in NAMES and not exists("runner.Experiment.no_such_method")
    assert [name for name in NAMES if not exists(name)] == []
