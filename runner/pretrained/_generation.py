"""Generates with a pretrained model, one token at a time for a whole batch."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.pretrained._network import Network
from runner.pretrained._text import Contexts


@dataclass(frozen=True)
class Progress:
    """How far each row has got: its prompt, and the tokens [rows, time] that it has written."""

    prompts: Contexts
    written: Tensor


class Generator:
    """Reads the whole sequence again for each token, which is right for any model."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def choose_paths(self, probe: tuple[Contexts, Tensor, Tensor]) -> None:
        """Use each shortcut only if it gives the model's own result for the `probe`."""

    def start(self, prompts: Contexts) -> tuple[Tensor, Any]:
        """Read the prompts. Give the logits [rows, vocabulary] of the first token, and a state."""
        return self._scored(Progress(prompts, prompts.ids[:, :0]))

    def step(self, state: Progress, tokens: Tensor) -> tuple[Tensor, Any]:
        """Read one more token for each row, and give the same."""
        return self._scored(replace(state, written=torch.cat([state.written, tokens[:, None]], 1)))

    def select(self, state: Progress, rows: Tensor) -> Any:
        """The state of these rows, which may repeat. The given state is not used again."""
        return Progress(Contexts(*(each[rows] for each in state.prompts)), state.written[rows])

    def _scored(self, state: Progress) -> tuple[Tensor, Progress]:
        network = self._network
        answers = nn.functional.pad(state.written, (0, 1))
        real = network.fitting(state.prompts, answers.shape[1])
        states = network.states(state.prompts, answers, real)
        return network.logits(states[real.sum(dim=1).cumsum(dim=0) - 1]), state
