import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner.arguments import Deferred, InputFile, PositiveInt, common_options
from runner.config import (
    ClassSymbol,
    ConfigBuildException,
    ConfigInvalidValueException,
    ObjectRef,
    build_object,
    instantiate_class,
)
from runner.config.builder import Builder
from runner.config.reading import read
from runner.errors import DataError, Problem, RunnerError, Setting, SettingError


class Part:
    @common_options
    def set_options(self, name: str = "", reuse: "Part | None" = None):
        self.name, self.reuse = name, reuse


class Layer(Part):
    def __init__(self, size: PositiveInt = 1, dropout: float = 0.0, below: Part | None = None):
        if size == 13:
            raise SettingError("unlucky", Setting(self, "size"), related=[Setting(below, "size")])
        self.size, self.dropout, self.below = size, dropout, below


Layer.__init__.__module__ = "runner.encoders"  # Only built-ins have old spellings.


def same(layer: Layer) -> Layer:
    return layer


def named(name: "str" = "default", files: list[InputFile] | None = None):
    return [name, Layer()]


def fail(kind: str):
    if kind == "data":
        raise DataError("bad row", "train.txt", 7)
    if kind == "plain":
        raise RunnerError("no luck")
    return 1 / 0


def training(
    optimizer: Deferred[Optimizer] | None = None,
    schedule: Deferred[LRScheduler] | Callable[[int], float] | None = None,
    initializers: list[tuple[str, Deferred[torch.Tensor]]] | None = None,
):
    return optimizer, schedule, initializers


def constant(step):
    return 1.0


def main(a: Any = None, b: Any = None, layers: list[Layer] | None = None):
    pass


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "toys", sys.modules[__name__])


def built(text, **options):
    Path("exp.ini").write_text(text.replace(" | ", "\n"))
    builder = Builder(read("exp.ini"), **options)
    builder.check(main)
    return builder, builder.build_main(main)


def section(text):
    builder, values = built(f"[main] | a=<it> | [it] | {text}")
    builder.raise_errors(strict=True)
    return values["a"]


def test_each_section_is_built_once_and_in_order():
    builder, values = built(
        "[main] | B=<top> | a=[<low>, <low.size>, math.pi] | [top] | class=toys.Layer"
        " | below=<low> | dropout_keep_prob=0.75 | [low] | class=toys.Layer | SIZE=3"
    )
    low, top = builder.objects.values()
    assert values == {"a": [low, 3, pytest.approx(3.14159, 1e-5)], "b": top}
    assert (top.below, top.dropout, top.name) == (low, 0.25, "top")


def test_names_and_common_options():
    assert section("class=toys.named")[0] == "it"
    assert section("class=toys.named | name='given'")[0] == "given"
    layer = section("class=toys.Layer | name='x' | reuse=<b> | [b] | class=toys.Layer")
    assert (layer.name, layer.reuse.name) == ("x", "b")
    assert section("class=toys.same | layer=<b> | [b] | class=toys.Layer").name == "b"
    assert section("class=toys.same | layer=<b> | name='x' | [b] | class=toys.Layer").name == "x"


def test_building_goes_on_after_a_failure_without_noise():
    builder, values = built(
        "[main] | a=<top> | b=<good> | [top] | class=toys.Layer | below=<bad>"
        " | [bad] | class=toys.fail | kind='' | [good] | class=toys.Layer"
    )
    (failure,) = builder.diagnostics
    assert failure.message == "building [bad] failed: ZeroDivisionError: division by zero"
    assert failure.location.text == "[bad]"
    assert [note.location.text.strip() for note in failure.notes] == ["return 1 / 0"]
    assert isinstance(failure.cause, ZeroDivisionError)
    assert (list(values), builder.failed_keys) == (["b"], ["a"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("layers=<x> | [x] | class=toys.named", 'must be a Layer, not the string "x"'),
        ("a=<x.sise> | [x] | class=toys.Layer", "did you mean 'size'"),
        ("a=<x> | [x] | class=toys.Layer | size=<y.real> | [y] | class=builtins.int", "at least 1"),
        ("a=<x> | [x] | class=toys.fail | kind='plain'", "exp.ini:3:"),
        ("a=<x> | [x] | class=toys.fail | kind='data'", "train.txt:7:1: error: bad row\nexp.ini:3"),
        ("a=<x> | [x] | class=toys.Layer | below=<x>", "x → x"),
    ],
)
def test_mistakes_found_by_building(text, words):
    builder, values = built(f"[main] | {text}")
    (failure,) = builder.diagnostics
    assert words in str(failure)
    assert values == {}


def test_a_conflict_points_to_both_sides():
    with pytest.raises(ConfigBuildException) as raised:
        section("class=toys.Layer | size=13 | below=<b> | [b] | class=toys.Layer | size=2")
    (failure,) = raised.value.diagnostics
    assert (failure.location.text, failure.notes[0].location.text) == ("size=13", "size=2")


def test_problems_are_placed():
    builder, values = built(
        "[main] | a=<x> | b=[1, <y>] | [x] | class=toys.Layer | dropout_keep_prob=0.5"
        " | [y] | class=toys.named"
    )

    def place(*setting):
        return builder.explain(Problem("wrong", Setting(*setting))).location

    stranger = Layer()
    assert place(values["a"], "dropout").text == "dropout_keep_prob=0.5"
    assert place(values["a"], "size").text == "[x]"
    assert place(None, "b", (1,)).column == 7
    assert place(values["b"][1][1]).text == "[y]"
    assert place(stranger) is None
    stranger.built_by = values["a"]
    assert place(stranger).text == "[x]"
    (failure,) = builder.explain_exception(SettingError("no", "dropout"), values["a"], "running")
    assert failure.location.line == 6
    builder.report(Problem("twice"))
    builder.report(Problem("twice"))
    assert len(builder.diagnostics) == 1


def test_existing_objects_replace_their_sections():
    layer = Layer()
    text = "[main] | layers=[<x>] | [x] | class=no.such | y=<y> | [y] | class=toys.fail"
    builder, values = built(text, existing={"x": layer})
    assert (values, builder.diagnostics) == ({"layers": [layer]}, [])
    assert builder.section_of(layer) == "x"
    with pytest.raises(ConfigBuildException, match="lacks the argument 'kind'"):
        builder.build_section("y")


def test_model_files():
    Path("merges").touch()
    builder, _ = built("[main] | a=<x> | [x] | class=toys.named | files=['merges']")
    assert builder.model_files() == [("x", "files", (0,), "merges")]


def test_torch_modules():
    network = section(
        "class=torch.nn.Sequential | args=[<a>, <b>] | [a] | class=torch.nn.Conv2d | in_channels=1"
        " | out_channels=2 | kernel_size=[3, 1] | [b] | class=torch.nn.Tanh"
    )
    assert network(torch.zeros(1, 5, 5)).shape == (2, 3, 5)
    assert section("class=torch.nn.LSTM | input_size=2 | hidden_size=3").hidden_size == 3
    assert section("class=torch.nn.LSTM | args=[2] | hidden_size=3").input_size == 2
    assert section("class=math.pow | args=[2, 3]") == 8


def test_optimizers_schedulers_and_initializers_wait_for_their_first_argument():
    optimizer, schedule, ((_, ones), (_, sevens)) = section(
        "class=toys.training | optimizer=<o> | schedule=<s>"
        " | initializers=[('a', torch.nn.init.ones_), ('b', <i>)]"
        " | [o] | class=torch.optim.AdamW | lr=1 | betas=[0.5, 0.6]"
        " | [s] | class=torch.optim.lr_scheduler.CosineAnnealingLR | t_max=10"
        " | [i] | class=torch.nn.init.constant_ | val=7"
    )
    adam = optimizer([torch.nn.Parameter(torch.zeros(1))])
    assert (type(adam), adam.defaults["lr"], schedule(adam).T_max) == (torch.optim.AdamW, 1, 10)
    assert (ones(torch.zeros(1)).item(), sevens(torch.zeros(1)).item()) == (1, 7)
    bare, plain, _ = section(
        "class=toys.training | optimizer=torch.optim.SGD | schedule=toys.constant"
    )
    assert (bare.function, plain) == (torch.optim.SGD, constant)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("class=torch.optim.Adam | lr='3e-3'", "drop the quotes"),
        ("class=torch.optim.Adam | learning_rate=1", "did you mean 'lr'"),
        ("class=torch.optim.Adam | params=[]", "when it is used"),
        ("class=torch.optim.lr_scheduler.StepLR", "'step_size'"),
        ("class=torch.nn.LSTM | input_size=2 | hiden_size=3", "'hidden_size'"),
        ("class=torch.nn.LSTM | args=[2, 3] | hidden_size=3", "the same argument"),
        ("class=math.pow", "args=[…]"),
        ("class=toys.training | optimizer=torch.nn.init.ones_", "must be an Optimizer"),
        ("class=toys.training | optimizer=<i> | [i] | class=torch.nn.init.ones_", "initializer"),
        ("class=toys.training | initializers=[('a', torch.nn.init.constant_)]", "arguments: val"),
    ],
)
def test_mistakes_in_torch_sections(text, words):
    with pytest.raises(ConfigBuildException) as raised:
        section(text)
    (failure,) = raised.value.diagnostics
    assert words in str(failure)


def test_plain_dicts(caplog):
    sections = {
        "low": {"class": ClassSymbol("toys.Layer"), "size": 2},
        "top": {"class": Layer, "below": ObjectRef("low")},
        "bad": {"class": fail, "kind": ""},
    }
    objects = {}
    with caplog.at_level(logging.DEBUG, "runner.config"):
        top = instantiate_class("top", sections, objects, 5)
    assert caplog.messages == ["building [low] at depth 6", "building [top] at depth 5"]
    assert objects == {"low": top.below, "top": top}
    assert build_object([(ObjectRef("top"), 1)], sections, objects, 0) == [(top, 1)]
    with pytest.raises(ConfigInvalidValueException, match="did you mean <low>"):
        build_object(ObjectRef("lo"), sections, objects, 0)
    with pytest.raises(ConfigBuildException, match="ZeroDivisionError"):
        instantiate_class("bad", sections, objects, 0)
