import os
import tempfile
from pathlib import Path

import pytest
from sandbox.app import PLAIN_USER, App

from callgate.sandbox import workspace_path


@pytest.fixture(autouse=True)
def needs_bubblewrap(bubblewrap):
    """Every test in this folder does."""


@pytest.fixture(scope="session", params=["root", "plain"])
def process(request):
    if request.param == "root" and os.geteuid() != 0:
        pytest.skip("the tests aren't running as root")
    app = App(0 if request.param == "root" else os.geteuid() or PLAIN_USER)
    yield app
    app.close()


@pytest.fixture
def outside(process):
    """A folder that the application's user can change. `tmp_path` is closed to a plain user under root."""
    with tempfile.TemporaryDirectory() as name:
        os.chown(name, process.uid, -1)
        os.chmod(name, 0o755)
        Path(name, "secret.txt").write_text("the host's secret")
        os.chown(Path(name, "secret.txt"), process.uid, -1)
        yield Path(name)


@pytest.fixture
def app(process, outside):
    process.root = outside / "workspaces"
    return process


@pytest.fixture
def folder(app):
    return workspace_path(app.root, "c1")
