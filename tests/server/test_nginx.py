"""Behind a real nginx."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from urllib.parse import urljoin

import grpc
import httpx
import pytest
from chromium import CHROMIUM, OFFLINE
from playwright.sync_api import expect, sync_playwright
from probes import CLOSE
from raw_grpc import CHECK, INFER, STREAM, infer_request

from dfbnet.server.listening import free_port
from helpers import encode, eventually, is_refused, serving

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
KEY = {"x-api-key": "sesame"}
# The usual ways to put a server under a prefix. All but the last strip it.
LOCATIONS = {
    "slashes": "location /vision/ { proxy_pass UPSTREAM/; }",
    "no slash": "location /vision { proxy_pass UPSTREAM/; }",
    "rewrite": "location /vision { rewrite ^/vision/?(.*) /$1 break; proxy_pass UPSTREAM; }",
    "kept": "location /vision { proxy_pass UPSTREAM; }",
}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not NGINX, reason="nginx is not installed")]


@pytest.fixture
def nginx(tmp_path):
    @contextmanager
    def start(directives, upstream, protocol=""):
        port, config = free_port("127.0.0.1", 0), tmp_path / "nginx.conf"
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        config.write_text(f"""
            daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
                access_log off; client_max_body_size 100m; absolute_redirect off;
                {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                server {{
                    listen 127.0.0.1:{port} {protocol};
                    {directives.replace("UPSTREAM", upstream)}
                }}
            }}""")
        with subprocess.Popen([NGINX, "-p", tmp_path, "-c", config, "-e", "stderr"]) as process:
            try:
                eventually(lambda: process.poll() is not None or not is_refused(port))
                address = f"http://127.0.0.1:{port}"
                with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                    yield client
            finally:
                process.terminate()

    return start


@pytest.fixture(scope="module")
def servers(bundle):
    """By whether they are told the prefix."""
    port = free_port("127.0.0.1", 0)
    with (
        serving(bundle, "--api-key", "sesame", "--grpc-port", port) as untold,
        serving(bundle, "--path-prefix", "/vision") as told,
    ):
        addresses = (f"http://127.0.0.1:{item.server.port}" for item in (untold, told))
        yield dict(zip(("untold", "told"), addresses, strict=True), grpc=f"127.0.0.1:{port}")


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize("buffering", ["on", "off"])
def test_an_early_refusal_arrives_as_it_was_sent(nginx, servers, version, buffering):
    directives = f"proxy_http_version {version}; proxy_request_buffering {buffering};"
    with nginx(f"{directives} location / {{ proxy_pass UPSTREAM; }}", servers["untold"]) as client:
        for path, headers, megabytes, code in [
            ("/classify", {}, 4, "unauthorised"),
            ("/classify", KEY, 34, "too_large"),
            ("/other", KEY, 4, "not_found"),
        ] * 5:
            # nginx may drop a connection that it had promised to keep, if a body was unread.
            reply = client.post(path, content=bytes(megabytes * 2**20), headers=headers | CLOSE)
            assert f'"code":"{code}"' in reply.text


@pytest.mark.parametrize(
    ("location", "server"),
    [(name, "told") for name in LOCATIONS] + [(name, "untold") for name in [*LOCATIONS][:-1]],
)
def test_redirects_and_links_keep_the_clients_scheme_host_and_prefix(
    nginx, servers, location, server
):
    outside = "https://public.example"
    with nginx(f"proxy_redirect off; {LOCATIONS[location]}", servers[server]) as client:

        def follow(url):
            """As if through a balancer that ends TLS."""
            assert url.startswith(f"{outside}/vision")
            reply = client.get(url.removeprefix(outside), headers=KEY)
            if reply.has_redirect_location:
                return follow(urljoin(url, reply.headers["location"]))
            assert reply.status_code == 200, url
            return url, reply

        for path in ("/model/?model=tiny-fp32", "/health/ready/", "/v2/", "/docs/"):
            expected = f"{outside}/vision{re.sub(r'/(?=[?]|$)', '', path)}"
            assert follow(f"{outside}/vision{path}")[0] == expected
        # With no slash and no flag, it takes the page's script.
        for path in ("/", "/docs", "/redoc", *([""] if server == "told" else [])):
            url, page = follow(f"{outside}/vision{path}")
            for base in re.findall(r'<base href="(.*?)"', page.text):
                url = urljoin(url, base)
            links = re.findall(r'(?:href|src|spec-url)="(?!data:)(.*?)"', page.text)
            assert len([follow(urljoin(url, link)) for link in links]) > 1
        url, schema = follow(f"{outside}/vision/openapi.json")
        (root,) = schema.json()["servers"]
        follow(f"{urljoin(url, root['url']).rstrip('/')}/model")


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_pages_work_where_the_server_does_not_know_the_prefix(nginx, servers):
    with nginx(LOCATIONS["no slash"], servers["untold"]) as client, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        page = browser.new_page(base_url=str(client.base_url), extra_http_headers=KEY)
        page.goto("/vision", wait_until="commit")
        expect(page.locator("#curl")).to_contain_text("/vision/classify", timeout=30_000)
        page.goto("/vision/docs")
        page.get_by_text("/health/live", exact=True).click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response(re.compile("health/live")) as reply:
            page.get_by_role("button", name="Execute").click()
        assert reply.value.status == 200


def test_grpc_goes_through(nginx, servers, pixels):
    request, key = infer_request(encode(pixels[0]) + bytes(4 * 2**20)), tuple(KEY.items())
    with (
        nginx("location / { grpc_pass UPSTREAM; }", servers["grpc"], "http2") as client,
        grpc.insecure_channel(f"127.0.0.1:{client.base_url.port}") as channel,
    ):
        assert channel.unary_unary(CHECK)(b"") == b"\x08\x01"
        reply = channel.unary_unary(INFER)(request, metadata=key)
        replies = channel.stream_stream(STREAM)(iter([request] * 3), metadata=key)
        assert [b"label" in item for item in (reply, *replies)] == [True] * 4
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            channel.unary_unary(INFER)(request)
