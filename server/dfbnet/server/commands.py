"""`dfbnet serve`. FastAPI and uvicorn are imported only once it runs."""

import gc
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context

from dfbnet.engines.cli import options
from dfbnet.engines.cli.settings import validated, with_options
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.model import Model
from dfbnet.engines.triton.config import require_grpc_extra
from dfbnet.server.core.loading import load_models
from dfbnet.server.json_logs import log_as_json
from dfbnet.server.kserve.repository import read_configs
from dfbnet.server.listening import free_port, tune_interpreter
from dfbnet.server.settings import Address, Settings

_MOST_WORKERS = 8


@with_options(Address, Settings, env_prefix="DFBNET_")
def serve(
    context: Context,
    bundles: Annotated[
        list[Path] | None,
        Argument(
            envvar="DFBNET_BUNDLES",
            help="The folders of the bundles to serve. By default, the built-in CIFAR-10 model.",
        ),
    ] = None,
    **values: Any,
) -> None:
    """Serve bundles over HTTP and gRPC, within their bound on changed answers.

    SIGHUP reloads the bundles. SIGTERM finishes the accepted requests, and then stops the server.
    """
    if values["log_json"]:
        log_as_json()
    if hasattr(signal, "SIGHUP"):
        # Until there is something to reload, the signal must not end the process.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # Typer treats an empty variable as unset, so a secret that failed to load would mean no key.
    if not (values["api_key"] or "").strip() and os.environ.get("DFBNET_API_KEY") is not None:
        raise DfbnetError("DFBNET_API_KEY is empty; set it to a key, or unset it")
    if values["learn"] and not bundles:
        raise DfbnetError("--learn writes new versions into a bundle, so name one of your own")
    address = validated(Address, {name: values.pop(name) for name in Address.model_fields})
    if not (address.is_loopback or values["api_key"] or values["allow_unauthenticated"]):
        raise DfbnetError(
            f"anyone who can reach {address.host or 'this machine'} could use this server. "
            "Set DFBNET_API_KEY to a key that clients must send; or, to serve with none, give "
            "--allow-unauthenticated (DFBNET_ALLOW_UNAUTHENTICATED=1)"
        )
    devices = options.parse_devices(values["device"])
    folders = bundles or [options.bundled_model(context, devices[0])]
    settings = validated(Settings, values | {"bundles": folders, "device": devices})
    if address.grpc_port:
        require_grpc_extra("--grpc-port", "dfbnet.server.grpc.server", "dfbnet.server.kserve.grpc")
        if free_port(address.host, address.grpc_port) == address.port:
            raise DfbnetError("--grpc-port must differ from --port")
    # Before the load, which may take minutes to build engines.
    read_configs(settings)
    models, settings = _load(context, settings, is_built_in=not bundles)
    workers = _workers(address.workers, has_gpu=models[0].gpu is not None)
    tune_interpreter()
    run = _serve_alone if workers == 1 else _serve_as_owner
    run(models, settings, address.model_copy(update={"workers": workers}))


def _load(context: Context, settings: Settings, is_built_in: bool) -> tuple[list[Model], Settings]:
    # Unfrozen, every imported module is walked by each full collection, which stalls all requests.
    # The models are loaded after the freeze, since a reload must be able to free them.
    import_module("dfbnet.server.app")
    gc.freeze()
    if not is_built_in:
        return load_models(settings), settings
    model = options.load_model(context, None, **settings.model_options)
    devices = ("cpu" if model.gpu is None else model.gpu, *settings.devices[1:])
    found = {"bundles": (model.bundle.folder,), "device": devices}
    return [model], settings.model_copy(update=found)


def _workers(asked: int | None, has_gpu: bool) -> int:
    if sys.platform == "linux":
        # One core is left to the owner. On a CPU, the network needs the cores more.
        return asked or (min(max(1, usable_cores() - 1), _MOST_WORKERS) if has_gpu else 1)
    if asked and asked > 1:
        raise DfbnetError("--workers above 1 needs Linux")
    return 1


def _serve_alone(models: list[Model], settings: Settings, address: Address) -> None:
    from dfbnet.server.app import create_app
    from dfbnet.server.http.server import HttpServer

    app = create_app(models, settings, reload_on_sighup=True, address=address)
    # A reload must be able to free the models.
    models.clear()
    server = HttpServer(app, address)
    with suppress(KeyboardInterrupt):
        server.run()
    if not server.started:
        raise DfbnetError("the server did not start")


def _serve_as_owner(models: list[Model], settings: Settings, address: Address) -> None:
    import uvloop

    from dfbnet.server.workers.owner import Owner

    owner = Owner(models, settings, address)
    models.clear()
    uvloop.run(owner.serve())
