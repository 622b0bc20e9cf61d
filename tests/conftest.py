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


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUNNER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Only tests marked `gpu` see one. The others compare bits, or hold tensors on the CPU."""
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
