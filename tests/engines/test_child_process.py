"""What a child process is given, what it returns, and how it ends."""

import os
import signal
import subprocess
import sys
import time

import pytest

from dfbnet.engines.child_process import ChildError, ChildProcess, reply

# It would print its line twice if the child ran it again.
SCRIPT = """
from dfbnet.engines.child_process import ChildProcess, reply
print("the script runs", flush=True)
with ChildProcess(reply, arguments=["importlib.util:find_spec", "in_working_folder"]) as child:
    print(child.receive())
"""


def call(function, *arguments, **options):
    with ChildProcess(reply, arguments=(function, *arguments), **options) as child:
        return child.receive()


def write_to(link, text, descriptor):
    os.write(descriptor, text)
    link.send("written")
    link.recv()


def ignore_sigterm(link):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    link.send("ready")
    time.sleep(600)


def test_a_child_gets_descriptors_and_arguments_that_its_command_line_does_not_show():
    readable, writable = os.pipe()
    with ChildProcess(write_to, writable, arguments=[b"a secret"]) as child:
        assert (child.receive(), os.read(readable, 100)) == ("written", b"a secret")
        shown = subprocess.check_output(["ps", "-ww", "-o", "args=", "-p", str(child.pid)])
        assert (b"write_to" in shown, b"secret" in shown) == (True, False)
    assert not child.is_alive()
    for descriptor in (readable, writable):
        os.close(descriptor)


def test_a_child_has_no_api_key_and_one_thread_unless_it_needs_more(monkeypatch):
    monkeypatch.setenv("DFBNET_API_KEY", "secret")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "4")
    assert call("os:getenv", "DFBNET_API_KEY") is None
    assert call("os:getenv", "OPENBLAS_NUM_THREADS") == "1"
    assert call("os:getenv", "OPENBLAS_NUM_THREADS", single_threaded=False) == "4"


def test_a_child_neither_runs_the_script_again_nor_imports_from_the_working_folder(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (working := tmp_path / "working").mkdir()
    (working / "in_working_folder.py").touch()
    printed = subprocess.check_output([sys.executable, script], cwd=working, text=True)
    assert printed.splitlines() == ["the script runs", "None"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((os.stat, "/no such file"), "No such file"),
        (("no_such_library:main",), "it needs no_such_library, which a serving-only install lacks"),
        ((sys.exit, 3), "its process ended with status 3"),
    ],
)
def test_a_failed_call_says_why(given, message):
    with pytest.raises(ChildError, match=message):
        call(*given)


def test_a_child_that_does_not_stop_in_time_is_killed():
    child = ChildProcess(ignore_sigterm, seconds_to_stop=0.1)
    child.receive()
    assert child.stop() == -signal.SIGKILL
