"""A server's models, under the names that the protocol's clients use, over HTTP and gRPC."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from dfbnet.engines.bundle.bundle import MANIFEST, read_manifest
from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.triton.config import TritonConfig, read_triton_config
from dfbnet.engines.triton.original_signature import OriginalSignature, recorded_output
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


class OriginalModel(NamedTuple):
    """What clients of the replaced model expect. No reload changes it."""

    config: TritonConfig
    gives_logits: bool


def read_configs(settings: Settings) -> list[OriginalModel]:
    """The files of --triton-config, which apply to the first bundles in order."""
    configs = [read_triton_config(path) for path in settings.triton_configs]
    if len(configs) > len(settings.bundles) or len({item.name for item in configs}) < len(configs):
        raise DfbnetError("--triton-config takes one file for each bundle, and each name once")
    outputs = settings.triton_output or [
        recorded_output(read_manifest(folder / MANIFEST), config)
        for folder, config in zip(settings.bundles, configs, strict=False)
    ]
    if len(outputs) != len(configs):
        raise DfbnetError("--triton-output takes one word for each file of --triton-config")
    return [
        OriginalModel(config, output == "logits")
        for config, output in zip(configs, outputs, strict=True)
    ]


def check_fit(originals: Sequence[OriginalModel], manifests: Sequence[Manifest]) -> None:
    for manifest, original in zip(manifests, originals, strict=False):
        OriginalSignature(manifest, *original)


class TritonRepository:
    """What Triton calls its model repository: each name that a client may use, with its tensors."""

    def __init__(self, service: InferenceService, originals: Sequence[OriginalModel]) -> None:
        self._host = service.host
        # By position, since a reload may rename a bundle.
        self._originals = {item.config.name: (index, item) for index, item in enumerate(originals)}

    def find(self, name: str, model_version: str = "") -> Signature:
        if name in self._originals:
            index, original = self._originals[name]
            manifest = self._host.models.manifests[index]
            found: Signature = OriginalSignature(manifest, *original)
        else:
            found = Signature(self._host.models.find(name).manifest)
        if model_version not in ("", "1", found.version):
            raise UnknownModelError(f"this model has only the version {found.version}")
        return found

    def index(self) -> list[dict[str, str]]:
        found = map(self.find, self._names())
        return [{"name": item.name, "version": item.version, "state": "READY"} for item in found]

    async def statistics(self, name: str = "", model_version: str = "") -> dict[str, Any]:
        """With no name, for every model."""
        statistics = []
        for item in [name] if name else self._names():
            found = self.find(item, model_version)
            usage = await self._host.usage(found.manifest.name)
            statistics.append(model_statistics(item, found.version, usage))
        return {"model_stats": statistics}

    def _names(self) -> list[str]:
        return list(dict.fromkeys([*self._originals, *self._host.models.by_name]))
