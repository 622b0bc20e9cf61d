import fcntl
import gc
import os
import shutil

import pytest
import torch
from hypothesis import settings

from tests.support import Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# The models are tiny, and tests run side by side.
torch.set_num_threads(1)
# The driver reads CUDA_VISIBLE_DEVICES once, so it must be asked before a test hides the GPU.
HAS_GPU = torch.cuda.is_available()
# Imports make millions of lasting objects. A higher threshold, and freezing what exists before and
# after the tests, keep the garbage collector from visiting them again and again.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUNNER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Hide the GPU from tests not marked `gpu`, which expect the CPU's exact results."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif not HAS_GPU:
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A small experiment in the working directory."""
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.fixture(scope="session")
def reverser(tmp_path_factory):
    """The run folder of a Transformer over subwords that has learned to reverse its input."""
    base = tmp_path_factory.getbasetemp()
    # The processes of xdist share the parent folder, so only the first of them trains.
    home = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "reverser"
    with home.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not home.exists():
            home.mkdir()
            train_reverser(home)
    return home / "out"


def train_reverser(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        project = Project(home)
        project.edit("class=vocabulary.from_dataset", "class=vocabulary.sentencepiece\nsize=17")
        heads = "decoder.n_heads_self=2", "decoder.n_heads_enc=2"
        # At a constant rate the loss has spikes, and on some CPUs the last step falls on one.
        project.edit("lr=5e-3", "lr=1e-2\n\n[decay]\nclass=schedules.LinearDecay\nwarmup_steps=20")
        steady = "trainer.schedule=<decay>", "trainer.max_grad_norm=1.0", "epochs=50"
        project.experiment(*heads, *steady, "validation_period=500", 'device="cpu"').train()


@pytest.fixture(scope="module")
def browser():
    """Chromium, which can reach only this machine."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=offline)
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    """A new tab. An error of its scripts, or a dialog, fails the test."""
    faults = []
    tab = browser.new_page(viewport={"width": 1280, "height": 900})
    tab.on("pageerror", faults.append)
    tab.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    yield tab
    tab.close()
    assert not faults
