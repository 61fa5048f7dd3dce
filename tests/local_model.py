"""A real llama.cpp server with GPT-2, as scripts/local_model/prepare.sh leaves it."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest
from servers import CACHE, missing

NAME = "gpt2"
SCRIPTS = Path(__file__).parents[1] / "scripts" / "local_model"


@contextmanager
def local_model():
    """Yields the base URL, ending in /v1, which serves for all three formats."""
    installed = shutil.which("llama-server") or (CACHE / "llama/bin/llama-server").exists()
    if not (installed and (CACHE / f"{NAME}.gguf").exists()):
        missing(f"The local model (LOCAL_MODEL={NAME} scripts/local_model/prepare.sh)")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        environment = {**os.environ, "CALLGATE_TEST_CACHE": str(CACHE), "LOCAL_MODEL": NAME}
        # Its threads wait for each other at every layer, which is very slow while other tests have the cores.
        command = [SCRIPTS / "serve.sh", str(port), "--threads", "1"]
        server = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        try:
            deadline = time.monotonic() + 90
            while not _ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    pytest.fail(f"llama-server didn't start:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()
            server.wait()


def _ready(port):
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=2)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except OSError:
        return False
