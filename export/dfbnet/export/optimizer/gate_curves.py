"""Fits the curves of a gate, for a confidence cut or a filter, to an exit's held-out scores."""

import numpy as np

from dfbnet.engines.bundle.task_spec import Curve
from dfbnet.engines.calibration.logistic import fit_logistic
from dfbnet.engines.runtime.task import Floats, Mask

# On the offset, and on the slope. They keep a curve finite where an exit made no mistake.
_PENALTIES = np.array([0.1, 1])
# In logits for each standard deviation of x. It keeps the order of the images, at least.
_LEAST_SLOPE = 0.1


def fit_curve(x: Floats, outcomes: Floats | Mask) -> Curve:
    """The log-odds of an outcome, rising with x. With no examples, they are even at 0."""
    mean, spread = (x.mean(), x.std() or 1) if len(x) else (0, 1)
    features = np.column_stack([np.ones(len(x)), (x - mean) / spread])
    offset, slope = fit_logistic(features, outcomes, _PENALTIES)
    slope = max(slope, _LEAST_SLOPE) / spread
    return Curve(slope=float(f"{slope:.6g}"), offset=float(f"{offset - slope * mean:.6g}"))
