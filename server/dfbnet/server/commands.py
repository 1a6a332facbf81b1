"""`dfbnet serve`."""

import gc
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError
from typer import Argument, Context, Option

from dfbnet.engines.cli import options
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.validation import first_problem
from dfbnet.server.monitoring.logs import log_as_json
from dfbnet.server.settings import Limits, Settings

log = logging.getLogger(__name__)

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_SWITCH_SECONDS = 0.001
_YOUNG_OBJECTS = 20_000
_DEFAULT = Limits()


def _flag(name: str, description: str, **details: Any) -> Any:
    """An option and its twin in the environment."""
    twin = f"DFBNET_{name.upper().replace('-', '_')}"
    return Option(f"--{name}", envvar=twin, help=description, **details)


def _limit(name: str, description: str) -> Any:
    return _flag(name, description, rich_help_panel="Limits")


def serve(
    context: Context,
    bundles: Annotated[
        list[Path] | None,
        Argument(envvar="DFBNET_BUNDLES", help="By default, the bundled CIFAR-10 model."),
    ] = None,
    host: Annotated[str, _flag("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _flag("port", "0 takes any free port.", min=0, max=65535)] = 8000,
    thresholds: Annotated[str | None, _flag("thresholds", options.THRESHOLDS_HELP)] = None,
    main_only: Annotated[bool, _flag("main-only", "Serve the main stream alone.")] = False,
    audit_rate: Annotated[
        float, _flag("audit-rate", "The share of early answers to check, when idle.", min=0, max=1)
    ] = 0,
    backend: Annotated[str, _flag("backend", options.BACKEND_HELP)] = "auto",
    device: Annotated[str | None, _flag("device", options.DEVICE_HELP)] = None,
    threads: Annotated[int | None, _flag("threads", options.THREADS_HELP, min=1)] = None,
    decoders: Annotated[
        int | None, _flag("decoders", "Threads that decode images. One per core, up to 8.", min=1)
    ] = None,
    api_key: Annotated[str | None, _flag("api-key", "What clients must send.")] = None,
    log_json: Annotated[bool, _flag("log-json", "Log in JSON, with a line per request.")] = False,
    max_body_mib: Annotated[float, _limit("max-body-mib", "Per request.")] = _DEFAULT.max_body_mib,
    max_pixels: Annotated[int, _limit("max-pixels", "Per image.")] = _DEFAULT.max_pixels,
    max_images: Annotated[int, _limit("max-images", "Per request.")] = _DEFAULT.max_images,
    max_json_depth: Annotated[int, _limit("max-json-depth", "Nesting.")] = _DEFAULT.max_json_depth,
    max_queue: Annotated[
        int, _limit("max-queue", "Images accepted and not yet answered.")
    ] = _DEFAULT.max_queue,
    max_queue_mib: Annotated[
        float, _limit("max-queue-mib", "The size of their requests.")
    ] = _DEFAULT.max_queue_mib,
    deadline: Annotated[
        float, _limit("deadline", "Seconds from the end of an upload to its answer.")
    ] = _DEFAULT.deadline,
    upload_timeout: Annotated[
        float, _limit("upload-timeout", "Seconds for a body to arrive.")
    ] = _DEFAULT.upload_timeout,
) -> None:
    """Serve bundles over HTTP. SIGHUP reloads them, and SIGTERM finishes what was accepted."""
    if log_json:
        log_as_json()
    if hasattr(signal, "SIGHUP"):
        # Until there is something to reload, it must not end the process.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    place = options.parse_device(device)
    given = {name: value for name, value in context.params.items() if name in Settings.model_fields}
    given |= {"bundles": bundles or [options.bundled_model(context, place)], "device": place}
    try:
        settings = Settings.model_validate(given)
    except ValidationError as error:
        raise DfbnetError(f"--{first_problem(error).replace('_', '-')}") from None
    if host not in _LOOPBACK and not api_key:
        log.warning("Anyone who can reach %s may use this server; --api-key sets a key", host)
    _run(context, settings, host, port, is_bundled=not bundles)


def _run(context: Context, settings: Settings, host: str, port: int, is_bundled: bool) -> None:
    import uvicorn

    from dfbnet.server.app import create_app
    from dfbnet.server.core.registry import load_models
    from dfbnet.server.http.protocol import Protocol

    # Else each full collection walks every imported module, and stalls all requests meanwhile.
    gc.freeze()
    # Requests leave no cycles, and those in flight would trigger the collector all the time.
    gc.set_threshold(_YOUNG_OBJECTS)
    if is_bundled:
        model = options.load_model(context, None, **settings.model_options)
        changes = {
            "bundles": (model.bundle.folder,),
            "device": "cpu" if model.gpu is None else model.gpu,
        }
        models, settings = [model], settings.model_copy(update=changes)
        del model
    else:
        models = load_models(settings)
    app = create_app(models, settings, reload_on_sighup=True)
    # A reload must be able to free them.
    del models
    # The chain needs the GIL for a moment after each launch, and must not wait 5 ms for it.
    # Much shorter turns starve the event loop under overload.
    sys.setswitchinterval(_SWITCH_SECONDS)
    logs: dict[str, Any] = {"log_config": None} if settings.log_json else {}
    # A log line per request would cost a good part of what an early exit saves.
    uvicorn.run(
        app,
        host=host,
        port=port,
        http=Protocol,
        ws="none",
        proxy_headers=False,
        access_log=False,
        **logs,
    )
