"""Two replicas on a local Ray cluster, of which one is killed under load. Writes what was seen."""

import json
import os
import signal
import socket
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import ray
from ray import serve

from dfbnet.server.ray_serve import application

bundle, image = sys.argv[1], Path(sys.argv[2]).read_bytes()
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
ray.init(address="local", num_cpus=3, num_gpus=0, include_dashboard=False, log_to_driver=False)
serve.start(http_options={"host": "127.0.0.1", "port": port})
os.environ["DFBNET_API_KEY"] = "sesame"
serve.run(application({"bundles": bundle, "replicas": "2", "gpus_per_replica": "0"}))


def replicas():
    controller = serve.context._get_global_client()
    (app,) = controller.get_serve_details()["applications"].values()
    return {
        item["pid"]
        for item in app["deployments"]["dfbnet"]["replicas"]
        if item["state"] == "RUNNING"
    }


def load():
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
        without_a_key.add(client.get("/model").status_code)
        client.headers["X-API-Key"] = "sesame"
        while not stop.is_set():
            response = client.post("/classify?thresholds=0,0,0", content=image)
            seen.append(response.json()["label"] if response.status_code == 200 else "failed")


def wait_until(condition):
    ends = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < ends
        time.sleep(0.1)


seen, without_a_key, stop = [], set(), threading.Event()
clients = [threading.Thread(target=load, daemon=True) for _ in range(4)]
try:
    for thread in clients:
        thread.start()
    wait_until(lambda: len(seen) > 50)
    first = replicas()
    os.kill(min(first), signal.SIGKILL)
    at_the_kill = len(seen)
    wait_until(lambda: len(now := replicas()) == 2 and now != first)
    stop.set()
    for thread in clients:
        thread.join()
    report = {
        "replicas": len(first),
        "without_a_key": [*without_a_key],
        "before": Counter(seen[:50]),
        "after": Counter(seen[at_the_kill:]),
    }
    Path(sys.argv[3]).write_text(json.dumps(report))
finally:
    serve.shutdown()
    ray.shutdown()
