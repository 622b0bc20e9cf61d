"""The INI file for each kind of task, with settings that follow from the size of the data."""

import math
import re
import textwrap
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from runner.config import ClassSymbol, ObjectRef
from runner.config.diagnostics import printable
from runner.config.printing import format_document
from runner.errors import RunnerError
from runner.evaluators import are_entity_tags
from runner.starting._survey import Column, Survey

# More examples than this would make a validation slow, and its score hardly surer.
_MOST_HELD_OUT = 5000
_MOST_GENERATED = 200
_FEW_ROWS = 500
_VALIDATIONS = 20
_LONGEST_TEXT = 1000


def experiment_text(survey: Survey) -> str:
    """A commented INI file. Its comments repeat the survey's findings."""
    recipe = _Recipe(survey)
    if survey.task in ("generate", "chat") and survey.request.model:
        _language_model(recipe)
    elif survey.task == "generate":
        _generator(recipe)
    elif survey.task == "tag":
        _tagger(recipe)
    else:
        _predictor(recipe)
    if survey.rows < _FEW_ROWS and not survey.request.ordered:
        survey.findings.append(
            "So few rows validate and test that their scores are rough; `runner sweep --folds 5` "
            "gives surer ones."
        )
    return recipe.text()


def _ref(name: str) -> Any:
    return ObjectRef.parse(f"<{name}>")


@dataclass
class _Recipe:
    """The sections that every task has, and those that a task's function adds to them."""

    survey: Survey
    main: dict[str, Any] = field(default_factory=dict)
    derived: dict[str, Any] = field(default_factory=dict)
    sections: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)

    @property
    def target(self) -> str:
        return self.survey.target.name

    @property
    def held_out(self) -> float:
        """The size of the validation set, and of the test set: a share, or a number."""
        most = _MOST_GENERATED if self.survey.task in ("generate", "chat") else _MOST_HELD_OUT
        most *= 1 if self.survey.request.model or self.survey.task != "generate" else 5
        return 0.1 if self.survey.rows <= 10 * most else most

    @property
    def examples(self) -> int:
        """About how many examples train."""
        held = self.held_out
        return round(self.survey.rows - 2 * (held if held >= 1 else held * self.survey.rows))

    def add(self, name: str, kind: str, comment: str = "", /, **arguments: Any) -> Any:
        self.sections[name] = comment, {"class": ClassSymbol(kind), **arguments}
        return _ref(name)

    def vocabulary(
        self, name: str, kind: str, series: list[str], comment: str = "", **more: Any
    ) -> Any:
        learnt = {"datasets": [_ref("data.train")], "series_ids": series}
        return self.add(name, f"vocabulary.{kind}", comment, **learnt, **more)

    def derive(self, name: str, entry: Any) -> str:
        """Add a series to the file's, under a name that no column has."""
        while name in self.survey.names:
            name += "_"
        self.derived[name] = entry
        return name

    def evaluate(self, *names: str, series: str | None = None) -> None:
        """The last score chooses the best weights."""
        compared = (self.target,) if series is None else (series, self.target)
        entries = [(*compared, ClassSymbol(f"evaluators.{name}")) for name in names]
        self.main.setdefault("evaluation", []).extend(entries)

    def train(
        self,
        decoder: Any,
        batch_size: int,
        epochs: float,
        rate: float,
        fewest_steps: int = 0,
        weight_decay: float = 0.01,
        validations: int = _VALIDATIONS,
        **options: Any,
    ) -> None:
        steps_an_epoch = math.ceil(self.examples / batch_size)
        epochs = math.ceil(max(epochs, fewest_steps / steps_an_epoch))
        steps = epochs * steps_an_epoch
        period = min(steps, max(10, _round(steps / validations)))
        self.main |= {
            "batch_size": batch_size,
            "epochs": epochs,
            "validation_period": period,
            "patience": max(2, validations // 2),
            "logging_period": max(1, period // (_VALIDATIONS // validations)),
        }
        parts = {"optimizer": _ref("optimizer"), "schedule": _ref("schedule")}
        self.add("trainer", "trainers.CrossEntropyTrainer", decoders=[decoder], **parts, **options)
        self.add("optimizer", "torch.optim.AdamW", lr=rate, weight_decay=weight_decay)
        comment = "The rate falls to 0 by the last epoch."
        self.add(
            "schedule", "schedules.LinearDecay", comment, warmup_steps=min(400, _round(steps / 20))
        )

    def text(self) -> str:
        survey = self.survey
        stem = re.sub(r"[^\w.-]+", "-", Path(survey.request.file).name.removesuffix(".gz"))
        has_text = survey.task in ("tag", "generate") or bool(survey.of_kind("text"))
        shown = [*(each.name for each in survey.inputs), self.target]
        previews = {"val_preview_input_series": shown, "val_preview_output_series": [self.target]}
        main = {
            "output": f"runs/{Path(stem).stem.strip('.') or 'model'}",
            "train_dataset": _ref("data.train"),
            "val_dataset": _ref("data.validation"),
            "test_datasets": [_ref("data.test")],
            "trainer": _ref("trainer"),
            **self.main,
            "val_preview_num_examples": 2 if has_text else 0,
            **(previews if has_text else {}),
        }
        derived = {"derived": self.derived} if self.derived else {}
        file = {"class": ClassSymbol("dataset.from_file"), "path": survey.request.file}
        sections = {
            "main": (
                "The last score of `evaluation` chooses the best weights, which the test set then "
                "scores. Training stops early after `patience` validations without a new best.",
                main,
            ),
            "file": ("Each column is a series.", file | survey.reading | derived),
            "data": (
                "Examples stay on one side if they are equal but for the columns in `ignore`.",
                self._split(),
            ),
            **self.sections,
        }
        paragraphs = ["".join(map(_comment, survey.findings))]
        for name, (comment, values) in sections.items():
            paragraphs.append(_comment(comment) + format_document({name: values}))
        return "\n".join(paragraphs)

    def _split(self) -> dict[str, Any]:
        survey = self.survey
        inputs = [each.name for each in _telling(survey)] or [self.target]
        distinct = len(set(zip(*(each.texts for each in survey.inputs), strict=True)))
        # A few columns of few values repeat by nature, and new rows will repeat them too.
        is_natural = survey.inputs and not survey.of_kind("text") and distinct < survey.rows / 2
        split = {
            "class": ClassSymbol("dataset.split"),
            "dataset": _ref("file"),
            "validation": self.held_out,
            "test": self.held_out,
        }
        if is_natural:
            split["keep_equal_together"] = False
        else:
            split["ignore"] = [name for name in survey.names if name not in inputs]
        if survey.request.ordered:
            split["ordered"] = True
        elif survey.task == "classify":
            split["stratify"] = self.target
        return split | ({"group": survey.group} if survey.group else {})


def _telling(survey: Survey) -> list[Column]:
    """The inputs that make two rows one example.

    A model can learn a sentence by heart, whatever time or score stands beside it. But a text that
    many rows share, such as an empty one or an instruction, says too little.
    """
    texts = survey.of_kind("text")
    if survey.task != "generate" and any(each.has_sentences for each in texts):
        repeats = Counter(zip(*(each.texts for each in texts), strict=True))
        if max(repeats.values()) <= survey.rows / 50:
            return texts
    return survey.inputs


def _comment(text: str) -> str:
    return "".join(f"; {line}\n" for line in textwrap.wrap(printable(text), 98))


def _round(number: float) -> int:
    """To two digits, as a person would write it."""
    return int(float(f"{max(number, 1):.2g}"))


def _has_scores(recipe: _Recipe) -> bool:
    if find_spec("sklearn") is None:
        recipe.survey.findings.append("With runner's `scores` extra, more scores would be listed.")
        return False
    return True


# Classes and numbers


def _predictor(recipe: _Recipe) -> None:
    survey, model = recipe.survey, recipe.survey.request.model
    texts = survey.of_kind("text")
    if model and not texts:
        raise RunnerError("--model reads text, and no input column holds any", "leave it out")
    encoders = _pretrained_encoders(recipe, texts) if model else _bags(recipe, texts)
    has_table = len(texts) < len(survey.inputs)
    encoders += [_table(recipe)] if has_table else []
    hidden = {"layers": [512], "dropout": 0.5}
    if has_table:
        width = 256 if recipe.examples > 2000 else 128
        hidden = {
            "layers": [width] * (3 if survey.task == "regress" else 2),
            "dropout": 0.1 if survey.task == "regress" else 0.2,
        }
    elif model:
        hidden = {}
    elif survey.task == "regress":
        hidden["dropout"] = 0.1
    head = {"encoders": encoders, "data_id": recipe.target, **hidden}
    decoder = _regressor(recipe, head) if survey.task == "regress" else _classifier(recipe, head)
    if model:
        _tune(recipe, decoder, [each.name for each in encoders if each.name != "table"])
    elif texts:
        batch_size = 64 if recipe.examples > 4000 else 32
        recipe.train(decoder, batch_size, _epochs(recipe, 12), 3e-3, 600, weight_decay=0.1)
    else:
        batch_size = int(np.clip(2 ** round(math.log2(recipe.examples / 64)), 32, 512))
        epochs = _epochs(recipe, 60 if survey.task == "regress" else 15)
        recipe.train(decoder, batch_size, epochs, 2e-3, 1000)


def _epochs(recipe: _Recipe, usual: int) -> float:
    """Beyond some tens of thousands of examples, fewer passes are enough."""
    return max(2, usual * min(1, 30_000 / recipe.examples) ** 0.5)


def _tune(recipe: _Recipe, decoder: Any, encoders: list[str]) -> None:
    # The new layers learn quickly, and the pretrained ones must move slowly.
    rates = [(name, 5e-5) for name in encoders]
    epochs = _epochs(recipe, 3)
    recipe.train(
        decoder, 32, epochs, 5e-3, 150, validations=6, learning_rates=rates, max_grad_norm=1.0
    )


def _table(recipe: _Recipe) -> Any:
    survey = recipe.survey
    kinds = {"numeric": survey.of_kind("number"), "categorical": survey.of_kind("category")}
    listed = {key: [each.name for each in columns] for key, columns in kinds.items() if columns}
    count = sum(map(len, listed.values()))
    # A bin needs enough examples to learn its vector from.
    bins = int(np.clip(recipe.examples // 200, 4, 16 if count > 100 else 64))
    columns = recipe.add(
        "columns",
        "vocabulary.columns",
        "The scales and categories are learned from the training data alone.",
        datasets=[_ref("data.train")],
        **listed,
        **({"bins": bins} if "numeric" in listed else {}),
    )
    size = int(np.clip(512 // count, 2, 16))
    return recipe.add("table", "encoders.TableEncoder", vocabulary=columns, embedding_size=size)


def _subword_count(columns: list[Column], most: int, folds_case: bool) -> int:
    """A size that SentencePiece can reach on any part of the text that training may get."""
    texts = (unicodedata.normalize("NFKC", text) for each in columns for text in each.counts)
    words = {word for text in texts for word in (text.casefold() if folds_case else text).split()}
    characters = {character for word in words for character in word}
    return len(characters) + 5 + min(most, int(0.4 * len(words)))


def _bags(recipe: _Recipe, texts: list[Column]) -> list[Any]:
    if not texts:
        return []
    subwords = recipe.vocabulary(
        "subwords",
        "sentencepiece",
        [each.name for each in texts],
        "Pieces of words, in lower case.",
        size=_subword_count(texts, 16_000, folds_case=True),
        normalization="nmt_nfkc_cf",
    )
    encoders = []
    for number, column in enumerate(texts, 1):
        longest = max(map(len, column.counts))
        encoders.append(
            recipe.add(
                f"text{number if len(texts) > 1 else ''}",
                "encoders.BagEncoder",
                "It ignores word order. `runner init --model` tunes a pretrained model instead."
                * (number == 1),
                vocabulary=subwords,
                data_id=column.name,
                embedding_size=512 if column.words < 30 else 128,
                **({"max_length": _LONGEST_TEXT} if longest > 4 * _LONGEST_TEXT else {}),
            )
        )
    return encoders


def _pretrained_encoders(recipe: _Recipe, texts: list[Column]) -> list[Any]:
    from runner.pretrained import load_config, load_tokenizer

    model = str(recipe.survey.request.model)
    positions = getattr(load_config(model), "max_position_embeddings", None) or 512
    # Some models count two positions that they cannot use.
    limit = min(512, load_tokenizer(model).model_max_length, positions - 2 * (positions != 512))
    series = {"data_id": texts[0].name}
    if len(texts) == 2:
        series["pair_id"] = texts[1].name
    elif len(texts) > 2:
        series["data_id"] = _joined(recipe, texts)
    return [
        recipe.add("encoder", "encoders.PretrainedEncoder", model=model, **series, max_length=limit)
    ]


def _classifier(recipe: _Recipe, head: dict[str, Any]) -> Any:
    survey = recipe.survey
    is_multi, counts = survey.task == "multilabel", survey.labels
    labels = recipe.vocabulary("labels", "labels", [recipe.target])
    is_skewed = not is_multi and max(counts.values()) > 0.9 * survey.rows
    comment = 'One class is most of the data; class_weights="balanced" would favour the others.'
    decoder = recipe.add(
        "classifier",
        "decoders.Classifier",
        comment * is_skewed,
        **head,
        vocabulary=labels,
        **({"multi_label": True} if is_multi else {}),
    )
    runners = [
        recipe.add("runner", "runners.GreedyRunner", decoder=decoder, output_series=recipe.target)
    ]
    recipe.main["runners"] = runners
    if not _has_scores(recipe):
        recipe.evaluate("Accuracy")
        return decoder
    if len(counts) == 2 and not is_multi:
        series = f"{recipe.target} probabilities"
        runners.append(
            recipe.add(
                "probabilities", "runners.ProbabilityRunner", decoder=decoder, output_series=series
            )
        )
        recipe.evaluate("AUROC", series=series)
    if is_multi:
        recipe.evaluate("Accuracy", "MacroF1", "MicroF1")
    else:
        # Where one class is nearly all, accuracy would keep a model that never predicts another.
        recipe.evaluate(*(["Accuracy", "MacroF1"] if is_skewed else ["MacroF1", "Accuracy"]))
    return decoder


def _regressor(recipe: _Recipe, head: dict[str, Any]) -> Any:
    comment = "It standardizes its targets, and predicts in their own unit."
    decoder = recipe.add("regressor", "decoders.SequenceRegressor", comment, **head)
    runner = recipe.add(
        "runner", "runners.RegressionRunner", decoder=decoder, output_series=recipe.target
    )
    recipe.main["runners"] = [runner]
    recipe.evaluate(*(["R2", "MAE", "RMSE"] if _has_scores(recipe) else ["MSE"]))
    return decoder


# Tags


def _tagger(recipe: _Recipe) -> None:
    survey = recipe.survey
    (words,) = survey.inputs
    if survey.request.model:
        (encoder,) = _pretrained_encoders(recipe, [words])
    else:
        sizes = {"lowercase": 64, "word_prefixes": 32, "word_suffixes": 48, "word_shapes": 32}
        series = [
            recipe.derive(name, (ClassSymbol(f"processors.{name}"), words.name)) for name in sizes
        ]
        encoder = recipe.add(
            "encoder",
            "encoders.FactoredEncoder",
            "Prefixes, suffixes and shapes tell it about words that it has never seen.",
            data_ids=series,
            vocabularies=list(map(_ref, sizes)),
            embedding_sizes=list(sizes.values()),
            rnn_size=96,
            rnn_cell="LSTM",
            dropout=0.4,
        )
        for name, each in zip(sizes, series, strict=True):
            recipe.vocabulary(name, "from_dataset", [each])
    tags = recipe.vocabulary("tags", "labels", [recipe.target])
    decoder = recipe.add(
        "tagger",
        "decoders.SequenceLabeler",
        encoders=[encoder],
        vocabulary=tags,
        data_id=recipe.target,
    )
    runner = recipe.add(
        "runner", "runners.LabelRunner", decoder=decoder, output_series=recipe.target
    )
    recipe.main["runners"] = [runner]
    recipe.evaluate("Accuracy", *["BIOF1Score"] * are_entity_tags(survey.labels))
    if survey.request.model:
        _tune(recipe, decoder, ["encoder"])
    else:
        tokens = recipe.examples * words.words
        epochs = np.clip(20 * (50_000 / tokens) ** 0.5, 3, 20)
        recipe.train(decoder, 16 if tokens < 100_000 else 32, epochs, 6e-3, 400)


# Text


def _joined(recipe: _Recipe, columns: list[Column]) -> str:
    """The series that holds the text of these columns: one of them, or a template of them all."""
    if len(columns) == 1:
        return columns[0].name
    if odd := [each.name for each in columns if set(each.name) & set("{}")]:
        raise RunnerError(
            f"a template cannot name the column {odd[0]!r}", "rename it, or --ignore it"
        )
    paragraphs = [
        f"{each.name.replace('$', '$$')}: "
        + (
            f"${each.name}"
            if each.name.isidentifier() and each.name.isascii()
            else f"${{{each.name}}}"
        )
        for each in columns
    ]
    comment = "A paragraph is left out where its column is empty."
    return recipe.derive(
        "prompt", recipe.add("template", "processors.Template", comment, text=paragraphs)
    )


def _text_scores(recipe: _Recipe) -> None:
    target = recipe.survey.target
    if target.words >= 4 and fmean(map(len, target.texts)) > 3 * target.words:
        recipe.evaluate("DetokenizedBLEU", "CorpusChrF")
    else:
        recipe.evaluate("AccuracySeqLevel", "EditDistance")


def _generator(recipe: _Recipe) -> None:
    survey = recipe.survey
    source, columns = _joined(recipe, survey.inputs), [*survey.inputs, survey.target]
    series = [source, recipe.target]
    # Single words and codes are best spelt out.
    spells = all(fmean(map(len, each.texts)) < 25 for each in columns) and len(columns) == 2
    if spells:
        pieces = recipe.vocabulary("characters", "characters", series)
    else:
        size = _subword_count(columns, int(np.clip(recipe.examples // 5, 500, 16_000)), False)
        pieces = recipe.vocabulary(
            "subwords", "sentencepiece", series, size=size + 10 * (len(columns) > 2)
        )
    is_large = recipe.examples > 10_000 and not spells
    width, depth = (256, 3) if is_large else (128, 2)
    layers = {
        "depth": depth,
        "ff_hidden_size": 2 * width if is_large else 3 * width,
        "dropout": 0.1,
    }
    embedded = recipe.add(
        "source",
        "encoders.EmbeddedSequence",
        "A Transformer from scratch. With few examples, `runner init --model` does far better.",
        vocabulary=pieces,
        data_id=source,
        embedding_size=width,
        scale_embeddings_by_depth=True,
        add_end_symbol=True,
        max_length=_LONGEST_TEXT,
    )
    encoder = recipe.add(
        "encoder", "encoders.TransformerEncoder", input_sequence=embedded, n_heads=4, **layers
    )
    longest = max(map(len, survey.target.texts))
    decoder = recipe.add(
        "decoder",
        "decoders.TransformerDecoder",
        encoders=[encoder],
        vocabulary=pieces,
        data_id=recipe.target,
        embeddings_source=embedded,
        n_heads_self=4,
        n_heads_enc=4,
        **layers,
        label_smoothing=0.1,
        max_output_len=min(_LONGEST_TEXT, longest + 10 if spells else longest // 2 + 20),
    )
    beam = recipe.add("beam", "decoders.BeamSearchDecoder", parent_decoder=decoder, beam_size=4)
    runner = recipe.add(
        "runner", "runners.BeamSearchRunner", decoder=beam, output_series=recipe.target
    )
    recipe.main["runners"] = [runner]
    _text_scores(recipe)
    batch_size = int(np.clip(2 ** round(math.log2(recipe.examples / 200)), 32, 128))
    recipe.train(
        decoder, batch_size, _epochs(recipe, 10), 2e-3, 2000, 0.1, validations=10, max_grad_norm=1.0
    )


def _language_model(recipe: _Recipe) -> None:
    survey = recipe.survey
    prompt = {"prompt_id": _joined(recipe, survey.inputs)} if survey.inputs else {}
    comment = (
        "Only this small adapter is trained. To tune all weights, leave it out and set lr=1e-5."
    )
    lora = recipe.add(
        "lora", "peft.LoraConfig", comment, r=16, lora_alpha=32, target_modules="all-linear"
    )
    # A token is at least a byte, so the limit cuts no answer, and yet ends one that never stops.
    longest = max(len(text.encode()) for text in survey.target.texts) + 8
    limit = {"max_output_len": longest} if survey.inputs and longest < 512 else {}
    decoder = recipe.add(
        "model",
        "decoders.PretrainedDecoder",
        model=survey.request.model,
        **prompt,
        data_id=recipe.target,
        adapter=lora,
        **limit,
    )
    runner = recipe.add(
        "runner", "runners.GreedyRunner", decoder=decoder, output_series=recipe.target
    )
    recipe.main["runners"] = [runner]
    # An open reply has no single right text, so the validation loss judges conversations.
    if survey.inputs:
        _text_scores(recipe)
    epochs = 1 if recipe.examples > 2000 else 2
    recipe.train(
        decoder, 16 if survey.inputs else 4, epochs, 5e-4, 30, validations=4, max_grad_norm=1.0
    )
