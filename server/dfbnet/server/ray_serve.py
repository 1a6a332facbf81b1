"""The same application on Ray Serve, with a replica per GPU. It needs the `ray` extra.

DFBNET_API_KEY=... serve run dfbnet.server.ray_serve:application bundles=/models/bundle replicas=4
"""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt
from ray import serve

from dfbnet.engines.cli.options import if_text
from dfbnet.engines.cli.settings import validated
from dfbnet.engines.errors import DfbnetError
from dfbnet.server.app import create_app
from dfbnet.server.core.loading import load_models
from dfbnet.server.http.middleware import Middleware
from dfbnet.server.json_logs import log_as_json
from dfbnet.server.settings import Settings

__all__ = ["application"]

_ACCESS = {"api_key": "DFBNET_API_KEY", "allow_unauthenticated": "DFBNET_ALLOW_UNAUTHENTICATED"}
_PROXY = "Ray's proxy owns the connections; set its http_options"
_NO_GRPC = "the application serves only HTTP on Ray"
# The options of `dfbnet serve` that could have no effect here, and why.
_UNSUPPORTED = {
    "host": _PROXY,
    "port": _PROXY,
    "keep_alive": _PROXY,
    "max_connections": "Ray's proxy owns the connections; max_queue limits the requests",
    "grpc_port": _NO_GRPC,
    "max_calls": _NO_GRPC,
    "workers": "a replica is one process; set replicas",
    "allow_uncertified": "it applies to a reload by SIGHUP, and Ray restarts a replica instead",
}


class RaySettings(Settings):
    bundles: Annotated[
        tuple[Path, ...], Field(min_length=1), if_text(lambda text: text.split(os.pathsep))
    ]
    replicas: PositiveInt = 1
    gpus_per_replica: float = Field(default=1, ge=0, le=1)


class Replica:
    def __init__(self, settings: Settings) -> None:
        if settings.log_json:
            log_as_json()
        self._app = create_app(load_models(settings), settings)

    def __serve_build_asgi_app__(self) -> Middleware:
        return self._app

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        await self._app.service.host.check_health()


def application(arguments: dict[str, Any]) -> Any:
    """Takes `replicas`, `gpus_per_replica`, and most options of `dfbnet serve` by name."""
    for name, reason in _UNSUPPORTED.items():
        if name in arguments:
            raise DfbnetError(f"{name} is not supported on Ray Serve: {reason}")
    # The key comes from the environment, since arguments show in `ps` and in Ray's dashboard.
    given = {field: os.environ[name] for field, name in _ACCESS.items() if name in os.environ}
    settings = validated(RaySettings, given | arguments)
    # Ray chooses the address, and its config files listen on all addresses by default.
    if not (settings.api_key or settings.allow_unauthenticated):
        raise DfbnetError(
            "anyone who can reach Ray Serve could use this server. Set DFBNET_API_KEY to a key "
            "that clients must send; or, to serve with none, give allow_unauthenticated=true"
        )
    if settings.device is None:
        # A replica sees only its own GPU, as number 0. Naming it prevents a fallback to the CPU.
        settings = settings.model_copy(update={"device": 0 if settings.gpus_per_replica else "cpu"})
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="dfbnet",
        num_replicas=settings.replicas,
        ray_actor_options={"num_gpus": settings.gpus_per_replica},
        # Ray's default of 5 would keep batches small, and its own queue has no bound.
        max_ongoing_requests=settings.max_queue,
        max_queued_requests=settings.max_queue,
        # On a busy machine, a decoder that has the GIL holds up the check.
        health_check_timeout_s=settings.busy_timeout,
        graceful_shutdown_timeout_s=settings.upload_timeout + settings.deadline,
    )
    return deployment.bind(settings)
