from collections.abc import Callable
from pathlib import Path
from typing import Literal

import pytest

from runner.config.builder import Builder
from runner.config.printing import format_value
from runner.config.reading import read
from runner.errors import RunnerError


def arguments(
    text: str | None = None,
    path: str | Path = "",
    cell: Literal["GRU", "LSTM", "none"] | Callable = "GRU",
    period: int | str = 1,
    size: int = 1,
    untyped=None,
    untyped_text="a",
):
    return locals()


def build(*overrides, variables=()):
    document = read({"s": {"class": arguments}}, overrides=overrides, variables=variables, time="T")
    builder = Builder(document)
    built = builder.build_section("s")
    builder.raise_errors()
    return built, document


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "runs/x", "runs/x"),
        ("text", "runs/{TIME}", "runs/T"),
        ("text", "{TIME}-a", "T-a"),
        ("text", "1.10", "1.10"),
        ("text", "run #2, again; yes", "run #2, again; yes"),
        ("text", "https://host/a?b=c", "https://host/a?b=c"),
        ("text", '"quoted"', "quoted"),
        ("text", "None", None),
        ("path", "train.en", "train.en"),
        ("cell", "LSTM", "LSTM"),
        ("cell", "none", "none"),
        ("cell", "pathlib.Path", Path),
        ("period", "10", 10),
        ("period", "10m", "10m"),
        ("untyped", "word", "word"),
        ("untyped", "1.10", 1.1),
        ("untyped_text", "007", "007"),
    ],
)
def test_a_string_needs_no_quotes_where_the_argument_takes_one(key, written, value):
    built, document = build(f"s.{key}={written}")
    assert built[key] == value and type(built[key]) is type(value)
    assert format_value(document.plain()["s"][key]) == format_value(value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("s.size=six", "must be an int"),
        ("s.size=1,000", "no separators"),
        ("s.untyped=0,5", "decimal point"),
        ("s.cell=LTSM", "did you mean 'LSTM'"),
        ("s.text=runs/$name", "must be a whole value"),
        ("s.text=a}", "no partner"),
        ('s.text=a"', "no opening quote"),
    ],
)
def test_other_slips_are_still_named(override, message):
    with pytest.raises(RunnerError, match=message):
        build(override)


@pytest.mark.parametrize("written", ["1.10", "007", "3e-4", "+1", "true", "en-de", "a.b", "1_000"])
def test_a_variable_keeps_its_text_inside_a_string(written):
    built, _ = build('s.text="v{v}"', "s.path=$v", variables=[f"v={written}"])
    assert (built["text"], built["path"]) == (f"v{written}", written)


def test_a_variable_of_the_file_keeps_its_text_and_its_value(tmp_path):
    ini = tmp_path / "a.ini"
    ini.write_text('[vars]\nv=1.10\nw=$v\n[s]\na="{w} {v:.3f} {v!s}"\nb=$w')
    assert read(ini).plain()["s"] == {"a": "1.10 1.100 1.1", "b": 1.1}


@pytest.mark.parametrize("folder", ["runs/x", "out.v2", "2030"])
def test_the_output_is_known_before_anything_is_built(folder):
    assert read({"main": {}}, overrides=[f"output={folder}"]).output == folder
