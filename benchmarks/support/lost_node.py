"""`dfbnet classify --ray` on a local cluster of two nodes, of which one is killed halfway.

The images come from a server on loopback, which counts each read, and so knows when that is.
"""

import json
import os
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from time import monotonic
from typing import Annotated

import typer

from dfbnet.engines.images.folders import find_images
from support.local_ray import local_ray


class ImageServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, images: list[Path]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.images = images
        self.reads: list[int] = []
        self.is_halfway = threading.Event()
        self.urls = [f"http://127.0.0.1:{self.server_port}/{n}" for n in range(len(images))]


class _Handler(BaseHTTPRequestHandler):
    server: ImageServer

    def do_GET(self) -> None:
        self.server.reads.append(number := int(self.path[1:]))
        if 2 * len(self.server.reads) >= len(self.server.images):
            self.server.is_halfway.set()
        content = self.server.images[number].read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *args: object) -> None:
        pass


def lost_node(
    bundle: Path,
    data: Annotated[Path, typer.Option(help="Images.")],
    out: Annotated[
        Path, typer.Option(help="A .jsonl file, whose URLs end in the images' numbers.")
    ],
) -> None:
    """Kill one of two Ray nodes halfway through a job, and count each image's rows."""
    with local_ray() as environment, ImageServer(find_images(data)) as server:
        # Before Ray is imported, as it reads some of them then.
        os.environ.update(environment)
        from ray.cluster_utils import Cluster

        threading.Thread(target=server.serve_forever, daemon=True).start()
        (listed := Path(environment["HOME"], "images.txt")).write_text("\n".join(server.urls))
        node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2**30}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            doomed = cluster.add_node(**node)
            command = [sys.executable, "-m", "dfbnet.cli", "classify", listed, "--bundle", bundle]
            started = monotonic()
            with subprocess.Popen(
                [*map(str, command), "--out", str(out), "--ray", "--json"],
                env=os.environ | {"RAY_ADDRESS": cluster.address},
                stdout=subprocess.PIPE,
            ) as job:
                while not server.is_halfway.wait(0.1):
                    assert job.poll() is None, "the job ended early"
                cluster.remove_node(doomed, allow_graceful=False)
                killed_after = monotonic() - started
                summary = json.loads(job.communicate()[0])
            seconds = monotonic() - started
        finally:
            cluster.shutdown()
            server.shutdown()
    rows = Counter(json.loads(line)["file"] for line in out.read_text().splitlines())
    report = {
        "images": len(server.urls),
        "with_exactly_one_row": sum(rows[url] == 1 for url in server.urls),
        "read_again": len(server.reads) - len(set(server.reads)),
        "killed_after_seconds": round(killed_after),
        "seconds": round(seconds),
        "summary": summary,
    }
    print(json.dumps(report, indent=2))
