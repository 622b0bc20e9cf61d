"""What labels need of an experiment: references to score against, and a saved run's classes."""

from typing import Any

from runner._run_folder import RunFolder
from runner.config.document import Document, Section
from runner.config.values import ObjectRef
from runner.decoders import Classifier, SequenceLabeler
from runner.runners import Runner
from runner.vocabulary import Vocabulary, load
from runner.vocabulary._labels import whole_label
from runner.vocabulary._saved import load_earlier_labels
from runner.vocabulary._texts import IGNORED, as_tokens

_Pairs = tuple[list[Any], list[Any]]


def as_trained_on(runner: Runner, outputs: list[Any], references: list[Any]) -> _Pairs:
    """Outputs and references as training sees labels: classes are whole, and -100 is left out."""
    decoder = runner.decoder
    if not isinstance(decoder, Classifier | SequenceLabeler) or runner.fetch is not decoder.decoded:
        return outputs, references
    predicted, wanted = (
        [tokens for tokens in map(as_tokens, side) if tokens is not None]
        for side in (outputs, references)
    )
    if not len(predicted) == len(wanted) == len(outputs):
        return outputs, references  # They are not all text, as after some postprocessors.
    if isinstance(decoder, Classifier):
        predicted, wanted = ([[whole_label(each)] for each in side] for side in (predicted, wanted))
        if any(" " in label for (label,) in [*predicted, *wanted]):
            outputs, references = predicted, wanted
    if not any(IGNORED in labels for labels in wanted):
        return outputs, references
    kept = [_without_ignored(*pair) for pair in zip(predicted, wanted, strict=True)]
    kept = [(output, reference) for output, reference in kept if output or reference]
    return [output for output, _ in kept], [reference for _, reference in kept]


def _without_ignored(output: list[str], reference: list[str]) -> _Pairs:
    ignored = {place for place, label in enumerate(reference) if label == IGNORED}
    return (
        [label for place, label in enumerate(output) if place not in ignored],
        [label for label in reference if label != IGNORED],
    )


def earlier_labels(document: Document, folder: RunFolder) -> dict[str, Vocabulary]:
    """The run's labels and word lists, by section, that its data would not give again."""
    of_classifiers = {
        entry.value.name
        for section in document.sections.values()
        if _class_name(section) == "Classifier" and (entry := section.entry("vocabulary"))
        if isinstance(entry.value, ObjectRef)
    }
    found = {}
    for name, path in folder.manifest["vocabularies"].items():
        section = document.sections.get(name)
        if section is None or any(entry.from_override for entry in section.entries.values()):
            continue
        closed = _class_name(section) == "labels"
        if closed or name in of_classifiers:
            found[name] = load_earlier_labels(str(folder / path), closed)
        if found.get(name) is None and _may_have_lost_a_word(section):
            found[name] = load(str(folder / path))
    return {name: labels for name, labels in found.items() if labels is not None}


def _may_have_lost_a_word(section: Section) -> bool:
    """Runs of format 1 took the first line of a plain word list for a header, without asking."""
    counts = section.entry("contains_frequencies")
    is_plain_list = _class_name(section) == "from_wordlist" and counts and not counts.value
    return bool(is_plain_list) and section.entry("contains_header") is None


def _class_name(section: Section) -> str:
    entry = section.entry("class")
    return str(getattr(entry and entry.value, "name", "")).rpartition(".")[2]
