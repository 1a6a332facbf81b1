"""Checkpoints to verified bundles. Importing this package alone does not import torch."""

from dfbnet.export.bundled_model import default_bundle
from dfbnet.export.optimizer import optimize
from dfbnet.export.user_network import export_network

__all__ = ["default_bundle", "export_network", "optimize"]
