from contextlib import AsyncExitStack

import httpx2
import pytest
from fastapi import Request
from issuer import Issuer
from service.rig import new_key

from callgate.service import create_app
from callgate.service.mcp_users import mcp_user


class Door:
    """The service in this event loop, with one more route, which says whom `/mcp` would take its caller for."""

    def __init__(self, gate, **options):
        self.gate, self.api = gate, create_app(gate, **options)

        @self.api.post("/v1/who", include_in_schema=False)
        async def who(request: Request):
            return (await mcp_user(request)).as_dict()

    def key(self, name="alice", scopes="mcp", roles=(), tenant=None, **options):
        return new_key(self.gate, name, scopes, roles, tenant, **options)[1]

    async def send(self, method, path, bearer=None, headers=(), *, source="192.0.2.1", app=None, **more):
        """`source` is the address that the app is told. No socket is opened."""
        headers = [*httpx2.Headers(headers).raw, *([] if bearer is None else [("Authorization", f"Bearer {bearer}")])]
        transport = httpx2.ASGITransport(app or self.api, client=(source, 1))
        async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1", trust_env=False) as client:
            return await client.request(method, path, headers=headers, **more)

    async def who(self, bearer=None, headers=(), **more):
        return await self.send("POST", "/v1/who", bearer, headers, **more)

    async def user(self, bearer=None, headers=(), **more):
        response = await self.who(bearer, headers, **more)
        assert response.status_code == 200, response.text
        return {name: value for name, value in response.json().items() if name != "ip"}


@pytest.fixture
async def doors(sqlite_gates):
    async def make(**options):
        door = Door(sqlite_gates([]), **options)
        await stack.enter_async_context(door.api.state.service.running())
        return door

    async with AsyncExitStack() as stack:
        yield make


@pytest.fixture
def issuer():
    with Issuer("/realms/staff") as running:
        yield running
