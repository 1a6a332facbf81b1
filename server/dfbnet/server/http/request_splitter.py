"""Cuts a connection's bytes so that uvicorn gets one request at a time. It does no I/O."""

import re
from collections.abc import Iterator

import httptools

from dfbnet.server.core.errors import BadRequestError
from dfbnet.server.http.errors import HeadersTooLargeError

_MAX_HEAD_BYTES = 64 * 1024
# A chunked body's end is not known in advance. This bounds the requests that slip in behind it.
_CHUNKED_SLICE_BYTES = 8 * 1024
_BLANK_LINE = re.compile(rb"^\r\n", re.MULTILINE)
# Java's clients offer HTTP/2, and httptools then drops the request's body.
_UPGRADE_HEADER = re.compile(rb"^upgrade:.*\n", re.MULTILINE | re.IGNORECASE)


class RequestSplitter:
    """Runs the same parser as uvicorn, so the two agree on where a request ends."""

    def __init__(self) -> None:
        self.buffer = b""
        # Requests whose headers are complete. The caller subtracts those that it has answered.
        self.unanswered = 0
        self.in_request = self.in_body = False
        # Since the last byte of a body, so that a chunked body's trailers count too.
        self._head_bytes = 0
        self._body_bytes_left = 0
        self._parser = httptools.HttpRequestParser(self)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)

    @property
    def is_full(self) -> bool:
        return len(self.buffer) > _MAX_HEAD_BYTES

    @property
    def is_idle(self) -> bool:
        return not (self.in_request or self.buffer)

    def parts(self) -> Iterator[bytes]:
        """Takes what may go on now. A pipelined request waits for the answers before it."""
        while self.buffer and self.unanswered <= self.in_body and (size := self._next_size()):
            part, self.buffer = self.buffer[:size], self.buffer[size:]
            self._head_bytes += len(part)
            if not self.in_body:
                part = _UPGRADE_HEADER.sub(b"", part)
            try:
                self._parser.feed_data(part)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                raise BadRequestError("the request is not valid HTTP/1.1") from None
            yield part

    def close(self) -> None:
        self.buffer = b""
        # The parser refers back to this, and would keep its bytes until a garbage collection.
        del self._parser

    def _next_size(self) -> int:
        """Headers go on in whole lines, so this is 0 until a line is complete."""
        allowed = _MAX_HEAD_BYTES - self._head_bytes
        if self.in_body:
            size = self._body_bytes_left or min(_CHUNKED_SLICE_BYTES, allowed)
        else:
            if not self.in_request:
                self.buffer = self.buffer.lstrip(b"\r\n")
            end = _BLANK_LINE.search(self.buffer, 0, allowed)
            size = end.end() if end else self.buffer.rfind(b"\n", 0, allowed) + 1
        if not size and len(self.buffer) >= allowed:
            raise HeadersTooLargeError("the request's headers are over 64 KiB")
        return size

    # The parser's callbacks.

    def on_message_begin(self) -> None:
        self.in_request = True

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.in_body and name.lower() == b"content-length":
            self._body_bytes_left = int(value)

    def on_headers_complete(self) -> None:
        self.unanswered += 1
        self.in_body, self._head_bytes = True, 0

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._body_bytes_left = max(0, self._body_bytes_left - len(body))

    def on_message_complete(self) -> None:
        self.in_request, self.in_body, self._head_bytes = False, False, 0
