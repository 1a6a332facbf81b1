"""Checkpoints to verified bundles. Importing this package alone does not import torch."""

from dfbnet.export.default import default_bundle
from dfbnet.export.modules import export_network

__all__ = ["default_bundle", "export_network"]
