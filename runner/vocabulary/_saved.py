"""Vocabularies as a run folder keeps them."""

import json

from runner.arguments import InputFile
from runner.errors import SettingError
from runner.readers import read_text
from runner.vocabulary._lists import read_json
from runner.vocabulary._subwords import Subwords
from runner.vocabulary._vocabulary import (
    FORMAT_VERSION,
    Characters,
    FirstTokenLabels,
    Labels,
    Vocabulary,
)

_KINDS = {
    kind.saved_kind: kind for kind in (Vocabulary, Characters, Subwords, Labels, FirstTokenLabels)
}


def load(path: InputFile) -> Vocabulary:
    """The vocabulary that `Vocabulary.save` wrote, of whichever kind.

    Args:
        path: The JSON file, such as one in a run folder.
    """
    hint = "this reads the vocabularies of a run folder; vocabulary.from_wordlist reads a word list"
    document = read_json(path, hint)
    if not isinstance(document, dict) or not isinstance(document.get("kind"), str):
        raise SettingError(f"{path} is not a saved vocabulary", "path", hint=hint)
    if document.get("format") not in range(1, FORMAT_VERSION + 1):
        raise SettingError(
            f"{path} has format {document.get('format')!r}, "
            f"and this version of runner reads formats up to {FORMAT_VERSION}",
            "path",
            hint="use the version of runner that wrote it, or a later one",
        )
    try:
        return _KINDS[document["kind"]].restore(document)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise SettingError(f"the saved vocabulary {path} is damaged", "path") from error


def load_earlier_labels(path: str, closed: bool) -> Vocabulary | None:
    """The labels of a run that began in format 1. None for those of any later run."""
    saved = load(path)
    if isinstance(saved, FirstTokenLabels):
        return saved
    document = json.loads(read_text(path))
    if document["format"] == 1 and type(saved) is Vocabulary:
        return FirstTokenLabels.restore(document | {"closed": closed})
    return None
