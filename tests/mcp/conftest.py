import itertools

import pytest

from callgate.mcp import connect
from tests.mcp.rig import Raw


@pytest.fixture
def raws(tmp_path):
    """Makes raw servers. None is left hanging."""
    numbers, made = itertools.count(), []

    def make(*tools, **plan):
        made.append(Raw(tmp_path / f"raw{next(numbers)}", *tools, **plan))
        return made[-1]

    yield make
    for raw in made:
        raw.release()


@pytest.fixture
def connected():
    """Connects to servers given as keywords, and stops them afterwards."""
    made = []

    def make(**servers):
        made.append(connect({"mcpServers": servers}))
        return made[-1]

    yield make
    for servers in made:
        servers.close()
