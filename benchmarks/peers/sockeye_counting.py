"""`sockeye-train` with a line for each step; a script for Sockeye's own environment.

Its log has a speed only every 50 steps, and that counts source tokens with their padding.
"""

from typing import Any

from sockeye import constants, train, training

_step = training.EarlyStoppingTrainer._step


def _counted_step(self: Any, batch: Any) -> bool:
    updated: bool = _step(self, batch)
    if self.state.updates == 1:
        print("parameters", sum(each.numel() for each in self.sockeye_model.parameters()))
    tokens = batch.labels[constants.TARGET_LABEL_NAME].ne(constants.PAD_ID).sum().item()
    print("step", self.state.updates, "target tokens", tokens)
    return updated


training.EarlyStoppingTrainer._step = _counted_step
train.main()
