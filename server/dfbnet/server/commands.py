"""`dfbnet serve`. FastAPI and uvicorn are imported only once it runs."""

import gc
import logging
import math
import os
import signal
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import ValidationError
from typer import Argument, Context

from dfbnet.engines.cli import options
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.validation import first_problem
from dfbnet.server.flags import flags_from
from dfbnet.server.monitoring.logs import log_as_json
from dfbnet.server.settings import Address, Limits, Settings

if TYPE_CHECKING:
    from dfbnet.server.http.middleware import Middleware

log = logging.getLogger(__name__)

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_SWITCH_SECONDS = 0.001
_YOUNG_OBJECTS = 20_000


@flags_from(Address, Settings, panels={"Limits": Limits})
def serve(
    context: Context,
    bundles: Annotated[
        list[Path] | None,
        Argument(envvar="DFBNET_BUNDLES", help="By default, the bundled CIFAR-10 model."),
    ] = None,
    **flags: Any,
) -> None:
    """Serve bundles over HTTP. SIGHUP reloads them, and SIGTERM finishes what was accepted."""
    if flags["log_json"]:
        log_as_json()
    if hasattr(signal, "SIGHUP"):
        # Until there is something to reload, it must not end the process.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # Typer takes an empty variable for none, and a secret that failed to load would open the door.
    if not (flags["api_key"] or "").strip() and os.environ.get("DFBNET_API_KEY") is not None:
        raise DfbnetError(
            "DFBNET_API_KEY is empty; set it to a key, or unset it for an open server"
        )
    flags["device"] = options.parse_device(flags["device"])
    try:
        address = Address(**{name: flags.pop(name) for name in Address.model_fields})
        flags["bundles"] = bundles or [options.bundled_model(context, flags["device"])]
        settings = Settings(**flags)
    except ValidationError as error:
        raise DfbnetError(f"--{first_problem(error).replace('_', '-')}") from None
    if address.host not in _LOOPBACK and not settings.api_key:
        log.warning(
            "Anyone who can reach %s may use this server; --api-key sets a key", address.host
        )
    _listen(_load(context, settings, is_bundled=not bundles), address, settings)


def _load(context: Context, settings: Settings, is_bundled: bool) -> "Middleware":
    from dfbnet.server.app import create_app
    from dfbnet.server.core.registry import load_models

    # Else each full collection walks every imported module, and stalls all requests meanwhile.
    # It comes before the models, which a reload must be able to free.
    gc.freeze()
    if not is_bundled:
        return create_app(load_models(settings), settings, reload_on_sighup=True)
    model = options.load_model(context, None, **settings.model_options)
    found = {"bundles": (model.bundle.folder,), "device": "cpu" if model.gpu is None else model.gpu}
    return create_app([model], settings.model_copy(update=found), reload_on_sighup=True)


def _listen(app: "Middleware", address: Address, settings: Settings) -> None:
    import uvicorn

    from dfbnet.server.http.protocol import Protocol

    # Requests leave no cycles, and those in flight would trigger the collector all the time.
    gc.set_threshold(_YOUNG_OBJECTS)
    # The chain needs the GIL for a moment after each launch, and must not wait 5 ms for it.
    # Much shorter turns starve the event loop under overload.
    sys.setswitchinterval(_SWITCH_SECONDS)
    logs: dict[str, Any] = {"log_config": None} if settings.log_json else {}
    # A log line per request would cost a good part of what an early exit saves.
    uvicorn.run(
        app,
        host=address.host,
        port=address.port,
        http=partial(Protocol, patience=settings.upload_timeout),  # type: ignore[arg-type]
        timeout_keep_alive=address.keep_alive,
        # By then every accepted request has been answered. The rest are not reading.
        timeout_graceful_shutdown=math.ceil(settings.upload_timeout + settings.deadline) + 1,
        ws="none",
        proxy_headers=False,
        access_log=False,
        **logs,
    )
