from pathlib import Path

import pytest

from runner.compat.names import OLD_NAMES, REFUSED_NAMES
from runner.config import ClassSymbol, build_object
from runner.errors import RunnerError

HERE = Path(__file__).parent
NEURAL_MONKEY = (HERE / "old_names.txt").read_text().split()
MIGRATION = (HERE.parent.parent / "docs/migration.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", sorted({*NEURAL_MONKEY, *OLD_NAMES, *REFUSED_NAMES}))
def test_a_name_resolves_or_gives_its_documented_refusal(name):
    if name in REFUSED_NAMES:
        with pytest.raises(RunnerError, match="not supported") as refusal:
            build_object(ClassSymbol(name), {}, {}, 0)
        assert refusal.value.diagnostics[0].hint
        assert name.rpartition(".")[2] in MIGRATION
    else:
        found = build_object(ClassSymbol(name), {}, {}, 0)
        assert found is not None
        assert build_object(ClassSymbol(f"neuralmonkey.{name}"), {}, {}, 0) is found
