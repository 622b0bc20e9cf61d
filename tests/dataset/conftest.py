from pathlib import Path

import pytest


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Writes the given files to a fresh working directory."""
    monkeypatch.chdir(tmp_path)

    def write(contents):
        for name, text in contents.items():
            Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())

    write({"src": "a b\ncd\n\n", "tgt": "x\ny\nz\n"})
    return write
