import random

import pytest

from runner.dataset import BatchingScheme, Dataset
from runner.feeding import Tokens
from runner.feeding._corpus import Corpus
from runner.vocabulary import Vocabulary

WORDS = list("abcdefgh")
SCHEMES = {
    "size": {"batch_size": 4},
    "tokens": {"batch_tokens": 24},
    "buckets": {"bucket_boundaries": [6, 3], "bucket_batch_sizes": [3, 5, 2]},
}


class Parallel:
    """Random pairs of sentences, some of them empty, and the fields of a translation model."""

    vocabulary = Vocabulary(WORDS)
    fields = (Tokens("source", vocabulary), Tokens("target", vocabulary, add_end=True))

    def __init__(self, size=53, seed=0, **options):
        draw = random.Random(seed)
        self.source, self.target = (
            [draw.choices(WORDS, k=draw.randrange(10)) for _ in range(size)] for _ in range(2)
        )
        self.pairs = list(zip(self.source, self.target, strict=True))
        self.dataset = Dataset("data", {"source": self.source, "target": self.target}, **options)
        self.corpus = Corpus(self.dataset, self.fields)

    @classmethod
    def read(cls, batch):
        """The batch's pairs, as words again."""
        sides = [
            [[WORDS[i - 4] for i in row if i >= 4] for row in batch[field].tolist()]
            for field in cls.fields
        ]
        return list(zip(*sides, strict=True))


@pytest.fixture
def parallel():
    return Parallel


@pytest.fixture(params=SCHEMES)
def scheme(request):
    return BatchingScheme(**SCHEMES[request.param])


@pytest.fixture(params=[None, 1, 10, 1000], ids="buffer={}".format)
def buffer_size(request):
    return request.param


@pytest.fixture
def epoch():
    def rest_of_epoch(feed):
        current, batches = feed.epoch, []
        while feed.epoch == current:
            batches.append(feed.next())
        return batches

    return rest_of_epoch
