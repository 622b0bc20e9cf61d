"""Models and data in the usual style. Like a user's own files, this knows nothing of runner."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data


class Points(data.Dataset):
    def __init__(self, count=64, seed=0, jitter=0.0, own_generator=False):
        self.points = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
        self.jitter, self.fetched = jitter, 0
        self.generator = np.random.default_rng() if own_generator else np.random

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        self.fetched += 1
        noise = torch.randn(4) + random.random() + float(self.generator.random())
        return self.points[index] + self.jitter * noise, int(self.points[index, 0] > 0)


class Endless(data.IterableDataset):
    fetched = 0

    def __iter__(self):
        while True:
            self.fetched += 1
            point = torch.randn(4)
            yield point, int(point[0] > 0)


class Unshared(data.IterableDataset):
    def __iter__(self):
        return iter([(torch.full((4,), float(n)), n % 2) for n in range(64)])


def weighted(points):
    weights = [1 + int(point[0] > 0) for point in points.points]
    return data.WeightedRandomSampler(weights, len(points), generator=torch.Generator())


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


@dataclass
class Result:
    size: torch.Tensor
    scores: torch.Tensor


class Shaped(nn.Module):
    """Returns its scores and their mean square, in the container that `kind` names."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.layer = kind, nn.Linear(4, 2)

    def forward(self, x, labels=None):
        x, labels = x if isinstance(x, list) else (x, labels)
        scores = self.layer(x)
        size = scores.square().mean()
        if self.kind == "tuple":
            return size, scores
        if self.kind == "dataclass":
            return Result(size, scores)
        own = {} if labels is None else {"loss": functional.cross_entropy(scores, labels)}
        return {"size": size, "scores": scores, **own}


def with_penalty(scores, size, labels):
    entropy = functional.cross_entropy(scores, labels)
    return {"loss": entropy + 0.01 * size, "entropy": entropy}


class Reviews(data.Dataset):
    def __init__(self, count, seed):
        draw = random.Random(seed)
        self.texts = [" ".join(draw.choices("abcdef", k=draw.randint(1, 6))) for _ in range(count)]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return self.texts[index], int("a" in self.texts[index])


def collate(items):
    ids = [torch.tensor([ord(word) - 96 for word in text.split()]) for text, _ in items]
    lengths, labels = torch.tensor(list(map(len, ids))), torch.tensor([label for _, label in items])
    return {"ids": pad_sequence(ids, batch_first=True), "lengths": lengths, "label": labels}


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.output = nn.Embedding(7, 8), nn.Linear(16, 2)
        self.lstm = nn.LSTM(8, 16, batch_first=True)

    def forward(self, ids, lengths):
        states, _ = self.lstm(self.embedding(ids))
        last = (lengths - 1)[:, None, None].expand(-1, 1, 16)
        return self.output(states.gather(1, last)[:, 0])


def blob(count):
    points = torch.randn(count, 2, generator=torch.Generator().manual_seed(0))
    return data.TensorDataset(0.5 * points + torch.tensor([2.0, -1.0]))


def perceptron(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


class Diary:
    """A hook that writes down what it is told, and stops the run once it has seen enough steps."""

    def __init__(self, path, enough=None):
        self.path, self.enough, self.steps = path, enough, 0

    def write(self, *words):
        with open(self.path, "a") as file:  # noqa: PTH123
            print(*words, file=file)

    def on_start(self, run):
        self.write("start", run.step)

    def on_step(self, run):
        self.steps += 1
        run.log("seen", self.steps)
        if self.steps == self.enough:
            run.stop("that is enough")

    def on_epoch(self, run):
        self.write("epoch", run.epoch)

    def on_validation(self, run, scores):
        self.write("validation", run.step, len(run.outputs["y"]), *sorted(scores))

    def on_checkpoint(self, run, path):
        self.write("checkpoint", path.name, path.exists())

    def on_end(self, run):
        self.write("end", self.steps)

    def on_failure(self, run, error):
        self.write("failure", type(error).__name__)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Crash:
    """A hook that fails at the step which the file `crash` names."""

    def on_step(self, run):
        try:
            with open("crash") as file:  # noqa: PTH123
                step = int(file.read())
        except FileNotFoundError:
            return
        if run.step == step:
            raise RuntimeError("the machine is gone")


class Squeezing(nn.Module):
    """Loses the batch axis of a single example."""

    def __init__(self, classes=1):
        super().__init__()
        self.layer = nn.Linear(4, classes)

    def forward(self, x):
        return self.layer(x).squeeze()


def squared_error(scores, targets):
    return (scores.squeeze(1) - targets).square().mean()


def transposed(seed=0):
    grids = torch.randn(32, 3, 4, generator=torch.Generator().manual_seed(seed))
    return data.TensorDataset(grids, grids.transpose(1, 2))


def transposing_error(outputs, targets):
    return functional.mse_loss(outputs.transpose(1, 2), targets)


class Flipping(data.DataLoader):
    def __iter__(self):
        return ((x, 1 - y) for x, y in super().__iter__())


class Thaw:
    def __init__(self, freezes=False):
        self.freezes = freezes

    def on_start(self, run):
        if self.freezes and run.step == 0:
            run.section("network")[0].requires_grad_(False)

    def on_epoch(self, run):
        run.section("network").requires_grad_(True)


def frozen_network():
    built = network()
    built[0].requires_grad_(False)
    return built


def flags(seed=0):
    points = Points(seed=seed).points
    return data.TensorDataset(points, (points[:, :2] > 0).float())


class Damaged(Points):
    def __getitem__(self, index):
        if data.get_worker_info() is not None:
            raise FileNotFoundError("cat.png")
        return super().__getitem__(index)


class Tagger(torch.nn.Module):
    """It gives scores [batch, time, classes], and its own loss, as transformers' models do."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(3, 3)

    def forward(self, x, labels=None):
        logits = self.table(x)
        if labels is None:
            return {"logits": logits}
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}


def tagged(seed: int = 0):
    x = torch.randint(3, (128, 5), generator=torch.Generator().manual_seed(seed))
    y = ((x + 1) % 3).masked_fill(torch.arange(5) >= 3 + torch.arange(128)[:, None] % 2, -100)
    return torch.utils.data.TensorDataset(x, y)


class Meddling:
    """It halves the rate once, leaves the network in evaluation mode, and may thaw it."""

    def __init__(self, network: torch.nn.Module, thaws: bool = False):
        self.network, self.thaws = network, thaws

    def on_step(self, run):
        assert self.network.training or run.step <= 1
        self.network.eval()
        if run.step == 2:
            run.optimizers[0].param_groups[0]["lr"] /= 2
        if run.step == 5 and self.thaws:
            self.network.requires_grad_(True)
