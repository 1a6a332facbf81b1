"""`dfbnet serve`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from dfbnet.engines import options
from dfbnet.engines.model import Model


def _flag(name: str, description: str, **limits: Any) -> Any:
    """An option and its twin in the environment."""
    twin = f"DFBNET_{name.upper().replace('-', '_')}"
    return Option(f"--{name}", envvar=twin, help=description, **limits)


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
) -> None:
    """Serve bundles over HTTP."""
    import uvicorn

    from dfbnet.server.app import create_app

    place = options.parse_device(device)
    models = [
        Model.load(
            folder,
            backend=backend,
            device=place,
            threads=threads,
            thresholds=thresholds,
            main_only=main_only,
        )
        for folder in bundles or [options.bundled_model(context, place)]
    ]
    # A log line per request would cost a good part of what an early exit saves.
    uvicorn.run(create_app(models, audit_rate), host=host, port=port, access_log=False)
