"""A gRPC client that can stall, and leave replies unread, as grpcio's cannot."""

import socket
import struct
from collections import defaultdict
from urllib.parse import unquote

import numpy as np
from grpc import StatusCode
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from tritonclient.grpc import service_pb2

from dfbnet.server.kserve.messages import as_binary

INFER = "/inference.GRPCInferenceService/ModelInfer"
STREAM = "/inference.GRPCInferenceService/ModelStreamInfer"
LIVE = "/inference.GRPCInferenceService/ServerLive"
CHECK, WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
_NAMES = {str(code.value[0]): code.name for code in StatusCode}


def infer_request(*files, **fields):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [len(files)]}
    fields = {"model_name": "tiny-fp32", "inputs": [tensor]} | fields
    contents = [as_binary(np.array(files, object))]
    return service_pb2.ModelInferRequest(raw_input_contents=contents, **fields).SerializeToString()


def framed(message, size=None):
    return struct.pack(">?I", False, size or len(message)) + message


class RawGrpc:
    """Takes only the first 64 KiB of replies, until `read_on` is called."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.http2 = H2Connection(H2Configuration(header_encoding="utf-8"))
        self.http2.initiate_connection()
        self.replies, self.outcomes, self.pongs = defaultdict(bytes), {}, 0
        self.sync()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def start(self, path, data=b"", end=False, headers=()):
        stream = self.open(path, headers)
        self.send(stream, data, end)
        return stream

    def open(self, path, headers=()):
        """Sends nothing yet."""
        stream = self.http2.get_next_available_stream_id()
        usual = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "test"}
        usual |= {"content-type": "application/grpc", "te": "trailers"}
        self.http2.send_headers(stream, [*usual.items(), *headers])
        return stream

    def stall(self, streams, size):
        """Sends all but the last byte of a message on each, as fast as the server takes them."""
        left, zeros = dict.fromkeys(streams, size - 1), bytes(16384)
        for stream in streams:
            self.send(stream, framed(b"", size))
        while left := {
            key: rest for key, rest in left.items() if rest and key not in self.outcomes
        }:
            for stream in left:
                while count := min(self.http2.local_flow_control_window(stream), left[stream]):
                    self.http2.send_data(stream, zeros[:count])
                    left[stream] -= len(zeros[:count])
            self.socket.sendall(self.http2.data_to_send())
            if any(left.values()):
                self.receive()

    def read_on(self, stream):
        for window in (None, stream):
            self.http2.increment_flow_control_window(2**28, window)

    def send(self, stream, data, end=False):
        """Until the server ends the call."""
        rest = memoryview(data)
        while rest and stream not in self.outcomes:
            window = min(self.http2.local_flow_control_window(stream), 16384)
            if window:
                self.http2.send_data(stream, bytes(rest[:window]))
                rest = rest[window:]
            else:
                self.receive()
        if end and stream not in self.outcomes:
            self.http2.end_stream(stream)
        self.socket.sendall(self.http2.data_to_send())

    def sync(self):
        """Returns once the server has had all that was sent."""
        expected = self.pongs + 1
        self.http2.ping(bytes(8))
        while self.pongs < expected:
            self.receive()

    def outcome(self, stream):
        while stream not in self.outcomes:
            self.receive()
        return self.outcomes[stream]

    def receive(self):
        self.socket.sendall(self.http2.data_to_send())
        if not (data := self.socket.recv(2**16)):
            raise ConnectionAbortedError
        for event in self.http2.receive_data(data):
            if isinstance(event, events.PingAckReceived):
                self.pongs += 1
            elif isinstance(event, events.DataReceived):
                self.replies[event.stream_id] += event.data
            elif isinstance(event, events.StreamReset):
                self.outcomes.setdefault(event.stream_id, f"reset {event.error_code.name}")
            elif "grpc-status" in (headers := dict(getattr(event, "headers", ()))):
                details = unquote(headers.get("grpc-message", ""))
                self.outcomes[event.stream_id] = f"{_NAMES[headers['grpc-status']]} {details}"
