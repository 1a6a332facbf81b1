"""A real Triton on loopback, with no GPU, for tests and benchmarks. Run this to install it.

NVIDIA's `nvidia-pytriton` wheel holds Triton 2.51 with the Python back end, which is built for
NumPy 1. So it gets an environment of its own: that NumPy, and what a packaged model asks for.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection
from pathlib import Path

from dfbnet.engines import DfbnetError
from dfbnet.export.packaging.triton_package import requirements

HOME = Path(sys.prefix, "triton")
_WHEEL = HOME / "wheel"
_SERVER = _WHEEL / "pytriton" / "tritonserver"
_STUB = _SERVER / "backends" / "python" / "triton_python_backend_stub"
_START_SECONDS = 300


@dataclass(frozen=True)
class Triton:
    http: int
    grpc: int
    metrics: int
    pid: int = 0


def is_installed() -> bool:
    return _STUB.exists()


def install() -> None:
    venv.create(HOME, clear=True, symlinks=True, with_pip=True)
    pip = [str(HOME / "bin" / "pip"), "install", "--quiet"]
    subprocess.run([*pip, "numpy<2", *requirements()], check=True)
    subprocess.run([*pip, "--target", _WHEEL, "--no-deps", "nvidia-pytriton==0.7.0"], check=True)
    stubs = _SERVER / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copy(stubs / _STUB.name, _STUB)


def environment() -> dict[str, str]:
    """The back end takes the environment of the first Python on the path, and needs libpython."""
    return os.environ | {
        "PATH": os.pathsep.join([str(HOME / "bin"), os.environ["PATH"]]),
        "PYTHONPATH": "",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }


def command(repository: Path, ports: Triton) -> list[str]:
    if not is_installed():
        raise DfbnetError(f"there is no Triton at {HOME}; run benchmarks/support/local_triton.py")
    options = [f"--model-repository={repository}", f"--backend-directory={_SERVER / 'backends'}"]
    for service in ("http", "grpc", "metrics"):
        options += [f"--{service}-address=127.0.0.1", f"--{service}-port={getattr(ports, service)}"]
    return [str(_SERVER / "bin" / "tritonserver"), *options]


def free_ports() -> Triton:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        return Triton(*(item.getsockname()[1] for item in sockets))


@contextmanager
def triton_process(repository: Path, *options: str) -> Iterator[Triton]:
    ports = free_ports()
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command(repository, ports), *options],
            env=environment(),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(ports.http):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise DfbnetError(f"Triton did not start: {Path(log.name).read_text()}")
                time.sleep(0.1)
            yield replace(ports, pid=process.pid)
        finally:
            # Asked first, so that it removes its shared memory.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _is_ready(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", "/v2/health/ready")
        return connection.getresponse().status == 200
    return False


if __name__ == "__main__":
    install()
