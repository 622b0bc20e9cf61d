import sys
import time
from abc import ABC
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.arguments import Fraction, InputFile, InputGlob, NonEmpty, PositiveInt
from runner.compat.names import OLD_ARGUMENTS, OldArgument
from runner.config import ClassSymbol, ConfigBuildException, ObjectRef
from runner.config.builder import Builder
from runner.config.diagnostics import as_json
from runner.config.document import Document
from runner.config.reading import read


class Words:
    kind_description = "a vocabulary"

    def __init__(self, path: InputFile):
        raise AssertionError("checking builds nothing")


class Corpus:
    pass


def load(name: str, data: list[InputGlob | tuple[InputGlob, Callable]]) -> Corpus:
    raise AssertionError("checking builds nothing")


class States(ABC):  # noqa: B024
    kind_description = "a sequence of states"

    @classmethod
    def __subclasshook__(cls, other):
        return hasattr(other, "gives_states")


class Scorer(Protocol):
    size: int

    def score(self): ...


class Encoder:
    gives_states = True

    def __init__(
        self,
        words: Words,
        depth: PositiveInt,
        below: States | None = None,
        dropout: Fraction = 0.0,
        cell: Literal["GRU", "LSTM"] = "GRU",
        data_id: str = "source",
        shape: tuple[int, int] = (1, 1),
        tags: Sequence[str] = (),
        weights: dict[str, float] | None = None,
        scorer: Scorer | None = None,
        tied: bool = False,
        scale=1.0,
    ):
        raise AssertionError("checking builds nothing")


Encoder.__init__.__module__ = "runner.encoders"  # Only built-ins have old spellings.


@dataclass
class Main:
    encoders: Annotated[list[States], NonEmpty()]
    train_dataset: Corpus
    epochs: int = 1
    extra: Any = None


INI = """\
[main]
encoders=[<encoder>]
train_dataset=<train_data>
epochs=2
[train_data]
class=toys.load
data=["train.en"]
[words]
class=toys.Words
path="words.txt"
[encoder]
class=toys.Encoder
words=<words>
depth=2
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "toys", sys.modules[__name__])
    for name in ("train.en", "words.txt"):
        Path(name).touch()


def checked(text, *, overrides=(), builder=None, **options):
    Path("exp.ini").write_text(text)
    builder = Builder(read("exp.ini", overrides=overrides), **(builder or {}))
    builder.check(Main, **options)
    return builder


def marked(diagnostic):
    place = diagnostic.location
    return place.text[place.column - 1 :][: place.length]


def edited(old, new):
    assert old in INI
    return INI.replace(old, new)


@pytest.mark.parametrize(
    "line",
    [
        "",
        "dropout=0",
        "dropout_keep_prob=1",
        "Cell='LSTM'",
        "below=None",
        "below=<words.anything>",
        "tags=('a', 'b')",
        "weights={'a': 1, 'b': 0.5}",
        "scale='auto'",
        "data_id=string.digits",
    ],
)
def test_correct_files_pass(line):
    assert checked(INI + line).diagnostics == []


@pytest.mark.parametrize(
    ("old", "new", "place", "words"),
    [
        ("depth=2", "dept=2", "dept", ["Encoder has no argument", "'depth'"]),
        ("epochs", "epocs", "epocs", ["[main]", "'epochs'"]),
        ("depth=2", "", "encoder", ["lacks", "'depth'"]),
        ("depth=2", "depth=2.5", "2.5", ["an int", "the float 2.5"]),
        ("depth=2", "depth=2.0", "2.0", ["write 2"]),
        ("depth=2", "depth=True", "True", ["an int"]),
        ("depth=2", "depth=0", "0", ["at least 1"]),
        ("depth=2", "depth=[2]", "[2]", ["drop the brackets"]),
        ("depth=2", 'depth="2"', '"2"', ["drop the quotes: 2"]),
        ("[<encoder>]", "<encoder>", "<encoder>", ["[<encoder>]"]),
        ("[<encoder>]", "(<encoder>,)", "(<encoder>,)", ["as a list: [<encoder>]"]),
        ("[<encoder>]", "[<encodr>]", "<encodr>", ["no section", "<encoder>"]),
        ("[<encoder>]", "[<encoder>, <words>]", "<words>", ["a sequence of states"]),
        ("[<encoder>]", "[<encoder>, toys.Encoder]", "toys.Encoder", ["section of its own"]),
        ("[<encoder>]", '[<encoder>, "encoder"]', '"encoder"', ["angle brackets"]),
        ("toys.Encoder", "toys.Encodr", "toys.Encodr", ["'toys.Encoder'"]),
        ("toys.Encoder", '"toys.Encoder"', '"toys.Encoder"', ["drop the quotes"]),
        ("toys.Encoder", "math.pi", "math.pi", ["ready object"]),
        ("class=toys.Encoder", "clas=toys.Encoder", "clas", ["'class'"]),
        ('"train.en"', '"trian.en"', '"trian.en"', ["does not exist", '"train.en"']),
        ('"train.en"', '("trian.en", math.sqrt)', '"trian.en"', ['"train.en"']),
        ('"train.en"', '"*.de"', '"*.de"', ["no file matches"]),
        ('"train.en"', "train.en", "train.en", ['"train.en"']),
        ('"words.txt"', "file.txt", "file.txt", ['"file.txt"']),
        ('"words.txt"', '"."', '"."', ["a folder"]),
        ('"words.txt"', '"a{U+0000}"', '"a{U+0000}"', ["does not exist"]),
        ("[main]", "[Main]", "Main", ["rename [Main]"]),
    ],
)
def test_one_mistake_gives_one_diagnostic(old, new, place, words):
    (diagnostic,) = checked(edited(old, new)).diagnostics
    assert marked(diagnostic).strip("[]") == place.strip("[]")
    assert all(word in str(diagnostic) for word in words), str(diagnostic)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("dropout=inf", "at least 0 and below 1"),
        ("dropout_keep_prob=0", "'dropout_keep_prob' must be above 0 and at most 1"),
        ("dropout_keep_prb=1", "did you mean 'dropout_keep_prob'"),
        ("dropout=0.1\ndropout_keep_prob=0.9", "set the same argument"),
        ("cell='gru'", "did you mean 'GRU'"),
        ("cell=3", '"GRU" or "LSTM"'),
        ("shape=(1, 2, 3)", "a tuple of 3"),
        ("shape=[1, 2]", "as a tuple: (1, 2)"),
        ("tags='abc'", '["abc"]'),
        ("weights={'a': 1, 'b': 'x'}", "an item of 'weights' must be a float"),
        ("tied='False'", "drop the quotes: False"),
        ("scale='3e-3'", "must be a float"),
        ("data_id=7", '"7"'),
        ("below=<train_data>", "<train_data>, which is a Corpus"),
        ("scorer=<words>", "must be a Scorer"),
        ("below=<main>", "[vars]"),
        ("zzz=1", "it takes words, depth"),
    ],
)
def test_a_wrong_argument(line, words):
    (diagnostic,) = checked(INI + line).diagnostics
    assert diagnostic.location.line == len((INI + line).splitlines())
    assert words in str(diagnostic)


def test_independent_mistakes_are_raised_together_in_order():
    text = edited("epochs=2", "epochs='two'").replace("train.en", "x").replace("depth", "dept")
    with pytest.raises(ConfigBuildException) as raised:
        checked(text).raise_errors()
    assert [item.location.line for item in raised.value.diagnostics] == [4, 7, 14]


@pytest.mark.parametrize(
    ("old", "new"), [("words=<words>", "words=<words"), ("words=<words>", "words <words>")]
)
def test_a_syntax_error_causes_no_more(old, new):
    builder = checked(edited(old, new))
    assert builder.diagnostics == builder.document.diagnostics != []


def test_mistakes_behind_a_mistake_are_found():
    text = edited("words=<words>", "word=<words>").replace("words.txt", "none")
    assert sorted(map(marked, checked(text).diagnostics)) == ['"none"', "word"]


def test_a_value_is_blamed_where_it_was_written():
    (diagnostic,) = checked("[vars]\nn=0\n" + edited("depth=2", "depth=$n")).diagnostics
    assert (diagnostic.location.line, diagnostic.notes[0].location.line) == (2, 16)


def test_a_parents_mistake_is_reported_once():
    text = edited("[<encoder>]", "[<a>, <b>]").replace("depth=2", "depth=0")
    (diagnostic,) = checked(text + "[a:encoder]\n[b:encoder]\n").diagnostics
    assert diagnostic.location.text == "depth=0"


def test_a_cycle_is_reported_as_its_path():
    (diagnostic,) = checked(INI + "below=<b>\n[b:encoder]\nbelow=<encoder>\n").diagnostics
    assert "cycle: encoder → b → encoder" in diagnostic.message
    assert {diagnostic.location.line, diagnostic.notes[0].location.line} == {15, 17}


def test_overrides_that_match_nothing():
    (key,) = checked(INI, overrides=["encoder.dept=3"]).diagnostics
    assert "'encoder.dept'" in key.message
    assert "encoder.depth" in key.hint
    (section,) = checked(INI, overrides=["encodr.depth=3"], report_unused=False).diagnostics
    assert (section.severity, section.hint) == ("error", "did you mean 'encoder.depth'?")


def test_one_warning_for_each_unused_root():
    text = INI + "[leaf]\n[root]\nx=<leaf>\n[one]\nx=<two>\n[two]\nx=<one>\n"
    builder = checked(text)
    assert [item.location.text for item in builder.diagnostics] == ["[root]", "[one]"]
    builder.raise_errors()
    with pytest.raises(ConfigBuildException, match="not used"):
        builder.raise_errors(strict=True)
    assert checked(text, report_unused=False).diagnostics == []


def test_default_keys_reach_only_those_that_take_them():
    assert checked("[DEFAULT]\ndepth=3\nwords=<words>\n" + edited("depth=2", "")).diagnostics == []


def test_what_a_run_does_not_need_is_not_checked():
    Path("train.en").unlink()
    assert checked(INI, skip=["train_dataset"]).diagnostics == []
    assert checked(INI, builder={"data_files": False}).diagnostics == []
    assert checked(INI, builder={"existing": {"train_data": Corpus()}}).diagnostics == []
    Path("words.txt").unlink()
    assert len(checked(INI, builder={"data_files": False}).diagnostics) == 1


def test_an_unquoted_file_name_runs_no_script():
    Path("train.py").write_text("open('ran', 'w').close()")
    assert len(checked(edited('"train.en"', "train.en")).diagnostics) == 1
    assert not Path("ran").exists()


def test_old_spellings_are_for_built_ins_only(monkeypatch):
    monkeypatch.setitem(OLD_ARGUMENTS, "files", OldArgument("data"))
    assert "no argument 'files'" in str(checked(edited("data=[", "files=[")).diagnostics)


def link(below: Any = None):
    return below


def test_a_long_chain_needs_no_recursion():
    count = 5000
    sections = {f"s{i}": {"class": link, "below": ObjectRef(f"s{i + 1}")} for i in range(count)}
    sections |= {f"s{count}": {"class": link, "below": 7}, "main": {"below": ObjectRef("s0")}}
    builder = Builder(Document.from_mapping(sections))
    start = time.process_time()
    builder.check(link)
    assert builder.build_main(link) == {"below": 7}
    assert time.process_time() - start < 10


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=5),
    st.sampled_from(["words", "encoder", "main", "no", "words.x"]).map(ObjectRef),
    st.sampled_from(["toys.Words", "toys.load", "no.such", "math.pi", "os.path"]).map(ClassSymbol),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=1), inner, max_size=2)
    ),
    max_leaves=4,
)


@given(VALUES)
def test_any_value_is_accepted_or_blamed_at_its_line(value):
    for key in ("class", "words", "depth", "cell", "shape", "tags", "weights", "scorer", "scale"):
        encoder = {"class": Encoder, "words": ObjectRef("words"), "depth": 1, key: value}
        words = {"class": Words, "path": "words.txt"}
        document = Document.from_mapping(
            {"main": {"below": ObjectRef("encoder")}, "words": words, "encoder": encoder}
        )
        builder = Builder(document)
        builder.check(link, report_unused=False)
        blamed = {item.location.line for item in builder.diagnostics}
        lines = {name: line for line, name in enumerate(["[encoder]", *encoder], 6)}
        # Another class has other arguments, so any line of its section may then be wrong.
        assert blamed <= (set(lines.values()) if key == "class" else {lines[key]})
        if key == "depth" and type(value) in (int, str, list, tuple, dict):
            is_positive_int = type(value) is int and value > 0
            assert blamed == (set() if is_positive_int else {lines[key]})


def test_a_misspelt_reference_is_found_under_an_unknown_class():
    text = edited("toys.Encoder", "toys.Encodr").replace("<words>", "<wrods>")
    assert list(map(marked, checked(text).diagnostics)) == ["toys.Encodr", "<wrods>"]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("numerator=", "numerater="),
        ("fractions.Fraction", "fractions.Fractoin"),
        ("<half>", "<haf>"),
        ("$size", "$sise"),
        (":base]", ":bsae]"),
        ("class=", "clas="),
        ("\nbelow=", ""),
    ],
)
def test_applying_a_fix_mends_the_file(tmp_path, right, wrong):
    def main(below): ...

    text = "[vars]\nsize=2\n[base]\n[half:base]\nclass=fractions.Fraction\nnumerator=$size\n"
    text += "[main] ; a comment\nbelow=" + ("<half>" if wrong else "")
    path = tmp_path / "exp.ini"
    path.write_text(text.replace(right, wrong))
    builder = Builder(read(path))
    builder.check(main, report_unused=False)
    (found,) = builder.diagnostics
    place, lines = found.fix.location, path.read_text().split("\n")
    line, start = lines[place.line - 1], place.column - 1
    lines[place.line - 1] = line[:start] + found.fix.text + line[start + place.length :]
    assert "\n".join(lines) == text
    assert as_json(found)["fix"]["text"] == found.fix.text
