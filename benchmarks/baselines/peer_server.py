"""A server under comparison. It is kept stopped, except while it is measured."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dfbnet.engines import DfbnetError
from support.source_tree import DFBNET

_FOLDER = Path(__file__).parent
_START_SECONDS = 120
_SETTLE_SECONDS = 0.2


@dataclass(frozen=True)
class PeerServer:
    kind: str
    port: int
    process_group: int
    requests: Sequence[bytes]

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Idle servers poll, which would take time from the one that is measured."""
        os.killpg(self.process_group, signal.SIGCONT)
        self._await_an_answer()
        yield
        # This request waits behind whatever the load left in the queue.
        self._await_an_answer()
        # An early exit can overtake the queue. Stopped in a launch, dfbnet would time it as slow.
        time.sleep(_SETTLE_SECONDS)
        os.killpg(self.process_group, signal.SIGSTOP)

    def wrk(self, connections: int, seconds: int) -> dict[str, float]:
        with tempfile.NamedTemporaryFile() as file, self.awake():
            file.writelines(b"%d\n%b" % (len(request), request) for request in self.requests)
            file.flush()
            command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=60"]
            command += ["-s", str(_FOLDER / "requests.lua"), f"http://127.0.0.1:{self.port}"]
            done = subprocess.run([*command, "--", file.name], capture_output=True, check=True)
        result: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
        if result["errors"]:
            raise DfbnetError(f"{result['errors']} requests to {self.kind} failed")
        return result

    def _await_an_answer(self) -> None:
        ends = time.monotonic() + _START_SECONDS
        while time.monotonic() < ends:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 60) as link:
                link.sendall(self.requests[0])
                if link.recv(12) == b"HTTP/1.1 200":
                    return
            time.sleep(0.2)
        raise DfbnetError(f"{self.kind} does not answer")


@contextmanager
def start(
    kind: str,
    bundle: Path,
    batch: int,
    cores: Sequence[int],
    requests: Sequence[bytes],
) -> Iterator[PeerServer]:
    """`kind` is a module of this folder and its own arguments, or options of `dfbnet serve`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    module, *own = kind.split()
    command = [sys.executable, "-m", f"baselines.{module}", bundle, port, len(cores), batch, *own]
    if kind.startswith("--"):
        command = [DFBNET, "serve", bundle, *kind.split()]
        command += ["--host", "127.0.0.1", "--port", port, "--threads", len(cores)]
    with tempfile.TemporaryDirectory() as scratch:
        process = subprocess.Popen(
            ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)],
            cwd=_FOLDER.parent,
            env=os.environ | {"TMPDIR": scratch},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            server = PeerServer(kind, port, process.pid, requests)
            with server.awake():
                pass
            yield server
        finally:
            _stop(process, gently="triton" in kind)


def _stop(process: subprocess.Popen[bytes], gently: bool) -> None:
    """Triton removes its shared memory only if it is asked to stop."""
    if gently:
        os.killpg(process.pid, signal.SIGCONT)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
