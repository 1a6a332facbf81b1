"""A real `dfbnet serve` process, on a free loopback port."""

import os
import re
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from helpers import SCRIPTS


@contextmanager
def serving(*arguments, **environment):
    """Yields a client, with the server's `process` and its `log` file as attributes."""
    command = [SCRIPTS / "dfbnet", "serve", "--port", "0", *map(str, arguments)]
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name)
        process = subprocess.Popen(command, stderr=output, env=os.environ | environment)
        try:
            deadline = time.monotonic() + 300
            while not (address := re.search(r"http://127\.0\.0\.1:\d+(?=\s)", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            with httpx.Client(base_url=address[0], timeout=60, trust_env=False) as client:
                client.process, client.log = process, log
                yield client
        finally:
            process.terminate()
            process.wait(60)
        assert "Traceback" not in log.read_text()
