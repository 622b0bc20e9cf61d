"""An optimizer of one's own: torch's Muon takes hidden matrices only, so AdamW gets the rest."""

import torch


class MuonWithAdam(torch.optim.Optimizer):
    """A matrix with more than `widest` rows is a table of embeddings, not a hidden layer."""

    def __init__(self, params, lr: float, weight_decay: float, widest: int):
        super().__init__(params, {"lr": lr})
        [group] = self.param_groups
        hidden, rest = [], []
        for each in group["params"]:
            (hidden if each.ndim == 2 and len(each) <= widest else rest).append(each)
        self._optimizers = [
            torch.optim.Muon(hidden, lr, weight_decay, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, lr, betas=(0.9, 0.98), weight_decay=weight_decay),
        ]

    def step(self):
        for optimizer in self._optimizers:
            # The schedule sets this object's rate, and checkpoints hold this object's state.
            optimizer.param_groups[0]["lr"] = self.param_groups[0]["lr"]
            optimizer.state = self.state
            optimizer.step()
