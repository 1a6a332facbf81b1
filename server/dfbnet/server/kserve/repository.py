"""The models of a server, by the names that the protocol's clients know. For both transports."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError
from dfbnet.server.core.engine import Engine
from dfbnet.server.core.errors import UnknownModelError
from dfbnet.server.kserve.original import OriginalSignature
from dfbnet.server.kserve.signature import Signature
from dfbnet.server.kserve.statistics import model_statistics
from dfbnet.server.kserve.triton_config import TritonConfig, read_triton_config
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


class Repository:
    def __init__(self, engine: Engine, configs: Sequence[TritonConfig]) -> None:
        self._engine = engine
        # By position, since a reload may rename a bundle.
        self._originals = {config.name: (index, config) for index, config in enumerate(configs)}

    def find(self, name: str, model_version: str = "") -> Signature:
        if model_version not in ("", "1"):
            raise UnknownModelError("every model has only the version 1")
        if name not in self._originals:
            return Signature(self._engine.catalogue.find(name).manifest)
        index, config = self._originals[name]
        gives_logits = self._engine.settings.triton_output == "logits"
        return OriginalSignature(self._manifests()[index], config, gives_logits)

    def index(self) -> list[dict[str, str]]:
        return [{"name": name, "version": "1", "state": "READY"} for name in self._names()]

    async def statistics(self, name: str = "", model_version: str = "") -> dict[str, Any]:
        """Without a name, of every model."""
        names = [name] if name else self._names()
        bundles = {item: self.find(item, model_version).manifest.name for item in names}
        return {"model_stats": await self._engine.ask_host(model_statistics, bundles)}

    def _names(self) -> list[str]:
        return list(dict.fromkeys([*self._originals, *self._engine.catalogue.deployments]))

    def _manifests(self) -> list[Manifest]:
        return [item.manifest for item in self._engine.catalogue.deployments.values()]
