"""A real `dfbnet serve` process on a free loopback port, for benchmarks and tests."""

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from dfbnet.engines import DfbnetError
from support.source_tree import DFBNET

_START_SECONDS = 600


def cpu_seconds(pids: Iterable[int]) -> float:
    """Of all the threads of these processes, without their children. For Linux."""
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(row[11]) + int(row[12]) for row in fields) / os.sysconf("SC_CLK_TCK")


def children_of(pid: int) -> list[int]:
    """For Linux."""
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in files for child in file.read_text().split()]


@dataclass(frozen=True)
class Server:
    port: int
    pid: int
    log: Path

    def ask(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> Any:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            if response.status != 200:
                raise DfbnetError(f"{path} answered {response.status}: {response.read()!r}")
            return json.load(response)

    def workers(self) -> list[int]:
        return children_of(self.pid)

    def megabytes(self) -> float:
        """Resident memory, of all its processes. For Linux."""
        sizes = (Path(f"/proc/{pid}/statm").read_text() for pid in (self.pid, *self.workers()))
        return sum(int(text.split()[1]) for text in sizes) * os.sysconf("SC_PAGE_SIZE") / 1e6

    def finished_audit(self) -> Any:
        """The audit figures of `/model`, once no audit is pending."""
        deadline = time.monotonic() + 120
        while (audit := self.ask("/model")["audit"])["pending"]:
            if time.monotonic() > deadline:
                raise DfbnetError("the audits did not finish")
            time.sleep(0.05)
        return audit


def server_process(*arguments: object, **environment: str) -> AbstractContextManager[Server]:
    command = [DFBNET, "serve", "--host", "127.0.0.1", "--port", 0, *arguments]
    return running_server(command, **environment)


@contextmanager
def running_server(command: Sequence[object], **environment: str) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name)
        process = subprocess.Popen(
            [*map(str, command)], stderr=output, env=os.environ | environment
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)\s", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise DfbnetError(f"the server did not start: {log.read_text()}")
                time.sleep(0.02)
            yield Server(int(address[1]), process.pid, log)
        finally:
            process.terminate()
            process.wait(60)
