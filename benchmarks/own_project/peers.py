"""examples/augmented.ini written out, as a plain loop and for Lightning.

Both average the weights, and validate and save after each epoch, as `runner` does.
"""

import json
import sys
import time
from pathlib import Path

import augmented
import fashion
import torch
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

side, data, epochs, folder = sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4])
training, validation = augmented.training_loader(data), augmented.validation_loader(data)
network = fashion.network()
average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.99), use_buffers=True)
optimizer = torch.optim.Adam(network.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, epochs * len(training))


def plain() -> float:
    for _ in range(epochs):
        for image, label in training:
            optimizer.zero_grad()
            cross_entropy(network(image), label).backward()
            optimizer.step()
            scheduler.step()
            average.update_parameters(network)
        with torch.no_grad():
            right = sum((average.eval()(x).argmax(1) == y).sum() for x, y in validation)
        torch.save(
            [each.state_dict() for each in (network, average, optimizer)], folder / "last.pt"
        )
    return float(right) / len(validation.dataset)


if side == "lightning":
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network, self.average = network, average

        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            return cross_entropy(self.network(batch[0]), batch[1])

        def on_train_batch_end(self, *_: object) -> None:
            self.average.update_parameters(self.network)

        def validation_step(self, batch: list[torch.Tensor]) -> None:
            self.log("accuracy", (self.average(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self) -> object:
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def with_lightning() -> float:
        trainer = lightning.Trainer(
            max_epochs=epochs, default_root_dir=folder, enable_progress_bar=False
        )
        trainer.fit(Classifier(), training, validation)
        return float(trainer.callback_metrics["accuracy"])


started = time.perf_counter()
accuracy = with_lightning() if side == "lightning" else plain()
(folder / "result.json").write_text(json.dumps([time.perf_counter() - started, accuracy]))
