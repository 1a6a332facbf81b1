"""How far a back end's scores lie from PyTorch's."""

from pathlib import Path

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.probes import Probes


def measure_agreement(bundle: Path, backend: str, device: DeviceChoice) -> tuple[float, float]:
    """The difference that is nearest to its tolerance, and that tolerance. Raises if over it."""
    pairs: list[tuple[float, float]] = []
    for main_only in (False, True):
        model = Model.load(bundle, backend=backend, device=device, main_only=main_only)
        tolerances = model.bundle.manifest.tolerances
        with model:
            differences = Probes.read(model.bundle).verify(model.chain, tolerances).tolist()
        pairs += zip(differences, tolerances[-len(differences) :], strict=True)
    return max(pairs, key=lambda pair: pair[0] / pair[1])
