"""Random shifts and flips, a sampler and loaders, as any PyTorch project might have them."""

import torch
from fashion import Images
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

# T-shirts, pullovers, coats and shirts, which are the easiest to confuse.
HARD_CLASSES = torch.tensor([0, 2, 4, 6])


class Augmented(Dataset):
    def __init__(self, images: Images) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = self.images[index]
        top, left = torch.randint(3, (2,)).tolist()
        image = functional.pad(image, [1] * 4)[:, top : top + 28, left : left + 28]
        return image.flip(-1) if torch.rand(()) < 0.5 else image, label


def training_loader(folder: str, held_out: int = 3000) -> DataLoader:
    images = Images(folder, "train", stop=-held_out)
    is_hard = torch.isin(torch.tensor(images.labels).long(), HARD_CLASSES)
    sampler = WeightedRandomSampler(torch.where(is_hard, 1.5, 1.0), len(images))
    return DataLoader(
        Augmented(images), batch_size=128, sampler=sampler, num_workers=1, persistent_workers=True
    )


def validation_loader(folder: str, held_out: int = 3000) -> DataLoader:
    return DataLoader(Images(folder, "train", start=-held_out), batch_size=128)
