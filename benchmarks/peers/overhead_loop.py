"""The classifier of overhead.ini as a hand-written loop, which uses nothing of `runner`.

Its argument is a file with the first weights, the padded examples and the rows of each batch.
"""

import sys

import torch
from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self, words: int, width: int, hidden: int, labels: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.hidden, self.output = nn.Linear(2 * width, hidden), nn.Linear(hidden, labels)

    def forward(self, ids: Tensor) -> Tensor:
        mask = (ids != 0)[..., None]
        states = self.embedding(ids) * mask
        mean = states.sum(dim=1) / mask.sum(dim=1)
        maximum = states.masked_fill(~mask, -torch.inf).amax(dim=1)
        return self.output(self.hidden(torch.cat([mean, maximum], dim=1)).relu())


def main() -> None:
    given = torch.load(sys.argv[1])
    ids, lengths, labels, weights = (given[key] for key in ("ids", "lengths", "labels", "weights"))
    model = Classifier(*weights[0].shape, len(weights[2]), len(weights[4]))
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))
    optimizer = torch.optim.Adam(model.parameters(), lr=given["rate"], fused=True)
    total, examples = 0.0, 0
    for step, rows in enumerate(given["batches"], 1):
        with torch.autocast("cpu", enabled=given["bfloat16"]):
            logits = model(ids[rows, : lengths[rows].max()])
            loss = nn.functional.cross_entropy(logits, labels[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total, examples = total + loss.item() * len(rows), examples + len(rows)
        if step % given["period"] == 0:
            print(f"step {step}  loss {total / examples:.3f}")
            total, examples = 0.0, 0


if __name__ == "__main__":
    main()
