"""Images and shards over HTTP, from a server on loopback."""

import asyncio
import random
import time
from email.utils import formatdate

import pytest

from dfbnet.engines import DfbnetError, web
from dfbnet.engines.errors import ImageTooLargeError, UnreadableError
from dfbnet.engines.images import source_file
from dfbnet.engines.images.source_file import Skipped, SourceFile, StorageError
from dfbnet.engines.sources.archives import members
from dfbnet.engines.sources.listing import find_sources
from dfbnet.engines.sources.sampling import shuffled_images
from stored_images import tar_of, web_site

SIGNED = "?Credential=a%2Fb%2f~%7E&filter[0]=*&Signature=secret%3D%2B/"


@pytest.fixture
def site():
    with web_site() as running:
        yield running


@pytest.fixture
def waits(monkeypatch):
    seconds, sleep = [], asyncio.sleep
    monkeypatch.setattr(web.asyncio, "sleep", lambda wait: seconds.append(wait) or sleep(0))
    return seconds


def fetch(url):
    return SourceFile.found(url, url, None).read_bytes()


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("name", ["a.tar", "download"])
def test_a_signed_shard_is_read_as_one(site, has_ranges, name):
    files = {f"{n}.jpg": random.Random(n).randbytes(3 << 20) for n in range(4)}
    site.files[f"/{name}{SIGNED}"], site.has_ranges = tar_of(files), has_ranges
    (source,) = find_sources(f"{site.url}/{name}{SIGNED}")
    assert source.file.kind == "archive"
    found = members(source.file, lambda member: not member.name.endswith("1.jpg"))
    assert [member.content for member in found] == [files[f"{n}.jpg"] for n in (0, 2, 3)]


def test_lists_and_ranges_may_have_a_query(site):
    site.files = {"/d/list.txt?a=b/c": b"0.tar?x=1\n\xc3\xa9 1.jpg", "/d/%C3%A9%201.jpg": b"one"}
    site.files |= {f"/d/{n}.tar?x=1": tar_of({"0.jpg": b"%d" % n}) for n in range(2)}
    for source, contents in {"list.txt?a=b/c": b"one", "{0..1}.tar?x=1": b"1"}.items():
        sample = shuffled_images(f"{site.url}/d/{source}")
        assert {file.read_bytes() for file in sample} == {b"0", contents}


def test_a_redirect_is_followed_as_it_is_written(site):
    site.files[f"/b.jpg{SIGNED}"] = b"image"
    site.faults.append((302, {"Location": f"/b.jpg{SIGNED}"}))
    assert fetch(f"{site.url}/a.jpg") == b"image"


def test_a_busy_server_is_asked_again_when_it_says(site, waits):
    site.files["/a.jpg"], later = b"image", formatdate(time.time() + 100, usegmt=True)
    site.faults += [(429, {"Retry-After": 30}), (503, {"Retry-After": later}), (502, {})]
    assert fetch(f"{site.url}/a.jpg") == b"image"
    assert (waits[0], waits[1] > 30, waits[2] < 2) == (30, True, True)


@pytest.mark.parametrize(
    ("fault", "requests", "kind", "cause"),
    [
        ((403, {}), 1, UnreadableError, "403 Forbidden; check the URL's signature"),
        ((503, {"Retry-After": "soon"}), 6, StorageError, "503 Service Unavailable"),
        ((429, {"Retry-After": 3600}), 1, StorageError, "429 Too Many Requests"),
    ],
)
def test_a_refusal_is_named_without_the_secrets(site, waits, fault, requests, kind, cause):
    site.faults += [fault] * 99
    url = site.url.replace("//", "//user:secret@") + f"/a.jpg{SIGNED}"
    with pytest.raises(UnreadableError, match=cause) as reading:
        fetch(url)
    assert (reading.type, len(site.requests)) == (kind, requests)
    with pytest.raises(DfbnetError, match=cause) as finding:
        find_sources(url)
    assert "secret" not in f"{reading.value} {finding.value}"


def test_a_download_that_is_cut_short_is_no_image(site):
    site.files["/a.jpg"] = b"half"
    site.faults.append((200, {"Content-Length": 8}))
    with pytest.raises(StorageError):
        fetch(f"{site.url}/a.jpg")


def test_a_file_of_unknown_size_is_not_fetched_whole_to_be_refused(site, monkeypatch):
    monkeypatch.setattr(source_file, "_SNIFF_ABOVE_BYTES", 1000)
    monkeypatch.setattr(source_file, "MAX_FILE_BYTES", 3000)
    site.files = {"/film": bytes(9000), "/a.jpg": bytes(9000), "/b.jpg": bytes(2000)}
    site.files["/shard"] = tar_of({"0.jpg": b""})
    for name, kind in {
        "film": Skipped,
        "a.jpg": ImageTooLargeError,
        "shard": UnreadableError,
    }.items():
        with pytest.raises(kind):
            fetch(f"{site.url}/{name}")
    assert fetch(f"{site.url}/b.jpg") == bytes(2000)
