"""A trained model for use without `runner`: for CTranslate2, or as a program of `torch.export`."""

from runner.export._exporting import Export, export

__all__ = ["Export", "export"]
