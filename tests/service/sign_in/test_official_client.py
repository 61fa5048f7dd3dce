"""The official Python client signs in to the gateway, through an identity provider on loopback."""

import json

import httpx2
from fastapi import FastAPI
from mcp import Client
from mcp.client.oauth import BrowserAuth
from service.rig import callgate, client, in_process, in_thread

from callgate import Context, allow, tool
from callgate.service import OAuth, create_app

APP = '''
from callgate import Context, Gate, tool


@tool(effect="read", trusted=True)
def whoami(ctx: Context) -> dict:
    """Say who is calling."""
    return ctx.user.as_dict()


gate = Gate([whoami], None, "sqlite:///ledger.db")
'''


async def browse(url):
    """Be the person's browser, which goes to the provider and back to the client."""
    async with httpx2.AsyncClient(follow_redirects=True, trust_env=False, verify=False) as browser:
        (await browser.get(url)).raise_for_status()


async def sign_in_and_ask(url, mode="auto"):
    async with Client(url, auth=BrowserAuth("tests", open_url=browse), mode=mode) as person:
        result = await person.call_tool("whoami", {})
    assert not result.is_error, result
    return json.loads(result.content[0].text)


async def test_two_people_of_two_tenants_sign_in_to_the_served_gateway(issuer, tmp_path):
    (tmp_path / "app.py").write_text(APP, encoding="utf-8")
    claims = ("--oauth-user-claim", "upn", "--oauth-roles-claim", "realm_access.roles", "--oauth-tenant-claim", "org")
    oauth = ("--oauth-issuer", issuer.issuer, "--oauth-scope", "mcp", "--oauth-attribute-claim", "team", *claims)
    with in_process(callgate("serve", "app.py", "--port", 0, *oauth), tmp_path / "log", cwd=tmp_path) as (_, served):
        url = f"{served()}/mcp"
        for name, tenant, mode in (("alice", "acme", "auto"), ("bob", "globex", "legacy")):
            issuer.signed_in = {"upn": name, "org": tenant, "realm_access": {"roles": ["oncall"]}, "team": "db"}
            expected = {"id": name, "roles": ["oncall"], "tenant": tenant, "team": "db", "ip": "127.0.0.1"}
            assert await sign_in_and_ask(url, mode) == expected
    asked = [(each["resource"], each["scope"], each["code_challenge_method"]) for each in issuer.authorizations]
    assert asked == [(url, "mcp", "S256")] * 2
    written = b"".join(path.read_bytes() for path in tmp_path.iterdir() if path.is_file())
    assert b"globex" in written
    assert not any(token.rpartition(".")[2].encode() in written for token in issuer.issued)


async def test_the_client_finds_its_way_under_a_prefix(issuer, sqlite_gates):
    @tool(effect="read", trusted=True)
    def whoami(ctx: Context) -> dict:
        """Say who is calling."""
        return ctx.user.as_dict()

    gate, host = sqlite_gates([whoami], [allow("whoami")]), FastAPI()
    with in_thread(host) as url:
        host.mount("/gate", create_app(gate, oauth=OAuth(issuer.issuer), public_url=f"{url}/gate"))
        assert (await sign_in_and_ask(f"{url}/gate/mcp"))["id"] == "alice"
    assert [each["resource"] for each in issuer.authorizations] == [f"{url}/gate/mcp"]


def test_the_gateway_asks_who_is_calling_before_anything_else_and_counts_each_person_alone(desk):
    site = desk.serve(rate_limit=2)
    alice, bob = site.holder("alice", "mcp"), site.holder("bob", "mcp")
    with client(site.url) as nobody:
        assert [nobody.request(method, "/mcp").status_code for method in ("GET", "DELETE", "POST")] == [401, 401, 429]
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    headers = {"Accept": "application/json, text/event-stream"}
    sent = [(alice, "/mcp"), (alice, "/mcp/"), (alice, "/mcp"), (bob, "/mcp/afresh")]
    assert [each.post(path, json=ping, headers=headers).status_code for each, path in sent] == [200, 200, 429, 200]
