"""A trained model for use without `runner`: for transformers, CTranslate2 or `torch.export`."""

from runner.export._exporting import Export, export

__all__ = ["Export", "export"]
