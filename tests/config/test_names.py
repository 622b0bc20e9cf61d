import importlib
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from runner import dataset
from runner.compat.names import OLD_NAMES, REFUSED_NAMES
from runner.config import ClassSymbol, ConfigBuildException, build_object
from runner.config.builder import Builder
from runner.config.names import built_in_names
from runner.config.printing import format_value
from runner.config.reading import read


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(OLD_NAMES, "old.loaders.load_files", "dataset.load")
    monkeypatch.setitem(REFUSED_NAMES, "old.Gone", "use dataset.load")


def resolve(name):
    return build_object(ClassSymbol(name), {}, {}, 0)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def experiment(folder, name, files):
    write({f"{folder}/{file}": text for file, text in files.items()})
    write({f"{folder}/exp.ini": f"[it]\nclass={name}\n"})
    return Builder(read(f"{folder}/exp.ini"))


@pytest.mark.parametrize(
    "name", ["dataset.load", "runner.dataset.load", "neuralmonkey.old.loaders.load_files"]
)
def test_built_ins(name):
    assert resolve(name) is dataset.load


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dataset.lod", "did you mean 'dataset.load'"),
        ("datasets.load", "did you mean 'dataset.load'"),
        ("old.loaders.load_fils", "did you mean 'old.loaders.load_files'"),
        ("collections.OrderDict", "did you mean 'collections.OrderedDict'"),
        ("dataset._load.load", "unknown name"),
        ("runner.math.pi", "unknown name"),
        ("neuralmonkey.old.Gone", "use dataset.load"),
        ("tf.layers.dense", "TensorFlow"),
    ],
)
def test_unknown_names(name, words):
    with pytest.raises(ConfigBuildException, match=words):
        resolve(name)


def test_a_full_built_in_name_wins_and_the_rest_is_the_users():
    write({"dataset.py": "load = other = 'mine'", "queue.py": "mine = 1"})
    assert (resolve("dataset.load"), resolve("dataset.other")) == (dataset.load, "mine")
    with pytest.raises(ConfigBuildException, match="rename your file"):
        resolve("queue.mine")


def test_each_experiment_has_its_own_modules():
    model = "class Model:\n    def size(self):\n        from parts import sizes\n"
    model += "        return sizes.SIZE\n"
    write({"model.py": "raise ValueError('the folder of the INI file comes first')"})
    before = list(sys.meta_path)
    one, two = (
        experiment(name, "model.Model", {"model.py": model, "parts/sizes.py": f"SIZE = {size}"})
        for size, name in enumerate(["one", "two"], 1)
    )
    first, second = one.build_section("it"), two.build_section("it")
    with one.importing():
        with two.importing():
            assert second.size() == 2
        assert first.size() == 1
        assert type(pickle.loads(pickle.dumps(first))) is type(first)
    assert one.user_files() == {
        name: Path("one", name).resolve() for name in ("model.py", "parts/sizes.py")
    }
    assert not {"model", "parts", "parts.sizes"} & sys.modules.keys()
    assert sys.meta_path == before
    assert not list(Path().rglob("__pycache__"))


def test_a_module_that_the_program_imported_is_shared_only_if_it_is_the_same_file(monkeypatch):
    files = {"shared_model.py": "class Model: pass"}
    same, other = (experiment(name, "shared_model.Model", files) for name in ("same", "other"))
    monkeypatch.syspath_prepend(Path("same").resolve())
    module = importlib.import_module("shared_model")
    try:
        assert not isinstance(other.build_section("it"), module.Model)
        assert isinstance(same.build_section("it"), module.Model)
        assert list(same.user_files()) == ["shared_model.py"]
    finally:
        assert sys.modules.pop("shared_model") is module


def test_postponed_annotations_are_checked():
    source = """\
from __future__ import annotations
from dataclasses import dataclass
@dataclass
class Model:
    name: str
    other: OnlyForMypy = None
    size: int = 1
"""
    assert experiment("a", "model.Model", {"model.py": source}).build_section("it").name == "it"
    with pytest.raises(ConfigBuildException, match="must be an int"):
        experiment("b", "model.Model\nsize=1.5", {"model.py": source}).build_section("it")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("\nimport not_installed", "No module named 'not_installed'"),
        ("\ndef Model(:", "SyntaxError"),
        ("\nraise SystemExit(3)", "SystemExit: 3"),
    ],
)
def test_a_module_that_fails_to_import_shows_the_cause(source, words):
    with pytest.raises(ConfigBuildException, match=words) as raised:
        experiment("a", "model.Model", {"model.py": source}).build_section("it")
    (failure,) = raised.value.diagnostics
    assert failure.location.line == 2
    assert [(n.location.file, n.location.line) for n in failure.notes] == [("a/model.py", 2)]


def test_building_does_not_import_torch():
    script = (
        "import sys, fractions; from runner.config import instantiate_class as build;"
        "build('a', {'a': {'class': fractions.Fraction}}, {}, 0); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("module", ["training", "inference", "settings", "compat", "graph"])
def test_runners_own_modules_do_not_hide_the_users(module):
    # Each of these names is also defined in runner's module of the same name.
    write({f"{module}.py": "Predictor = Main = loop = names = in_order = 'mine'"})
    for name in ("Predictor", "Main", "loop", "names", "in_order"):
        assert resolve(f"{module}.{name}") == "mine"


def test_built_in_classes_and_functions_are_written_with_their_public_names():
    assert format_value(dataset.load) == "runner.dataset.load"
    for name in built_in_names():
        value = resolve(name)
        if inspect.isclass(value) or inspect.isfunction(value):
            written = format_value(value)
            assert "._" not in written and resolve(written) is value


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("runner.dataset._load.load", "runner.dataset.load"),
        ("runner.compat.functions.GlobalStep", "runner.compat.tensorflow.GlobalStep"),
    ],
)
def test_module_paths_in_older_run_folders_load_and_are_no_change(old, new):
    value = resolve(new)
    assert resolve(old) is value
    assert format_value(ClassSymbol(old)) == format_value(value) == new
