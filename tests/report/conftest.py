import pytest

from tests.support import Project

_RECURRENT = """
[attention]
class=attention.Attention
encoder=<encoder>

[recurrent]
class=decoders.Decoder
encoders=[<encoder>]
attentions=[<attention>]
vocabulary=<words>
data_id="target"
embedding_size=16
max_output_len=6

[alignment]
class=runners.WordAlignmentRunner
attention=<attention>
decoder=<recurrent>
output_series="alignment"
"""


@pytest.fixture(scope="session")
def markup():
    """A token that would raise a dialog if a page took it for HTML."""
    return "</script><svg/onload=alert(1)>"


@pytest.fixture(scope="session")
def runs(tmp_path_factory, markup):
    """Two rates by two seeds, with attention maps, and markup in names, settings and outputs."""
    home = tmp_path_factory.mktemp("compared")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        project = Project(home)
        for file in [*home.glob("*.src"), *home.glob("*.tgt")]:
            file.write_text(file.read_text().replace("a", markup))
        project.append(_RECURRENT)
        project.edit('["source"]\ndata=["test.src"]', '["source", "target"]\ndata=["test.*"]')
        project.edit('"test.*"', '"test.src", "test.tgt"')
        project.edit('outputs=[("target", "out/test.out")]', "")
        common = ["trainer.decoders=[<recurrent>]", "greedy.decoder=<recurrent>", 'device="cpu"']
        common += ["runners=[<alignment>, <greedy>]", 'evaluation=[("target", evaluators.ChrF3)]']
        for name, rate in ("=1+1 & <img src=x onerror=alert(1)>_", 2e-2), ("slow", 1e-4):
            for seed in 1, 2:
                own = f'output="runs/{name}{seed}"', f"adam.lr={rate}", f"random_seed={seed}"
                project.experiment(*common, *own).train()
    return sorted((home / "runs").iterdir())
