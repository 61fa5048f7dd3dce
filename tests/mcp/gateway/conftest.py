from contextlib import ExitStack

import pytest

from tests.mcp.gateway.team import Team


@pytest.fixture
def team(tmp_path):
    with ExitStack() as stack:
        yield Team(f"sqlite:///{tmp_path}/ledger.db", stack)


@pytest.fixture
def teams(ledger):
    """The same, once on each database."""
    with ExitStack() as stack:
        yield Team(ledger, stack)


@pytest.fixture(params=["auto", "legacy"])
def mode(request):
    return request.param
