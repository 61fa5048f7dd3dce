from contextlib import ExitStack

import pytest
from service.rig import Desk, client, in_thread, new_key

from callgate.service import create_app


class Site(Desk):
    """A help desk, served. `app` and `lead` are clients with a key each."""

    def __init__(self, ledger, stack):
        super().__init__(ledger)
        self._stack = stack
        stack.enter_context(self.gate)

    def serve(self, app=None, **options):
        self.url = self._stack.enter_context(in_thread(create_app(app or self.agent, **options)))
        self._stack.callback(self.release.set)
        self.app, self.lead = self.holder(), self.holder("lee", "approve", ["lead"])
        return self

    def holder(self, *grants, **options):
        return client(self.url, new_key(self.gate, *grants, **options)[1])

    def start(self, message, by=None, headers=None, **more):
        return (by or self.app).post("/v1/runs", json={"message": message, "user": "u1", **more}, headers=headers)

    def waiting_call(self, by=None, **more):
        return self.start("critical", by, **more).json()["waiting"][0]

    def status(self, run_id):
        return self.gate.get_run_sync(run_id).status


@pytest.fixture
def desks():
    with ExitStack() as stack:
        yield lambda ledger: Site(ledger, stack)


@pytest.fixture
def desk(desks, tmp_path):
    """Not served yet."""
    return desks(f"sqlite:///{tmp_path}/ledger.db")


@pytest.fixture
def site(desk):
    return desk.serve()


@pytest.fixture
def pair(desks, ledger):
    """Two instances on one ledger, once on each database."""
    return desks(ledger).serve(), desks(ledger).serve()
