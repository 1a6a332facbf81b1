"""Readings of a real server."""

import re
from contextlib import suppress
from pathlib import Path

# The kernel deals out connections, so a client must not keep one if it is to meet each worker.
CLOSE = {"Connection": "close"}


def metric(client, name):
    text = client.get("/metrics", headers=CLOSE).text
    return sum(map(float, re.findall(rf"^dfbnet_{re.escape(name)}\S* (\S+)$", text, re.MULTILINE)))


def peak_megabytes(client):
    """Of each of its processes, summed."""
    return sum(
        int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1e3
        for pid in (client.server.pid, *client.server.workers())
    )


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False
