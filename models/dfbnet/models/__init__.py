"""Networks, training and checkpoints. Importing this package alone does not import torch."""

from pathlib import Path

__all__ = ["BUNDLED_CHECKPOINT"]

BUNDLED_CHECKPOINT = Path(__file__).with_name("dfb-cifar10.safetensors")
