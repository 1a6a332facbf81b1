"""Exits with 0 if the server in this container is ready."""

import os
import sys
from http.client import HTTPConnection

port = os.environ.get("DFBNET_PORT", "")
connection = HTTPConnection("127.0.0.1", int(port) if port.isdecimal() else 8000, timeout=4)
connection.request("GET", "/health/ready")
sys.exit(connection.getresponse().status != 200)
