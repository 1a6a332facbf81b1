"""What gRPC calls may hold of a real server."""

import asyncio
import gzip
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import grpc
import pytest
from hyperframe.frame import GoAwayFrame
from probes import metric, peak_megabytes
from raw_grpc import CHECK, INFER, LIVE, STREAM, WATCH, RawGrpc, framed, infer_request

from dfbnet.engines.model import Model
from dfbnet.server.grpc.server import GrpcServer
from dfbnet.server.kserve.grpc import Servicer
from dfbnet.server.kserve.repository import TritonRepository
from dfbnet.server.listening import free_port
from dfbnet.server.settings import Address
from helpers import encode, eventually, running_service
from support.raw_http import post

MIB = 2**20
SERVING = b"\x08\x01"
# What the manual says that gRPC may add to a server's memory, with the default limits.
CEILING_MB = 1100


@pytest.fixture(scope="module")
def grpc_server(bundle, serving):
    @contextmanager
    def start(*options):
        port = free_port("127.0.0.1", 0)
        with (
            serving(bundle, "--grpc-port", port, *options) as client,
            grpc.insecure_channel(f"127.0.0.1:{port}") as client.channel,
        ):
            client.connect = partial(RawGrpc, port)
            yield client

    return start


@pytest.fixture(scope="module")
def shared_server(grpc_server):
    with grpc_server("--max-queue-mib", 16, "--max-body-mib", 8, "--upload-timeout", 20) as client:
        yield client


@pytest.fixture
def server(shared_server):
    yield shared_server
    eventually(lambda: metric(shared_server, "queue_bytes") == 0)
    assert metric(shared_server, "queue_images") == 0


@pytest.fixture(scope="module")
def png(pixels):
    return encode(pixels[0])


def assert_others_are_answered(server, png, large_mib):
    infer = partial(server.channel.unary_unary(INFER), timeout=60)
    assert server.channel.unary_unary(CHECK)(b"", timeout=60) == SERVING
    assert b"label" in infer(infer_request(png))
    assert b"label" in infer(infer_request(png + bytes(large_mib * MIB)))
    assert server.post("/classify", content=png).status_code == 200


@contextmanager
def stalled_uploads(server, path, size):
    """A hundred, on twenty connections. Yields a function that lists how those that ended did."""

    def stall(raw):
        with suppress(OSError):
            raw.stall([raw.open(path) for _ in range(5)], size)
            while len(raw.outcomes) < 5:
                raw.receive()

    with ExitStack() as stack:
        clients = [stack.enter_context(server.connect()) for _ in range(20)]
        pool = stack.enter_context(ThreadPoolExecutor(len(clients)))
        stalling = [pool.submit(stall, raw) for raw in clients]
        for raw in clients:
            stack.callback(raw.socket.shutdown, socket.SHUT_RDWR)
        yield lambda: [outcome for raw in clients for outcome in [*raw.outcomes.values()]]
    for each in stalling:
        each.result()


@pytest.mark.slow
@pytest.mark.parametrize("path", [INFER, STREAM])
def test_a_hundred_stalled_uploads_and_fifty_large_calls_stay_under_the_ceiling(
    grpc_server, png, path
):
    with grpc_server() as server:
        before, request = peak_megabytes(server), infer_request(png + bytes(30 * MIB))
        with stalled_uploads(server, path, 30 * MIB) as outcomes:
            eventually(lambda: len(outcomes()) >= 10)
            assert {outcome.split()[0] for outcome in outcomes()} == {"UNAVAILABLE"}
            assert_others_are_answered(server, png, large_mib=30)
            calls = [server.channel.unary_unary(INFER).future(request) for _ in range(50)]
            assert {"OK"} <= {call.code().name for call in calls} <= {"OK", "UNAVAILABLE"}
        # They come to 4,700.
        assert peak_megabytes(server) - before < CEILING_MB


def test_stalled_health_checks_block_no_other(server):
    with stalled_uploads(server, CHECK, 100) as outcomes:
        eventually(outcomes)
        assert server.channel.unary_unary(CHECK)(b"", timeout=60) == SERVING
        assert len(outcomes()) < 98


def test_idle_streams_keep_their_places_and_take_no_ones(server, png):
    with server.connect() as raw:
        streams = [raw.start(STREAM) for _ in range(100)]
        assert raw.outcome(raw.start(INFER, framed(infer_request(png)), end=True)) == "OK "
        for stream in streams:
            raw.send(stream, framed(infer_request(png)), end=True)
        assert {raw.outcome(stream) for stream in streams} == {"OK "}


def test_calls_that_have_sent_nothing_hold_nothing(server, png):
    with server.connect() as raw:
        for path in (INFER, STREAM, CHECK) * 50:
            raw.start(path)
        raw.sync()
        assert metric(server, "queue_bytes") == 0
        assert server.channel.unary_unary(INFER)(infer_request(png + bytes(7 * MIB)))


@pytest.mark.parametrize("path", [LIVE, CHECK, WATCH])
def test_a_call_that_needs_no_key_takes_only_a_small_message(server, path):
    with server.connect() as raw:
        for data in (framed(b"", 9 * MIB), framed(bytes(4097))):
            assert raw.outcome(raw.start(path, data)).startswith("RESOURCE_EXHAUSTED")


def test_a_full_queue_fails_no_health_check(server):
    with ExitStack() as stack, server.connect() as raw:
        for _ in range(2):
            upload = stack.enter_context(
                socket.create_connection(("127.0.0.1", server.server.port))
            )
            upload.sendall(post("/classify", bytes(8 * MIB))[:-1])
        eventually(lambda: metric(server, "queue_bytes") == 16 * MIB - 2)
        outcome = raw.outcome(raw.start(INFER, framed(bytes(3)), end=True))
        assert outcome.startswith("UNAVAILABLE the queue is full")
        assert server.channel.unary_unary(CHECK)(b"") == SERVING


def test_a_message_is_held_to_its_limit_as_declared_and_as_inflated(server):
    before, bomb = peak_megabytes(server), gzip.compress(bytes(200 * MIB), 1)
    with server.connect() as raw:
        for data in (framed(b"", 9 * MIB), struct.pack(">?I", True, len(bomb)) + bomb):
            stream = raw.start(INFER, data, headers=[("grpc-encoding", "gzip")])
            assert raw.outcome(stream).startswith("RESOURCE_EXHAUSTED")
        assert peak_megabytes(server) - before < 100
        assert raw.outcome(raw.start("/other/Method")).startswith("UNIMPLEMENTED")
        zstd = raw.start(INFER, b"\1\0\0\0\1x", headers=[("grpc-encoding", "zstd")])
        assert raw.outcome(zstd).startswith("INTERNAL")
        assert "before a whole message" in raw.outcome(raw.start(INFER, framed(b"x", 2), end=True))


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_many_large_calls_stay_within_the_queue(server, png, compression):
    before, request = peak_megabytes(server), infer_request(png + bytes(7 * MIB))
    infer = server.channel.unary_unary(INFER)
    calls = [infer.future(request, compression=compression) for _ in range(50)]
    assert {call.code().name for call in calls} <= {"OK", "UNAVAILABLE"}
    assert infer(request, compression=compression)
    # They come to 367.
    assert peak_megabytes(server) - before < 150


@pytest.mark.slow
def test_a_stream_is_slowed_and_not_refused(server, png):
    requests = [infer_request(png + bytes(3 * MIB))] * 20 + [infer_request(*[png] * 200)] * 8
    replies = list(server.channel.stream_stream(STREAM)(iter(requests)))
    assert [b"label" in reply for reply in replies] == [True] * 28


@pytest.mark.parametrize("path", [INFER, STREAM])
def test_slow_readers_shut_no_one_out(server, png, path):
    """Their replies come to several times the queue."""
    before, large = peak_megabytes(server), framed(infer_request(png, id="x" * MIB))
    with ExitStack() as stack:
        for raw in [stack.enter_context(server.connect()) for _ in range(32)]:
            for _ in range(4):
                stream = raw.start(path, large, end=True)
                while not (raw.replies[stream] or raw.outcomes):
                    raw.receive()
        assert "UNAVAILABLE too many replies are unread" in raw.outcome(stream)
        eventually(lambda: metric(server, "queue_bytes") == 0)
        assert_others_are_answered(server, png, large_mib=7)
        assert peak_megabytes(server) - before < 100
    # Their share comes back when they leave.
    infer = server.channel.unary_unary(INFER)
    eventually(lambda: infer.future(large[5:]).code().name == "OK")


@pytest.mark.parametrize("mode", ["alone"], indirect=True)
def test_only_a_few_streams_take_a_message_while_their_replies_are_unread(server, png):
    def takes_a_message(raw, stream):
        raw.sync()
        return raw.http2.local_flow_control_window(stream) > 256 * 1024

    with ExitStack() as stack:
        streams = {}
        for raw in [stack.enter_context(server.connect()) for _ in range(12)]:
            streams[raw] = raw.start(STREAM, framed(infer_request(png, id="x" * 10**5)))
            while not raw.replies[streams[raw]]:
                raw.receive()
            raw.send(streams[raw], framed(b"", 7 * MIB) + bytes(60_000))
        eventually(lambda: sum(takes_a_message(*item) for item in streams.items()) >= 8)
        assert_others_are_answered(server, png, large_mib=7)
        requests = iter([infer_request(png)] * 5)
        assert len([*server.channel.stream_stream(STREAM)(requests, timeout=60)]) == 5
        assert [takes_a_message(*item) for item in streams.items()] == [True] * 8 + [False] * 4


def test_a_257th_stream_is_refused_and_the_connection_goes_on(server, png):
    with server.connect() as raw:
        assert raw.http2.remote_settings.max_concurrent_streams == 256
        raw.http2.remote_settings.max_concurrent_streams = 257
        raw.http2.remote_settings.acknowledge()
        first, *_, last = [raw.start(STREAM) for _ in range(257)]
        assert raw.outcome(last) == "reset REFUSED_STREAM"
        raw.send(first, framed(infer_request(png)), end=True)
        assert raw.outcome(first) == "OK "


def test_calls_that_are_reset_at_once_mostly_never_start(server, png):
    def started():
        return metric(server, 'requests_total{route="grpc"')

    before = started()
    with server.connect() as raw:
        for _ in range(3000):
            raw.http2.reset_stream(raw.open(INFER))
        with suppress(ConnectionError):
            raw.sync()
    assert_others_are_answered(server, png, large_mib=1)
    assert started() - before < 1500


def test_work_is_given_up_at_the_clients_deadline(bundle, known_costs, mode, png, monkeypatch):
    async def scenario():
        async with running_service(Model.load(bundle), mode, deadline=600) as service:
            given_up = asyncio.Event()

            async def never(*_):
                try:
                    await asyncio.Future()
                finally:
                    given_up.set()

            monkeypatch.setattr(type(service.host.models.find(None)), "infer", never)
            address = Address(grpc_port=free_port("127.0.0.1", 0))
            methods = Servicer(service, TritonRepository(service, [])).methods()
            async with GrpcServer(service, methods, address).serving(), asyncio.timeout(60):
                # This client sends a deadline, but does not cancel the call itself.
                with await asyncio.to_thread(RawGrpc, address.grpc_port) as raw:
                    deadline = [("grpc-timeout", "2S")]
                    stream = raw.start(INFER, framed(infer_request(png)), True, deadline)
                    await given_up.wait()
                    assert not (await asyncio.to_thread(raw.outcome, stream)).startswith("OK")
                    assert service.admission.queue.held() == (0, 0)

    asyncio.run(scenario())


def test_large_metadata_is_refused(server):
    check = server.channel.unary_unary(CHECK)
    assert check(b"", metadata=[("note", "x" * 15_000)]) == SERVING
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        check(b"", metadata=[("note", "x" * 17_000)])


def test_a_frame_without_end_closes_the_connection(server):
    with server.connect() as raw, pytest.raises(ConnectionError):
        raw.socket.sendall(b"\xff\xff\xff" + bytes(6) + bytes(MIB))
        raw.sync()


def test_a_client_that_says_it_is_leaving_gets_its_answer(server, png):
    """As Java's does, when its channel is shut down."""
    with server.connect() as raw:
        stream = raw.start(INFER)
        raw.socket.sendall(GoAwayFrame().serialize())
        raw.send(stream, framed(infer_request(png)), end=True)
        assert raw.outcome(stream) == "OK "


def test_pings_are_answered_however_often_they_come(server):
    with server.connect() as raw:
        for _ in range(20):
            raw.sync()
        assert raw.outcome(raw.start(CHECK, framed(b""), end=True)) == "OK "


@pytest.mark.slow
def test_clients_that_stall_or_do_not_read_are_cut_off(grpc_server, png):
    with grpc_server("--upload-timeout", 0.5) as server, server.connect() as raw:
        large = framed(infer_request(png, id="x" * 10**5))
        idle, stalled = raw.start(STREAM), raw.start(INFER, large[:-1])
        assert raw.outcome(stalled).startswith("DEADLINE_EXCEEDED")
        unread = raw.start(STREAM, large * 3)
        eventually(lambda: metric(server, 'requests_total{route="grpc",status="408"') == 2)
        assert metric(server, "queue_bytes") == 0
        raw.read_on(unread)
        assert raw.outcome(unread).startswith("DEADLINE_EXCEEDED a reply was not read")
        raw.send(idle, b"", end=True)
        assert raw.outcome(idle) == "OK "


@pytest.mark.slow
def test_connections_and_calls_have_limits(grpc_server, mode, png):
    workers = 2 if mode == "workers" else 1
    with grpc_server("--max-connections", 3, "--max-calls", 2) as server, ExitStack() as stack:
        clients = []
        # Enough to fill each worker, however the kernel deals them out.
        for _ in range(60):
            with suppress(ConnectionError):
                clients.append(stack.enter_context(server.connect()))
        assert len(clients) == 3 * workers
        watches = [(raw, raw.start(WATCH, framed(b""), end=True)) for raw in clients]
        for raw, stream in watches:
            while not (raw.replies[stream] or raw.outcomes):
                raw.receive()
        refused = [outcome for raw in clients for outcome in raw.outcomes.values()]
        assert refused == ["UNAVAILABLE there are too many calls; try again shortly"] * workers
        for raw in clients:
            assert raw.outcome(raw.start(INFER, framed(infer_request(png)), end=True)) == "OK "
        stack.close()
        assert server.channel.unary_unary(CHECK)(b"", wait_for_ready=True, timeout=60)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["alone"], indirect=True)
def test_a_stream_that_cannot_be_ended_still_counts_as_a_call(grpc_server, png):
    with grpc_server("--upload-timeout", 0.5, "--max-calls", 1) as server, server.connect() as raw:
        with server.connect() as unread:
            unread.start(STREAM, framed(infer_request(png, id="x" * 10**5)))
            eventually(lambda: metric(server, 'requests_total{route="grpc",status="408"'))
            assert "too many calls" in raw.outcome(raw.start(STREAM, end=True))
        eventually(lambda: raw.outcome(raw.start(STREAM, end=True)) == "OK ")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["alone"], indirect=True)
def test_an_idle_connection_is_closed_unless_it_has_a_call(grpc_server):
    with grpc_server("--keep-alive", 2) as server, server.connect() as busy:
        stream = busy.start(STREAM)
        with server.connect() as idle, pytest.raises(ConnectionError):
            while True:
                idle.receive()
        busy.send(stream, b"", end=True)
        assert busy.outcome(stream) == "OK "
