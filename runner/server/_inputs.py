"""Which series a request may give, and the proof that none of them can name a file."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from runner.config._origins import is_built_in
from runner.dataset._recipes import Read
from runner.errors import RunnerError
from runner.experiment._inputs import root_series
from runner.experiment._trained import Trained
from runner.graph._walk import fields_of
from runner.readers import LineReader
from runner.readers._listed import ListedFiles
from runner.readers._records import RecordReader


class Inputs:
    """What the served model reads.

    Attributes:
        read: The series that its parts read.
        needed: The series that those are made from.
        known: Both, and the steps between them. A postprocessor may read any other too.
        from_files: Those whose reader takes a string for a path, or cannot read a line.
    """

    def __init__(self, trained: Trained, trust_code: bool) -> None:
        runners, self._recipes = trained.model.runners, trained.pipeline._recipes
        self.fields = fields_of(each.fetch for each in runners)
        self.read = list(dict.fromkeys(field.series for field in self.fields))
        self.needed = root_series(trained.pipeline, runners)
        if not self.needed:
            raise RunnerError("the model reads no series, so a request has nothing to give it")
        self.example = self.needed[0]
        postprocess = trained.model.main.postprocess or ()
        targets = fields_of(loss for each in runners for loss in each.losses.values())
        others = [*self._recipes, *(field.series for field in targets)]
        wanted = [*self.read, *(others if postprocess else ())]
        self.known = list(dict.fromkeys(name for each in wanted for name in self._chain(each)))
        recipes = {name: self._recipes.get(name, Read()) for name in self.known}
        readers = {name: each.reader for name, each in recipes.items() if isinstance(each, Read)}
        self.from_files = [name for name, reader in readers.items() if _opens_files(reader)]
        code = [*recipes.items(), *((field.series, type(field)) for field in self.fields)]
        for name, each in () if trust_code else [*code, *postprocess]:
            if (own := next(_foreign(each), None)) is not None:
                raise RunnerError(
                    f"series '{name}' goes through {own}, which might open a file that it names",
                    "if it opens none, say so with --trust-preprocessing",
                )

    def missing(self, given: list[str]) -> list[str]:
        """What must be given besides these."""

        def lacking(name: str) -> list[str]:
            sources = self._recipes.get(name, Read()).sources()
            if name in given:
                return []
            return [root for each in sources for root in lacking(each)] if sources else [name]

        return [name for each in self.read for name in lacking(each)]

    def _chain(self, name: str) -> Iterator[str]:
        for source in self._recipes.get(name, Read()).sources():
            yield from self._chain(source)
        yield name


def _opens_files(reader: Any) -> bool:
    """Ours that are not of these classes read whole binary files."""
    is_textual = isinstance(reader, LineReader | RecordReader) or any(_foreign(reader))
    return isinstance(reader, ListedFiles) or not is_textual


def _foreign(value: Any) -> Iterator[str]:
    """The names of the functions in `value` that are not ours, as in a pipeline of them."""
    if isinstance(value, list | tuple):
        for each in value:
            yield from _foreign(each)
    elif isinstance(value, partial):
        yield from _foreign([value.func, *value.args, *value.keywords.values()])
    elif is_built_in(module := getattr(value, "__module__", None)):
        if not isinstance(value, type):
            cells = [each.cell_contents for each in getattr(value, "__closure__", None) or ()]
            held = [*getattr(value, "__dict__", {}).values(), *cells]
            yield from _foreign([each for each in held if each is not value])
    elif callable(value) and getattr(value, "__objclass__", value) is not str:
        yield f"{module}.{getattr(value, '__name__', type(value).__name__)}"
