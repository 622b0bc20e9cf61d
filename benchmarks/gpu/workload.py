"""Made-up sentence pairs, as batches, and the arithmetic that Transformer-base spends on them."""

from pathlib import Path

import numpy as np

from runner import Experiment
from runner.dataset import BatchingScheme
from runner.feeding import Corpus, TrainingFeed
from runner.vocabulary import PAD

INI = Path(__file__).with_name("base.ini")
WIDTH, HEADS, HIDDEN, DEPTH = 512, 8, 2048, 6
VOCABULARY = 32_768
_PAIRS = 50_000


def write_data(folder):
    """Lengths are log-normal around 28 tokens, and a target's is near its source's."""
    random = np.random.default_rng(0)
    source = random.lognormal(3.2, 0.5, _PAIRS)
    words = np.array([f"w{number}" for number in range(VOCABULARY - 4)])
    zipf = 1 / np.arange(1, len(words) + 1)
    for name, lengths in ("source", source), ("target", source * random.normal(1, 0.12, _PAIRS)):
        ends = lengths.clip(3, 100).astype(int).cumsum()
        tokens = random.choice(words, ends[-1], p=zipf / zipf.sum())
        tokens[random.choice(len(tokens), len(words), replace=False)] = words
        lines = (" ".join(line) + "\n" for line in np.split(tokens, ends[:-1]))
        (folder / f"{name}.txt").write_text("".join(lines))


def one_epoch(folder):
    """The padded sources and targets, batched as `runner train` does it."""
    experiment = Experiment(INI, True, variables={"data": str(folder)}, quiet=True)
    fields = *experiment.section("source").fields, experiment.section("decoder").targets
    scheme = BatchingScheme(batch_tokens=experiment.model.batch_tokens)
    feed = TrainingFeed(Corpus(experiment.section("train"), fields), scheme, seed=0)
    batches = (feed.next() for _ in range(feed.batches_per_epoch))
    return [tuple(batch[field] for field in fields) for batch in batches]


def tokens_and_operations(batches):
    """Real target tokens, and the FLOPs of their products, forward and backward, padding aside."""
    tokens = products = 0
    for batch in batches:
        source, target = ((each != PAD).sum(dim=1) for each in batch)
        encoder = source * (4 * WIDTH + 2 * HIDDEN + 2 * source)
        decoder = target * (6 * WIDTH + 2 * HIDDEN + target + 2 * source) + 2 * source * WIDTH
        products += int((DEPTH * (encoder + decoder) + target * VOCABULARY).sum()) * WIDTH
        tokens += int(target.sum())
    return tokens, 6 * products
