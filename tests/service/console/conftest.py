from contextlib import ExitStack

import pytest
from service.console.desk import POLICY, Visitor, new_key, serving, tools

from callgate.service import create_app


@pytest.fixture
def effects():
    return []


@pytest.fixture
def gate(gates, effects):
    return gates(tools(effects), POLICY)


@pytest.fixture
def sqlite_gate(sqlite_gates, effects):
    return sqlite_gates(tools(effects), POLICY)


class Sites(ExitStack):
    def serve(self, app, **options):
        """The console's URL."""
        return self.enter_context(serving(create_app(app, **options))) + "/console"

    def visitor(self, base, headers=None):
        visitor = Visitor(base, headers)
        self.callback(visitor.http.close)
        return visitor

    def signed_in(self, base, gate, **key):
        visitor = self.visitor(base)
        assert visitor.sign_in(new_key(gate, **key)).status_code == 303
        return visitor


@pytest.fixture
def sites():
    """Ask for it after the gate, so that the servers stop first."""
    with Sites() as stack:
        yield stack
