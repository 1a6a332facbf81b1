"""The models of a server, by the names that the protocol's clients know. For both transports."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.triton.config import TritonConfig, read_triton_config
from dfbnet.engines.triton.original_signature import OriginalSignature
from dfbnet.engines.triton.signature import Signature
from dfbnet.server.core.errors import UnknownModelError
from dfbnet.server.core.service import InferenceService
from dfbnet.server.kserve.statistics import model_statistics
from dfbnet.server.settings import Settings

_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "parameters",
    "statistics",
)


def server_metadata() -> dict[str, Any]:
    return {"name": "dfbnet", "version": version("dfbnet"), "extensions": [*_EXTENSIONS]}


def read_configs(settings: Settings) -> list[TritonConfig]:
    """One for each of the first bundles."""
    configs = [read_triton_config(path) for path in settings.triton_configs]
    if len(configs) > len(settings.bundles) or len({item.name for item in configs}) < len(configs):
        raise DfbnetError("--triton-config takes one file for each bundle, and each name once")
    return configs


def check_fit(configs: Sequence[TritonConfig], manifests: Sequence[Manifest]) -> None:
    for manifest, config in zip(manifests, configs, strict=False):
        OriginalSignature(manifest, config, gives_logits=True)


class TritonRepository:
    """What Triton calls its model repository: each name that a client may use, with its tensors."""

    def __init__(self, service: InferenceService, configs: Sequence[TritonConfig]) -> None:
        self._host = service.host
        self._gives_logits = service.settings.triton_output == "logits"
        # By position, since a reload may rename a bundle.
        self._originals = {config.name: (index, config) for index, config in enumerate(configs)}

    def find(self, name: str, model_version: str = "") -> Signature:
        if name in self._originals:
            index, config = self._originals[name]
            manifest = self._host.models.manifests[index]
            found: Signature = OriginalSignature(manifest, config, self._gives_logits)
        else:
            found = Signature(self._host.models.find(name).manifest)
        if model_version not in ("", "1", found.version):
            raise UnknownModelError(f"this model has only the version {found.version}")
        return found

    def index(self) -> list[dict[str, str]]:
        found = map(self.find, self._names())
        return [{"name": item.name, "version": item.version, "state": "READY"} for item in found]

    async def statistics(self, name: str = "", model_version: str = "") -> dict[str, Any]:
        """Without a name, of every model."""
        statistics = []
        for item in [name] if name else self._names():
            found = self.find(item, model_version)
            usage = await self._host.usage(found.manifest.name)
            statistics.append(model_statistics(item, found.version, usage))
        return {"model_stats": statistics}

    def _names(self) -> list[str]:
        return list(dict.fromkeys([*self._originals, *self._host.models.by_name]))
