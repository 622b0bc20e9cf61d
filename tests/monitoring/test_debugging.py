import math
import os
import re
import subprocess
import sys
from contextlib import suppress

import pytest
import torch

from runner import monitoring
from runner.encoders import EmbeddedSequence
from runner.monitoring import debug, debug_enabled, print_tensor
from tests.support import VOCABULARY, compute


def switch(monkeypatch, **environment):
    for name, value in zip(("_ON", "_OFF"), monitoring._switches(environment), strict=True):
        monkeypatch.setattr(monitoring, name, value)


@pytest.mark.parametrize(
    ("environment", "wanted"),
    [
        ({}, ""),
        ({"RUNNER_DEBUG": "a, b*"}, "a bc"),
        ({"RUNNER_DEBUG": "all,-a"}, "ab bc"),
        ({"NEURALMONKEY_DEBUG_ENABLE": "all", "NEURALMONKEY_DEBUG_DISABLE": "ab"}, "a bc"),
    ],
)
def test_labels(monkeypatch, environment, wanted):
    switch(monkeypatch, **environment)
    assert list(filter(debug_enabled, ["a", "ab", "bc"])) == wanted.split()


def test_only_what_is_on_is_looked_at(monkeypatch, capsys):
    switch(monkeypatch, RUNNER_DEBUG="general,shapes")
    tensor, opaque = torch.tensor([1, 3, math.nan]), object()
    assert print_tensor(opaque, label="off") is opaque and print_tensor(tensor, "x") is tensor
    debug("hidden", label="off")
    debug("\x1b[2J", n=2)
    compute([EmbeddedSequence(VOCABULARY, "source", 4)], {"source": [["a", "b"]]})
    *ours, shapes = capsys.readouterr().err.splitlines()
    assert ours == [
        "debug[general]: x: float32 [3], min 1, mean 2, max 3, 1 not finite",
        "  tensor([1., 3., nan])",
        r"debug[general]: \x1b[2J n=2",
    ]
    assert re.fullmatch(r"debug\[shapes]: EmbeddedSequence: \w+ \[1, 2, 4] \[1, 2].*", shapes)


NOISY = """
import logging, sys, warnings
from runner.console import Console
from runner.monitoring import debug

logging.basicConfig(format="%(message)s")
console = Console()
with console.progress(0, 10):
    console.advance(1, "BAR")
    print("say print")
    logging.warning("say logging")
    print("say [/markup]", end="", flush=True)
    debug("say debug")
    console.say("say console")
    print("say unended", end="")
assert logging.root.handlers[0].stream is sys.__stderr__
"""


def test_nothing_tears_the_progress_bar():
    ours, theirs = pytest.importorskip("pty").openpty()
    environment = os.environ | {"TERM": "xterm", "RUNNER_DEBUG": "all"}
    command, written = [sys.executable, "-c", NOISY], b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with suppress(OSError):  # Linux raises this when the process closes the terminal.
            while chunk := os.read(ours, 4096):
                written += chunk
    os.close(ours)
    assert process.returncode == 0 and b"BAR" in written, written
    # What stays on a row is what was written after it was last erased.
    rows = [row.rpartition("\x1b[2K")[2] for row in written.decode().split("\r\n")]
    assert [row for row in rows if "say" in row] == [
        "say print",
        "say logging",
        "say [/markup]",
        "debug[general]: say debug",
        "say console",
        "say unended",
    ]
