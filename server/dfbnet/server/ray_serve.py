"""The same application on Ray Serve, with a replica per GPU. It needs the `ray` extra.

DFBNET_API_KEY=... serve run dfbnet.server.ray_serve:application bundles=/models/bundle replicas=4
"""

import os
from typing import Any

from pydantic import Field, PositiveInt, field_validator
from ray import serve

from dfbnet.engines.errors import DfbnetError
from dfbnet.server.app import create_app
from dfbnet.server.core.loading import load_models
from dfbnet.server.http.middleware import Middleware
from dfbnet.server.settings import Settings

__all__ = ["application"]

_ACCESS = {"api_key": "DFBNET_API_KEY", "allow_unauthenticated": "DFBNET_ALLOW_UNAUTHENTICATED"}


class Arguments(Settings):
    replicas: PositiveInt = 1
    gpus_per_replica: float = Field(default=1, ge=0, le=1)

    @field_validator("bundles", mode="before")
    @classmethod
    def _as_in_the_environment(cls, value: Any) -> Any:
        return value.split(os.pathsep) if isinstance(value, str) else value


class Replica:
    def __init__(self, settings: Settings) -> None:
        self._app = create_app(load_models(settings), settings)

    def __serve_build_asgi_app__(self) -> Middleware:
        return self._app

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        await self._app.service.host.check_health()


def application(arguments: dict[str, Any]) -> Any:
    """Takes the settings of `dfbnet serve` by name, and `replicas` and `gpus_per_replica`."""
    # An argument shows in the list of processes, and in Ray's dashboard.
    given = {field: os.environ[name] for field, name in _ACCESS.items() if name in os.environ}
    settings = Arguments.model_validate(given | arguments)
    # Ray chooses the address, and its config files listen on every one by default.
    if not (settings.api_key or settings.allow_unauthenticated):
        raise DfbnetError(
            "anyone who can reach Ray Serve could use this server. Set DFBNET_API_KEY to a key "
            "that clients must send; or, to serve with none, give allow_unauthenticated=true"
        )
    if settings.device is None:
        # Ray shows a replica its own GPU alone, as number 0. Naming it rules out a quiet fallback.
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
