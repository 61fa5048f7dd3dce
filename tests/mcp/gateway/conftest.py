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


@pytest.fixture
def ledgers_mode(ledger):
    """The current revision on one database, and the older ones on the other."""
    return "auto" if ledger.startswith("sqlite") else "legacy"


@pytest.fixture(params=["auto", "legacy"])
def mode(request):
    return request.param
