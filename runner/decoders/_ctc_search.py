"""The likeliest text of CTC's frames, summed over its alignments."""

import numpy as np

from runner.vocabulary import PAD


def prefix_beam_search(
    log_probs: np.ndarray, width: int, merge: bool, allows_empty: bool = True
) -> tuple[int, ...]:
    """The best ids for `log_probs` [time, classes], whose last class is the blank."""
    prefixes: list[tuple[int, ...]] = [()]
    # Each prefix's log-probability by paths that end in a blank, and in its last token.
    in_blank, in_token = np.zeros(1), np.full(1, -np.inf)
    for frame in log_probs:
        count = len(prefixes)
        last = np.array([prefix[-1] if prefix else PAD for prefix in prefixes])
        total = np.logaddexp(in_blank, in_token)
        grown = total[:, None] + frame[:-1]
        repeated = np.full(count, -np.inf)
        if merge:
            grown[np.arange(count), last] = in_blank + frame[last]
            repeated = in_token + frame[last]
        rows = {prefix: row for row, prefix in enumerate(prefixes)}
        for prefix, row in rows.items():
            if prefix and (parent := rows.get(prefix[:-1])) is not None:
                repeated[row] = np.logaddexp(repeated[row], grown[parent, last[row]])
                grown[parent, last[row]] = -np.inf

        in_blank = np.concatenate([total + frame[-1], np.full(grown.size, -np.inf)])
        in_token = np.concatenate([repeated, grown.ravel()])
        scores = np.logaddexp(in_blank, in_token)
        best = np.argpartition(-scores, min(width, len(scores)) - 1)[:width]
        best = best[scores[best] != -np.inf]
        in_blank, in_token = in_blank[best], in_token[best]
        parents, tokens = np.divmod(best - count, grown.shape[1])
        prefixes = [
            prefixes[index] if index < count else (*prefixes[parent], int(token))
            for index, parent, token in zip(best, parents, tokens, strict=True)
        ]
    scores = np.logaddexp(in_blank, in_token)
    if not allows_empty and () in prefixes:
        scores[prefixes.index(())] = -np.inf
    return prefixes[scores.argmax()]
