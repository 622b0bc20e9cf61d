"""Connectionist temporal classification: text from frames that it is not aligned with."""

import numpy as np
import torch
from torch import Tensor, nn

from runner.arguments import PositiveInt
from runner.decoders._base import TextDecoder
from runner.decoders._classifier import (
    IMPOSSIBLE,
    ensemble_logits,
    is_symbol,
    only_labels,
    without_symbols,
)
from runner.errors import Setting
from runner.feeding import Tokens
from runner.graph import Fetch, Loss, SequencePart, States
from runner.nn import dense, lengths_of, shift_right
from runner.vocabulary import Vocabulary


class CTCDecoder(TextDecoder):
    """Gives each of the encoder's states a token or a blank.

    Its cost is the negative log-probability of a whole reference, averaged over the examples.
    A reference that is too long for its input adds nothing.

    Args:
        encoder: What it reads.
        vocabulary: The tokens. The blank is one more class, after them.
        data_id: The series of references.
        max_length: Longer references are cut.
        merge_repeated_targets: Collapse each run of equal tokens in the references.
        merge_repeated_outputs: Read a run of states with the same token as one token.
        beam_width: How many prefixes the search keeps; 1 takes each state's likeliest class.

    Attributes:
        frames: Gives the log-probabilities [batch, time, classes] as `States`.
    """

    kind_description = "a CTC decoder"

    def __init__(
        self,
        encoder: SequencePart,
        vocabulary: Vocabulary,
        data_id: str,
        max_length: PositiveInt | None = None,
        merge_repeated_targets: bool = False,
        merge_repeated_outputs: bool = True,
        beam_width: PositiveInt = 1,
    ) -> None:
        super().__init__(sequence=encoder)
        self.encoder, self.pad_id = encoder, vocabulary.special.pad
        self.vocabulary, self.data_id, self.max_length = vocabulary, data_id, max_length
        self.merge_repeated_targets = merge_repeated_targets
        self.merge_repeated_outputs = merge_repeated_outputs
        self.beam_width, self.blank = beam_width, len(vocabulary)
        self.size, self.size_source = self.blank + 1, Setting(self, "vocabulary")
        self.output = dense(encoder.size, self.size)

        self.targets = Tokens(data_id, vocabulary, max_length)
        self.cost = Fetch(self._cost, frames=self, targets=self.targets)
        self.train_loss = self.runtime_loss = self.cost
        self.frames = Fetch.across_models(_ensemble, frames=self)
        self.decoded = Fetch.across_models(self._decoded, frames=self.frames)

    def forward(self, sequence: States) -> States:
        logits = without_symbols(self.output(sequence.values).float(), self.vocabulary.special)
        log_probs = logits.log_softmax(dim=2)
        return States(log_probs * sequence.mask[..., None], sequence.mask)

    def _cost(self, frames: States, targets: Tensor) -> Loss:
        targets = self._left_aligned(targets, ~is_symbol(targets, self.vocabulary.special))
        if self.merge_repeated_targets:
            targets = self._left_aligned(targets, targets != shift_right(targets, self.pad_id))
        lengths = lengths_of(frames.mask), lengths_of(targets != self.pad_id)
        if self.merge_repeated_outputs:
            by_time = frames.values.transpose(0, 1)
            total = nn.functional.ctc_loss(
                by_time, targets, *lengths, self.blank, reduction="sum", zero_infinity=True
            )
        else:
            total = _unmerged_loss(frames.values, targets, *lengths)
        return Loss(total, len(targets))

    def _decoded(self, frames: list[States]) -> Tensor:
        log_probs, mask = only_labels(frames[0].values, self.targets), frames[0].mask
        merge = self.merge_repeated_outputs
        if self.beam_width == 1:
            best = log_probs.argmax(dim=2)
            kept = mask & (best != self.blank)
            if merge:
                kept &= best != shift_right(best, self.pad_id)
            return self._left_aligned(best, kept)
        examples = zip(log_probs.numpy(force=True), mask.numpy(force=True), strict=True)
        found = (
            prefix_beam_search(rows[real], self.beam_width, merge, self.allows_empty)
            for rows, real in examples
        )
        padded = [[*ids, *[self.pad_id] * (mask.shape[1] - len(ids))] for ids in found]
        return torch.tensor(padded, device=mask.device)

    def _left_aligned(self, ids: Tensor, kept: Tensor) -> Tensor:
        """Move the kept ids to the front of each row, and pad the rest."""
        order = kept.byte().argsort(dim=1, descending=True, stable=True)
        return ids.masked_fill(~kept, self.pad_id).gather(1, order)


def _ensemble(frames: list[States]) -> States:
    mask = frames[0].mask
    return States(ensemble_logits([each.values for each in frames]) * mask[..., None], mask)


def _unmerged_loss(log_probs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
    """The CTC loss when repeated tokens are not merged, which torch does not offer."""
    writes = log_probs.gather(2, targets[:, None].expand(-1, log_probs.shape[1], -1))
    # The log-probability of having written each number of the reference's tokens.
    written = nn.functional.pad(torch.full_like(writes[:, 0], IMPOSSIBLE), (1, 0))
    steps = zip(writes.unbind(1), log_probs[..., -1:].unbind(1), strict=True)
    for time, (write, blank) in enumerate(steps):
        advanced = nn.functional.pad(written[:, :-1] + write, (1, 0), value=IMPOSSIBLE)
        following = torch.logaddexp(written + blank, advanced)
        written = torch.where((time < frames)[:, None], following, written)
    return -(written.gather(1, lengths[:, None])[:, 0] * (lengths <= frames)).sum()


def prefix_beam_search(
    log_probs: np.ndarray, width: int, merge: bool, allows_empty: bool = True
) -> tuple[int, ...]:
    """The best ids for `log_probs` [time, classes], whose last class is the blank."""
    prefixes: list[tuple[int, ...]] = [()]
    # For each prefix, the log-probability of its paths that end in a blank, and in a token.
    in_blank, in_token = np.zeros(1), np.full(1, -np.inf)
    for frame in log_probs:
        count = len(prefixes)
        # The empty prefix has no path that ends in a token, so any id serves as its last.
        last = np.array([prefix[-1] if prefix else 0 for prefix in prefixes])
        total = np.logaddexp(in_blank, in_token)
        grown = total[:, None] + frame[:-1]
        repeated = np.full(count, -np.inf)
        if merge:
            grown[np.arange(count), last] = in_blank + frame[last]
            repeated = in_token + frame[last]
        # A prefix that grows into another one in the beam adds its probability to that one.
        rows = {prefix: row for row, prefix in enumerate(prefixes)}
        for prefix, row in rows.items():
            if prefix and (parent := rows.get(prefix[:-1])) is not None:
                repeated[row] = np.logaddexp(repeated[row], grown[parent, last[row]])
                grown[parent, last[row]] = -np.inf

        # The candidates are the prefixes as they were, followed by all grown ones.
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
