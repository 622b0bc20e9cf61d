"""Looks at a data file, and decides what is to be predicted from which of its columns."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

from runner.checking import is_id
from runner.errors import DataError, Diagnostic, RunnerError, SettingError, did_you_mean
from runner.readers import (
    MISSING,
    FileReader,
    as_number,
    excerpt,
    is_missing,
    items_of,
    replaced,
    written_list,
)
from runner.vocabulary import as_tokens, label_key

Task = Literal["classify", "multilabel", "regress", "tag", "generate", "chat"]
Kind = Literal["number", "category", "text", "conversation", "other"]

_FEWEST_ROWS = 10
# A column of whole numbers with no more values than this is taken for classes.
_MOST_NUMBERED_CLASSES = 20
# A column of numbers may have this many different words in it, such as "unknown".
_MOST_STRAYS = 3
_SEPARATORS = "|;,"
# Cells with this many words on average are sentences, and not the names of categories.
_SENTENCE = 6
_LOCAL_DATE = re.compile(r"\d\d?([/.-])\d\d?\1(\d{4}|\d\d)( |$)")


@dataclass(frozen=True)
class Request:
    """The arguments of `runner init`. None and an empty list leave the choice to the data."""

    file: str
    target: str | None = None
    model: str | None = None
    task: Task | None = None
    input: Sequence[str] = ()
    ignore: Sequence[str] = ()
    group: str | None = None
    ordered: bool = False
    missing: Sequence[str] | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    field: str | None = None


@dataclass
class Column:
    """A column's cells, in the rows that have a target."""

    name: str
    cells: list[Any]

    @cached_property
    def texts(self) -> list[str]:
        """Each cell as one string."""
        return [
            " ".join(map(str, cell) if isinstance(cell, list) else str(cell).split())
            for cell in self.cells
        ]

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each value occurs, without the missing ones."""
        return Counter({x: n for x, n in Counter(self.texts).items() if not MISSING.fullmatch(x)})

    @cached_property
    def words(self) -> float:
        return fmean(len(text.split()) for text in self.counts) if self.counts else 0

    @cached_property
    def has_lists(self) -> bool:
        return any(isinstance(cell, list) for cell in self.cells)

    @cached_property
    def strays(self) -> list[str] | None:
        """If it holds numbers, the few texts in it that are none."""
        odd = [text for text in self.counts if as_number(text) is None]
        is_rare = sum(self.counts[text] for text in odd) <= 0.2 * self.counts.total()
        has_many = len(self.counts) - len(odd) > _MOST_NUMBERED_CLASSES
        is_numeric = not odd or (is_rare and has_many and len(odd) <= _MOST_STRAYS)
        return odd if is_numeric and self.counts and not self.has_lists else None

    @cached_property
    def kind(self) -> Kind:
        filled = [cell for cell in self.cells if not isinstance(cell, str)]
        if filled and all(isinstance(cell, dict) and "messages" in cell for cell in filled):
            return "conversation"
        if any(isinstance(cell, dict) or as_tokens(cell) is None for cell in filled):
            return "other"
        if self.strays is not None:
            # A leading zero shows a code, such as a postcode, whose size means nothing.
            is_code = any(re.fullmatch(r"0\d+", text) for text in self.counts)
            return "category" if is_code else "number"
        distinct = len(self.counts)
        is_varied = distinct > min(len(self.cells) / 2, 2000) and distinct >= _FEWEST_ROWS
        # Sentences are text even if few rows have one, or if each is repeated.
        is_text = is_varied or self.has_sentences or (self.words >= 3 and distinct > 50)
        return "text" if is_text else "category"

    @property
    def has_sentences(self) -> bool:
        return self.words >= _SENTENCE and len(self.counts) >= _FEWEST_ROWS

    @cached_property
    def are_dates(self) -> bool:
        """Whether it has dates such as 3/4/2020, where the day could be either number."""
        return bool(self.counts) and all(map(_LOCAL_DATE.match, self.counts))

    @property
    def is_id(self) -> bool:
        """Single words that never repeat are an id only if they have digits; names are text."""
        if self.words > 1 or not is_id(self.name, self.texts, self.strays is not None):
            return False
        return fmean(bool(re.search(r"\d", text)) for text in self.texts) > 0.8


@dataclass
class Survey:
    """What a file holds, and how it is to be read.

    Attributes:
        reading: The arguments of `dataset.from_file` that this file needs.
        findings: Sentences for the user, on what was found and which flag decides otherwise.
    """

    request: Request
    reading: dict[str, Any] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    task: Task = field(init=False)
    target: Column = field(init=False)
    inputs: list[Column] = field(init=False)
    group: str | None = field(init=False)

    def __post_init__(self) -> None:
        request = self.request
        self._cells, self._lines = self._read()
        name = self._target_name()
        self._read_written_lists(name)
        self._leave_out_unlabelled(name)
        self.target = Column(name, self._cells[name])
        self.group = request.group and self._name(request.group, "--group")
        others = [Column(each, cells) for each, cells in self._cells.items() if each != name]
        self.task = self._task(others)
        self._tidy_target()
        self.inputs = self._inputs(others)
        self.findings[:0] = self._overview()

    @property
    def rows(self) -> int:
        return len(self.target.cells)

    @property
    def names(self) -> list[str]:
        return list(self._cells)

    def of_kind(self, kind: Kind) -> list[Column]:
        return [column for column in self.inputs if column.kind == kind]

    @property
    def labels(self) -> Counter[str]:
        """How often each class, tag or label occurs."""
        if self.task == "classify":
            return Counter(self.target.texts)
        return Counter(label for cell in self.target.cells for label in as_tokens(cell) or ())

    # Reading the file

    def _read(self) -> tuple[dict[str, list[Any]], Sequence[int]]:
        request = self.request
        given = {
            key: getattr(request, key)
            for key in ("header", "delimiter", "decimal", "encoding", "field")
        }
        if given["delimiter"] in ("\\t", "tab"):
            given["delimiter"] = "\t"
        self.reading = {key: value for key, value in given.items() if value is not None}
        if len(self.reading.get("delimiter", ",")) != 1:
            raise RunnerError("--delimiter must be one character, or the word tab")
        named = [*filter(None, [request.target]), *request.input, *request.ignore]
        try:
            table = FileReader(**self.reading).read(request.file, named)
        except SettingError as error:
            raise RunnerError([_with_flags(each) for each in error.diagnostics]) from None
        if len(table.lines) < _FEWEST_ROWS:
            message = f"{request.file} has {len(table.lines)} example(s), too few to learn from"
            raise RunnerError(message, f"a split needs at least {_FEWEST_ROWS}")
        if not table.has_header:
            # With their names, a later file can be read even if it lacks the target's column.
            self.reading["columns"] = list(table.columns)
            self.findings.append("It has no header, so its columns are numbered from 1.")
        self._has_header = table.has_header
        return table.columns, table.lines

    def _name(self, given: str, flag: str) -> str:
        names = list(self._cells)
        if (name := " ".join(given.split())) in self._cells:
            return name
        if name.isdecimal() and 1 <= int(name) <= len(names):
            return names[int(name) - 1]
        hint = did_you_mean(name, names) or f"its columns are {_listed(names)}"
        if not self._has_header:
            hint += "; if its first row does name them, pass --header"
        raise RunnerError(f"{flag}: {self.request.file} has no column {excerpt(given)}", hint)

    def _target_name(self) -> str:
        if self.request.target is not None:
            return self._name(self.request.target, "--target")
        for name, cells in self._cells.items():
            if Column(name, cells).kind == "conversation":
                return name
        raise RunnerError(
            "say which column to predict with --target",
            f"{self.request.file} has {_listed(list(self._cells))}",
        )

    def _read_written_lists(self, target: str) -> None:
        """pandas saves lists of labels or tokens as text. Text to be written stays as it is."""
        if self.request.task in ("generate", "classify") or not _are_lists(self._cells[target]):
            return
        lists = [items_of(cell, " ") for cell in self._cells[target]]
        items = [item for each in lists for item in each]
        if self.request.task or len(set(items)) <= len(items) / 5:
            for name in [name for name, cells in self._cells.items() if _are_lists(cells)]:
                self._split_cells(name, " ")

    def _split_cells(self, name: str, separator: str) -> None:
        self.reading.setdefault("lists", {})[name] = separator
        self._cells[name] = [items_of(cell, separator) for cell in self._cells[name]]

    def _leave_out_unlabelled(self, name: str) -> None:
        column, marks = Column(name, self._cells[name]), self.request.missing
        if marks is None:
            marks = [text for text in set(column.texts) if text and MISSING.fullmatch(text)]
            # Among codes such as EU and AS, NA is North America.
            if "NA" in marks and all(x.isupper() and len(x) <= 4 for x in column.counts):
                marks.remove("NA")
                self.findings.append(
                    "The label 'NA' is a class; if it means unknown, pass --missing NA."
                )
            marks = [] if column.has_lists else sorted([*marks, *(column.strays or ())])
        marks = [each for each in marks if each]
        self._replace(name, dict.fromkeys(marks, ""))
        is_multi = self.request.task == "multilabel" or bool(_separator(column))
        kept = [not is_missing(cell) or is_multi for cell in self._cells[name]]
        if count := kept.count(False):
            self.reading["required"] = [name]
            self._cells = {
                key: [x for x, keep in zip(cells, kept, strict=True) if keep]
                for key, cells in self._cells.items()
            }
            self._lines = [line for line, keep in zip(self._lines, kept, strict=True) if keep]
            cause = f' or {_listed(marks)} (--missing "" keeps those)' if marks else ""
            self.findings.append(
                f"{count:,} rows are left out, since their target is empty{cause}."
            )
        if len(self._lines) < _FEWEST_ROWS:
            raise RunnerError(f"only {len(self._lines)} rows have a value in {excerpt(name)}")

    def _replace(self, name: str, replacements: dict[str, str]) -> None:
        """Change a column's cells, here and in the INI."""
        if replacements:
            self.reading.setdefault("replace", {}).setdefault(name, {}).update(replacements)
            self._cells[name] = [replaced(cell, replacements) for cell in self._cells[name]]

    # The target

    def _task(self, others: list[Column]) -> Task:
        target, asked = self.target, self.request.task
        name = excerpt(target.name)
        if target.kind == "other":
            raise RunnerError(
                f"{name} holds nested values, and a target is text, a number or a list of labels"
            )
        if target.kind == "conversation":
            if self.request.model is None or asked not in (None, "generate"):
                hint = "name one, as in --model HuggingFaceTB/SmolLM2-135M-Instruct"
                raise RunnerError(
                    f"{name} holds conversations, which tune a pretrained language model", hint
                )
            return "chat"
        if len(target.counts) < 2:
            raise RunnerError(
                f"{name} has the same value in every row, so there is nothing to learn"
            )
        if asked == "regress" and target.strays is None:
            place = next(n for n, text in enumerate(target.texts) if as_number(text) is None)
            message = f"--task regress needs numbers, and {name} has {excerpt(target.texts[place])}"
            raise DataError(message, self.request.file, self._lines[place])
        return asked or self._likeliest_task(others)

    def _likeliest_task(self, others: list[Column]) -> Task:
        target, distinct = self.target, len(self.target.counts)
        tags = {tag for cell in target.cells for tag in as_tokens(cell) or ()}
        is_sequence = target.words > 1.5 and len(tags) <= max(50, target.words * self.rows / 50)
        if is_sequence and any(_are_aligned(each, target) for each in others):
            return "tag"
        if (target.has_lists and target.words < 8 and len(tags) < self.rows / 2) or _separator(
            target
        ):
            return "multilabel"
        repeats = distinct <= self.rows / 5 or distinct <= min(
            _MOST_NUMBERED_CLASSES, self.rows / 2
        )
        if target.kind == "category" and target.strays is not None and repeats:
            return "classify"  # Codes with leading zeros are no amounts.
        if target.strays is not None:
            numbers = sorted(as_number(text) or 0.0 for text in target.counts)
            is_whole = all(math.isfinite(x) and x.is_integer() for x in numbers)
            is_numbered = numbers[0] in (0, 1) and numbers[-1] - numbers[0] < distinct
            has_text = any(each.kind == "text" for each in others)
            few = distinct <= _MOST_NUMBERED_CLASSES or (is_numbered and has_text)
            task: Task = (
                "classify" if distinct == 2 or (is_whole and repeats and few) else "regress"
            )
            if is_whole and repeats and 2 < distinct <= 200:
                other = (
                    "regress predicts a number"
                    if task == "classify"
                    else "classify predicts a class"
                )
                self.findings.append(
                    f"The target has {distinct} whole numbers, which could be classes or "
                    f"amounts; --task {other} instead."
                )
            return task
        # A small file may have only a few examples of each class, but then few have just one.
        singles = sum(count == 1 for count in target.counts.values())
        is_few_shot = target.words <= 3 and singles <= self.rows / 10 and distinct <= 200
        if is_few_shot or (repeats and target.words <= 8):
            return "classify"
        if target.words <= 3:
            self.findings.append(
                "The target has too many values for classes; --task classify takes them as such."
            )
        return "generate"

    def _tidy_target(self) -> None:
        """Split lists of labels, and give each class one spelling."""
        name = self.target.name
        if self.task == "multilabel" and not self.target.has_lists:
            found = (
                each for each in _SEPARATORS if any(each in text for text in self.target.counts)
            )
            separator = _separator(self.target) or next(found, " ")
            self._split_cells(name, separator)
            self.target = Column(name, self._cells[name])
        if self.task == "tag" and all(map(str.isdecimal, self.labels)):
            self.findings.append(
                "The tags are numbers, so they are scored one by one. To score whole entities, "
                "write them as B-PER, I-PER and O."
            )
        if self.task == "regress" and re.match(r"\d{4}-\d\d-", self.target.texts[0]):
            self.findings.append("The target's dates are predicted as days since 1970.")
        if self.task not in ("classify", "multilabel"):
            return
        usual: dict[str, str] = {}
        # Single letters, as in a set of handwriting, are meant to differ in case.
        labels = (label for label, _ in self.labels.most_common() if len(label) > 1)
        variants = {
            x: usual[label_key(x)] for x in labels if usual.setdefault(label_key(x), x) != x
        }
        if variants:
            self._replace(name, variants)
            self.target = Column(name, self._cells[name])
            pairs = [f"{excerpt(odd)} as {excerpt(right)}" for odd, right in variants.items()]
            self.findings.append(
                f"Labels that differ only in case, spaces or a full stop are merged, by `replace` "
                f"in the INI: {', '.join(pairs[:5])}."
            )

    # The inputs

    def _inputs(self, others: list[Column]) -> list[Column]:
        request, by_name = self.request, {column.name: column for column in others}
        ignored = {self._name(each, "--ignore") for each in request.ignore}
        named = list(dict.fromkeys(self._name(each, "--input") for each in request.input))
        if self.target.name in named or ignored & {*named, self.target.name}:
            raise RunnerError("a column can be only one of --target, --input and --ignore")
        if self.task == "chat":
            if named:
                raise RunnerError("a conversation holds its own prompts, so it takes no --input")
            return []
        candidates = [each for each in others if each.name not in {*ignored, self.group}]
        if self.task == "tag":
            return [self._words([by_name[name] for name in named] or candidates)]
        chosen = [by_name[name] for name in named] or self._usable(candidates)
        if not chosen:
            raise RunnerError(
                f"no column is left to predict {excerpt(self.target.name)} from",
                "name one with --input",
            )
        for column in chosen:
            if column.kind in ("other", "conversation") and not (
                self.task == "generate" and request.model
            ):
                raise RunnerError(
                    f"{excerpt(column.name)} holds nested values, which need a language model",
                    "give each number of a list, or each field, a column of its own",
                )
            if column.kind == "number" and column.strays and self.task != "generate":
                self._replace(column.name, dict.fromkeys(column.strays, ""))
                self.findings.append(
                    f"Among the numbers of {excerpt(column.name)}, {_listed(column.strays)} "
                    "counts as missing."
                )
        return chosen

    def _words(self, candidates: list[Column]) -> Column:
        """A tagger reads the words alone, since new text has no other columns."""
        aligned = [each for each in candidates if _are_aligned(each, self.target)]
        if self.request.input and len(candidates) > 1:
            raise RunnerError("a tagger reads one column, so give --input once")
        if not aligned:
            message = f"no column has a token for each tag of {excerpt(self.target.name)}"
            raise RunnerError(message, "check that each row has as many of both")
        # Of a treebank's columns, the first that is not a count holds the words.
        texts = (x for x in aligned if any(not word.isdecimal() for word in x.texts[0].split()))
        return next(texts, aligned[0])

    def _usable(self, candidates: list[Column]) -> list[Column]:
        """The columns that are worth reading. The findings say why each other one is not."""
        reasons: dict[str, list[str]] = {}
        for column in candidates:
            if reason := self._why_not(column, is_alone=len(candidates) == 1):
                reasons.setdefault(reason, []).append(column.name)
        for reason, names in reasons.items():
            self.findings.append(
                f"Not read, {reason}: {_listed(names)}. --input names the columns to read."
            )
        left_out = {name for names in reasons.values() for name in names}
        return [column for column in candidates if column.name not in left_out]

    def _why_not(self, column: Column, is_alone: bool) -> str | None:
        if len(set(column.texts)) == 1:
            return "having one value only"
        if is_alone:
            return None
        if column.kind == "other" or (column.kind == "conversation" and self.task != "generate"):
            return "holding nested values"
        if column.are_dates and column.kind == "text" and self.task != "generate":
            return "holding dates that are not written as 2020-12-31"
        if column.is_id:
            return "being an id"
        values = len(set(self.target.texts))
        is_renamed = (
            len(set(zip(column.texts, self.target.texts, strict=True)))
            == values
            == len(set(column.texts))
        )
        if column.texts == self.target.texts or (
            is_renamed and values <= self.rows / 5 and self.task == "classify"
        ):
            return "being the target under another name"
        return None

    def _overview(self) -> Iterator[str]:
        yield f"{self.request.file} has {self.rows:,} examples."
        name, labels = excerpt(self.target.name), self.labels
        yield {
            "classify": f"The task is to classify: {name} has {len(labels):,} classes.",
            "multilabel": f"The task is to choose any of the {len(labels):,} labels of {name}.",
            "regress": f"The task is to predict the number in {name}.",
            "tag": f"The task is to give each token one of the {len(labels):,} tags of {name}.",
            "generate": f"The task is to write the text in {name}.",
            "chat": f"The task is to write the assistant's turns of {name}.",
        }[self.task]
        if self.task in ("tag", "generate"):
            yield f"It reads {_listed([each.name for each in self.inputs])}."
            return
        kinds: dict[Kind, str] = {"text": "text", "number": "numbers", "category": "categories"}
        for kind, words in kinds.items():
            if columns := self.of_kind(kind):
                yield f"It reads as {words}: {_listed([each.name for each in columns])}."


def _are_lists(cells: list[Any]) -> bool:
    filled = [cell for cell in cells if not is_missing(cell)]
    return bool(filled) and all(written_list(cell) is not None for cell in filled)


def _are_aligned(words: Column, tags: Column) -> bool:
    """Whether nearly each row has as many tokens as tags. The check finds the odd ones."""
    pairs = zip(words.cells, tags.cells, strict=True)
    same = (len(as_tokens(one) or ()) == len(as_tokens(other) or ()) for one, other in pairs)
    return words.kind != "other" and fmean(same) > 0.98


def _separator(column: Column) -> str | None:
    """What separates several labels in a cell, if the cells are combinations of a few."""
    if column.has_lists or column.strays is not None:
        return None
    for separator in _SEPARATORS:
        lists = [[x.strip() for x in text.split(separator)] for text in column.counts]
        labels = Counter(label for each in lists for label in each)
        # "Paris, France" and "Lyon, France" are classes: their parts never stand alone.
        alone = {each[0] for each in lists if len(each) == 1}
        combined = {label for each in lists if len(each) > 1 for label in each}
        if (
            alone & combined
            and len(labels) < 0.9 * len(lists) + 1
            and len(labels) < len(column.cells) / 5
        ):
            return separator
    return None


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
    return ", ".join(map(excerpt, names[:20])) + more


def _with_flags(diagnostic: Diagnostic) -> Diagnostic:
    """A reader's hint names its arguments, which this command has as flags."""
    hint = diagnostic.hint and re.sub(
        r'\b(decimal|delimiter|field)=("[^"]*")', r"--\1 \2", diagnostic.hint
    )
    return replace(
        diagnostic,
        hint=hint and hint.replace("give its reader the right `encoding`", "pass --encoding"),
    )
