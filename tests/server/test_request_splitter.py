"""Where a connection's bytes are cut, however they arrive."""

import pytest

from dfbnet.server.core.errors import BadRequestError
from dfbnet.server.http.errors import HeadersTooLargeError
from dfbnet.server.http.request_splitter import RequestSplitter
from support.raw_http import post

GET = b"GET / HTTP/1.1\r\n\r\n"
CHUNKED = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n"
# It looks like headers, and must arrive untouched.
BODY = b"\r\nUpgrade: h2c\r\n\r\n"


def feed(splitter, data, step):
    passed = b""
    for start in range(0, len(data), step):
        splitter.buffer += data[start : start + step]
        passed += b"".join(splitter.parts())
    return passed


@pytest.mark.parametrize("step", [1, 2, 3, 7, 1000])
def test_each_request_goes_on_alone_and_without_its_upgrade(step):
    offer = post("/", BODY, "Connection: Upgrade", "upGRADE: h2c")
    splitter = RequestSplitter()
    passed = [feed(splitter, GET + offer + b"\r\n" + GET + CHUNKED, step)]
    while splitter.buffer:
        splitter.unanswered -= 1
        passed.append(b"".join(splitter.parts()))
    assert passed == [GET, post("/", BODY, "Connection: Upgrade"), GET, CHUNKED]
    assert splitter.is_idle


def test_few_requests_slip_in_behind_a_chunked_one():
    assert len(feed(RequestSplitter(), CHUNKED * 5000, 2**20)) < 9000


@pytest.mark.parametrize("step", [1000, 2**20])
def test_the_limit_on_headers_is_exact(step):
    def request(size):
        return post("/", b"", "Cookie: " + "a" * (size - len(post("/", b"", "Cookie: "))))

    assert feed(RequestSplitter(), request(2**16), step) == request(2**16)
    with pytest.raises(HeadersTooLargeError):
        feed(RequestSplitter(), request(2**16 + 1), step)


@pytest.mark.parametrize("data", [b"junk\n", b"CONNECT example:1 HTTP/1.1\r\n\r\n"])
def test_other_protocols_are_refused(data):
    with pytest.raises(BadRequestError):
        feed(RequestSplitter(), data, 1000)
