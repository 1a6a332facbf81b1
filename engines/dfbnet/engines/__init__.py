"""Runs an exported bundle. The names in `__all__` are public; the modules are not."""

from dfbnet.engines.classifier import Classifier
from dfbnet.engines.errors import (
    BackendError,
    BundleError,
    DfbnetError,
    ImageError,
    ScoreError,
    ThresholdError,
)
from dfbnet.engines.prediction import Prediction

__all__ = [
    "BackendError",
    "BundleError",
    "Classifier",
    "DfbnetError",
    "ImageError",
    "Prediction",
    "ScoreError",
    "ThresholdError",
]
