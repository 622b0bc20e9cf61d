"""Random shifts and flips, and a sampler, as any PyTorch project might have them."""

import torch
from torch.nn import functional
from torch.utils.data import Dataset, WeightedRandomSampler

# T-shirts, pullovers, coats and shirts, which are the easiest to confuse.
HARD_CLASSES = torch.tensor([0, 2, 4, 6])


class Augmented(Dataset):
    def __init__(self, images: Dataset, shift: int) -> None:
        self.images, self.shift = images, shift

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = self.images[index]
        top, left = torch.randint(2 * self.shift + 1, (2,)).tolist()
        image = functional.pad(image, [self.shift] * 4)[:, top : top + 28, left : left + 28]
        return image.flip(-1) if torch.rand(()) < 0.5 else image, label


def favouring_hard_classes(images: Dataset, weight: float, count: int) -> WeightedRandomSampler:
    is_hard = torch.isin(torch.tensor(images.labels).long(), HARD_CLASSES)
    return WeightedRandomSampler(torch.where(is_hard, weight, 1.0), count)
