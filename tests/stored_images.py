"""Images as they are stored for a batch job: in shards, and in a real S3 server on loopback."""

import csv
import errno
import io
import json
import logging
import os
import tarfile
import threading
import zipfile
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from helpers import run


def tar_of(files, mode="w"):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=mode) as tar:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return content.getvalue()


def zip_of(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def parquet_of(columns, metadata=None, **options):
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.table(columns, metadata=metadata), content := io.BytesIO(), **options)
    return content.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def close_folder(monkeypatch, name):
    """Permissions would not keep root out."""
    scandir = os.scandir

    def refusing(path="."):
        if not isinstance(path, int) and Path(path).name == name:
            raise PermissionError(errno.EACCES, "Permission denied", os.fspath(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)


def read_rows(path):
    """By file. It fails if one has two rows."""
    if (path := Path(path)).suffix == ".parquet":
        from pyarrow import parquet

        rows = parquet.read_table(path).to_pylist()
    elif path.suffix == ".csv":
        rows = list(csv.DictReader(io.StringIO(path.read_text("utf-8"))))
    else:
        rows = list(map(json.loads, path.read_bytes().splitlines()))
    assert len({row["file"] for row in rows}) == len(rows)
    return {row["file"]: row for row in rows}


def classify(*arguments, status=0):
    """The summary of a job."""
    return json.loads(run("dfbnet", "classify", *arguments, "--json", status=status).stdout)


class _WebHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.requests.append(self.path)
        content = site.files.get(self.path)
        status, headers = site.faults.pop(0) if site.faults else (200, {})
        if content is None or status != 200:
            status, content = 404 if status == 200 else status, b""
        elif site.has_ranges and (span := self.headers["Range"]):
            start, end = map(int, span.removeprefix("bytes=").split("-"))
            status, headers = 206, {"Content-Range": f"bytes {start}-{end}/{len(content)}"}
            content = content[start : end + 1]
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def web_site():
    """It has `files` by their exact paths and queries, and first answers with its `faults`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _WebHandler) as site:
        site.files, site.faults, site.requests, site.has_ranges = {}, [], [], True
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()


class Bucket:
    """moto, behind a layer that notes each request and fails those that a test chooses."""

    def __init__(self):
        from moto.server import create_backend_app

        self._moto = create_backend_app("s3")
        self.requests = []
        # Given a method, a path and a query: a status, "cut" for half an answer, or None.
        self.fault = lambda *_: None

    def __call__(self, environment, start):
        request = [environment[key] for key in ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING")]
        self.requests.append(request)
        if not (fault := self.fault(*request)):
            return self._moto(environment, start)
        if fault == "cut":
            environment["werkzeug.socket"].shutdown(0)
            return [b"".join(self._moto(environment, start))[:10]]
        code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}[fault]
        start(f"{fault} {code}", [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]

    def put(self, files):
        for key, content in files.items():
            self.client.put_object(Bucket="bucket", Key=key, Body=content)

    def get(self, key):
        return self.client.get_object(Bucket="bucket", Key=key)["Body"].read()

    def reads(self, prefix):
        """The keys that were asked for since the last call."""
        requests, self.requests, start = self.requests, [], f"/bucket/{prefix}"
        gets = (path for method, path, _ in requests if method == "GET")
        return [path.removeprefix(start) for path in gets if path.startswith(start)]


@contextmanager
def s3_bucket(monkeypatch, page):
    """`s3://bucket`, for commands that start from now on. Its listings have pages of this size."""
    import boto3
    from moto.s3.models import s3_backends
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, bucket := Bucket(), threaded=True)
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        # s3fs has retries of its own, and botocore's would only add seconds.
        "AWS_MAX_ATTEMPTS": "1",
        "MOTO_S3_DEFAULT_MAX_KEYS": str(page),
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        bucket.client = boto3.Session().client("s3")
        bucket.client.create_bucket(Bucket="bucket")
        yield bucket
    finally:
        server.shutdown()
        s3_backends.reset()
