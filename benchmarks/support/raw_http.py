"""An HTTP client for loopback that is light enough to share a machine with the server."""

import asyncio
import gc
import json
import re
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Self

_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


def post(target: str, body: bytes, *headers: str) -> bytes:
    lines = [f"POST {target} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


def infer_request(model: str, name: str, datatype: str, shape: Sequence[int], data: bytes) -> bytes:
    """An Open Inference Protocol request with one binary tensor, which asks for labels."""
    tensor = {"name": name, "datatype": datatype, "shape": shape}
    message = {
        "inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}],
        "outputs": [{"name": "label"}],
    }
    text = json.dumps(message).encode()
    length = f"Inference-Header-Content-Length: {len(text)}"
    return post(f"/v2/models/{model}/infer", text + data, length)


@dataclass(frozen=True)
class Reply:
    head: bytes
    body: bytes

    @property
    def status(self) -> int:
        return int(self.head[9:12])


@dataclass(frozen=True)
class ClientConnection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def open(cls, port: int) -> Self:
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    async def ask(self, request: bytes) -> Reply:
        """Raises `EOFError` or `OSError` if the server closes the connection first."""
        if self.writer.is_closing():
            raise EOFError
        self.writer.write(request)
        head = await self.reader.readuntil(b"\r\n\r\n")
        length = _LENGTH.search(head)
        return Reply(head, await self.reader.readexactly(int(length[1]) if length else 0))

    def close(self) -> None:
        self.writer.close()


async def at_fixed_rate(
    port: int, requests: Iterator[bytes], rate: float, seconds: float, connections: int
) -> list[tuple[Reply, float]]:
    """An open-loop client. Each reply comes with its latency since the request was due."""
    idle: asyncio.LifoQueue[ClientConnection] = asyncio.LifoQueue()
    for _ in range(connections):
        idle.put_nowait(await ClientConnection.open(port))

    async def one(due: float) -> tuple[Reply, float]:
        request = next(requests)
        while True:
            connection = await idle.get()
            # The server closes connections that have been idle for long.
            with suppress(EOFError, OSError):
                reply = await connection.ask(request)
                idle.put_nowait(connection)
                return reply, perf_counter() - due
            connection.close()
            idle.put_nowait(await ClientConnection.open(port))

    # A collection over all the replies so far would be counted as the server's delay.
    gc.disable()
    started = perf_counter()
    sent: list[Awaitable[tuple[Reply, float]]] = []
    for number in range(int(rate * seconds)):
        if (early := started + number / rate - perf_counter()) > 0:
            await asyncio.sleep(max(early, 0.002))
        sent.append(asyncio.create_task(one(started + number / rate)))
    replies = await asyncio.gather(*sent)
    gc.enable()
    while not idle.empty():
        idle.get_nowait().close()
    return replies
