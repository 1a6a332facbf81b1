"""Checkpoints to verified bundles. Importing this package alone does not import torch."""

from dfbnet.export.default import default_bundle

__all__ = ["default_bundle"]
