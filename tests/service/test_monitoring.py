"""The liveness route, and the gauges that Prometheus scrapes."""

import pytest
from fastapi.testclient import TestClient
from service.rig import new_key

from callgate import Deferred, LedgerError, User, allow, ask, tool
from callgate.service import create_app


@tool(effect="write")
def pay(how: str) -> Deferred:
    """Pay."""
    if how.startswith("unknown"):
        raise OSError
    return Deferred()


def test_the_service_is_alive_while_it_is_not_ready(sqlite_gates, monkeypatch):
    async def out(work):
        raise LedgerError("The ledger is out.")

    app = create_app(sqlite_gates([]))
    with TestClient(app) as web:
        assert [web.head(path).status_code for path in ("/livez", "/healthz")] == [200, 200]
        with monkeypatch.context() as patch:
            patch.setattr(app.state.service.ledger, "read", out)
            assert [web.get(path).status_code for path in ("/livez", "/healthz")] == [200, 503]
        web.portal.call(app.state.service.worker.stop)
        assert [web.get(path).status_code for path in ("/livez", "/healthz")] == [200, 503]


def test_gauges_have_the_number_and_age_of_the_calls_in_the_keys_tenant(gates, pass_time):
    gate = gates([pay], [allow("pay"), ask("pay", when='args.how.startsWith("waiting")')])
    for tenant in (None, "acme"):
        for how in ("waiting", "deferred", "deferred too", *["unknown"] * (tenant is None)):
            assert how.startswith(gate.call_sync("pay", {"how": how}, user=User("u1", tenant=tenant)).state)
        pass_time(1000)

    def scrape(tenant):
        response = web.get(
            "/v1/metrics", headers={"Authorization": f"Bearer {new_key(gate, 'p', 'audit', (), tenant)[1]}"}
        )
        assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
        samples = dict(line.split() for line in response.text.splitlines() if not line.startswith("#"))
        return [
            [
                float(samples[f'callgate_calls_{name}{{state="{state}"}}'])
                for state in ("waiting", "unknown", "deferred")
            ]
            for name in ("open", "oldest_age_seconds")
        ]

    with TestClient(create_app(gate)) as web:
        assert scrape(None) == [[2, 1, 4], pytest.approx([2000] * 3, abs=300)]
        assert scrape("acme") == [[1, 0, 2], pytest.approx([1000, 0, 1000], abs=300)]
        assert scrape("globex") == [[0, 0, 0], [0, 0, 0]]
