"""Where rows live (a device), and what executes a graph on them (a back end)."""

import os

# ONNX Runtime's official builds report to Microsoft unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
