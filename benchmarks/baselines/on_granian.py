"""dfbnet's application with a free back end, on Granian in the place of uvicorn."""

from pathlib import Path

from granian import Granian
from granian.constants import Interfaces, Loops

from baselines.free_backend import make_the_back_end_free
from baselines.full_model import arguments
from dfbnet.server.app import create_app
from dfbnet.server.core.loading import load_models
from dfbnet.server.http.middleware import Middleware
from dfbnet.server.listening import tune_interpreter
from dfbnet.server.settings import Settings


def application() -> Middleware:
    settings = Settings(bundles=(Path(arguments()[0]),), main_only=True, device="cpu")
    make_the_back_end_free()
    tune_interpreter()
    return create_app(load_models(settings), settings)


if __name__ == "__main__":
    Granian(
        "baselines.on_granian:application",
        address="127.0.0.1",
        port=arguments()[1],
        interface=Interfaces.ASGI,
        loop=Loops.uvloop,
        websockets=False,
        factory=True,
    ).serve()
