"""Each option of `serve` either works on Ray Serve or is refused. No cluster is started."""

import json
import subprocess
import sys

import pytest

from dfbnet.engines.errors import DfbnetError
from dfbnet.server.settings import Address


@pytest.mark.parametrize(
    "name", [*Address.model_fields, "max_connections", "max_calls", "allow_uncertified"]
)
def test_an_option_that_could_have_no_effect_is_refused(name):
    from dfbnet.server.ray_serve import application

    with pytest.raises(DfbnetError, match=f"{name} is not supported on Ray Serve: "):
        application({"bundles": "unused", "allow_unauthenticated": "true", name: "1"})


@pytest.mark.slow
def test_a_replica_logs_as_json(bundle):
    code = f"""
import logging
from dfbnet.server.ray_serve import Replica, RaySettings
Replica(RaySettings(bundles={str(bundle)!r}, device="cpu", log_json="true"))
logging.getLogger("dfbnet.server").info("Request")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert json.loads(done.stderr.splitlines()[-1])["message"] == "Request"
