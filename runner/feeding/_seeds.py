"""Random numbers that depend only on the seed and on the place where they are used."""

import numpy as np

from runner._storage import digest


def generator(*place: int | str) -> np.random.Generator:
    return np.random.default_rng(int(digest(*place), 16))
