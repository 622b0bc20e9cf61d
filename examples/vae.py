"""A variational autoencoder that computes its own loss."""

import torch
from torch import nn
from torch.nn import functional


class Autoencoder(nn.Module):
    def __init__(self, hidden_size: int = 400, code_size: int = 20) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Flatten(),
            nn.Linear(784, hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, 2 * code_size),
        )
        self.decoder = nn.Sequential(
            nn.Linear(code_size, hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, 784),
            nn.Unflatten(1, (1, 28, 28)),
        )

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        mean, log_variance = self.encoder(image).chunk(2, dim=1)
        logits = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        error = functional.binary_cross_entropy_with_logits(logits, image, reduction="sum")
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        error, kl = error / len(image), kl / len(image)
        return {"image": logits.sigmoid(), "loss": error + kl, "error": error, "kl": kl}

    def decode(self, code: torch.Tensor) -> torch.Tensor:
        return self.decoder(code).sigmoid()
