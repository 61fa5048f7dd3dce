"""Who a key or a proxy's headers name at `/mcp`, and what else each kind of key opens."""

import re

import pytest
from service.console.desk import Visitor, serving, tools
from service.rig import in_ledger, new_key, problem

from callgate import ConfigError, User, ask, confirm
from callgate.ledger import access
from callgate.service import create_app

PROXY = "10.0.0.5"
BEHIND_PROXY = {
    "trusted_proxies": [PROXY],
    "user_header": "X-User",
    "roles_header": "X-Roles",
    "tenant_header": "X-Tenant",
    "public_url": "https://localhost/gate",
}
BOB = {"X-User": "bob", "X-Roles": "lead, oncall", "X-Tenant": "globex"}
ALICE = {"id": "alice", "roles": ["oncall"], "tenant": "acme"}


async def test_a_key_acts_for_its_holder_whomever_the_request_names(doors):
    door = await doors(**BEHIND_PROXY)
    key = door.key("alice", "mcp", ["oncall"], "acme")
    assert await door.user(key, BOB, source=PROXY, json={"user": "bob"}, params={"user": "bob"}) == ALICE
    assert await door.user(headers={"Authorization": f"bearer   {key}"}) == ALICE
    audited = (await door.who(key, {"X-Request-Id": "r1", "X-Forwarded-For": "192.0.2.9"}, source=PROXY)).json()
    assert (audited["ip"], audited["request_id"]) == ("192.0.2.9", "r1")


async def test_a_key_stops_when_it_is_revoked_or_expires_and_its_successor_goes_on(doors, pass_time):
    door = await doors()
    first, brief = door.key("alice", "mcp", ["oncall"], "acme"), door.key("bob", seconds=60)
    _, second = in_ledger(door.gate, lambda tx: access.rotate_key(tx, "alice", 30))
    assert await door.user(first) == await door.user(second) == ALICE
    pass_time(61)
    assert await door.user(second) == ALICE
    in_ledger(door.gate, lambda tx: access.revoke_key(tx, "alice"))
    for key in (first, second, brief):
        refused = await door.who(key)
        assert "expired or revoked" in problem(refused, 401)
        assert refused.headers["WWW-Authenticate"] == 'Bearer error="invalid_token"'
    assert (await door.who()).headers["WWW-Authenticate"] == "Bearer"


async def test_no_other_kind_of_key_calls_as_a_person(doors):
    door = await doors()
    for scope in set(access.SCOPES) - {"mcp"}:
        assert "scope 'mcp'" in problem(await door.who(door.key(scopes=scope)), 403)


@pytest.mark.parametrize(
    ("scope", "expected"), [("mcp", {"afresh"}), ("console", set()), ("complete", {"complete", "fail", "progress"})]
)
async def test_a_key_with_one_purpose_opens_no_other_route(doors, scope, expected):
    door = await doors()
    key, opened = door.key("alice", scope, ["approver", "auditor"]), set()
    routes = [(method, path) for path, methods in door.api.openapi()["paths"].items() for method in methods]
    assert len(routes) > 15
    for method, path in routes:
        target = re.sub(r"\{\w+\}", "x", path)
        is_guarded = (await door.send(method, target, json={})).status_code == 401
        assert is_guarded or not path.startswith("/v1/")
        refusal = 401 if path == "/customer/events" else 403  # That one takes a token, and no key at all.
        if is_guarded and (await door.send(method, target, key, json={})).status_code != refusal:
            opened.add(path.rpartition("/")[2])
    assert opened == expected


def test_a_key_that_a_model_may_read_has_no_second_scope(sqlite_gates):
    gate = sqlite_gates([])
    for other in set(access.SCOPES) - {"mcp"}:
        with pytest.raises(ConfigError, match="one key for each"):
            new_key(gate, scopes=f"mcp {other}")
    for other in ("run", "approve", "delegate", "complete"):
        with pytest.raises(ConfigError, match="console goes only with audit"):
            new_key(gate, scopes=f"console {other}")
    for scope in ("mcp", "console"):
        with pytest.raises(ConfigError, match="without --signing"):
            new_key(gate, scopes=scope, signing=True)
    assert in_ledger(gate, access.list_keys) == []


def test_a_console_key_confirms_its_holders_calls_and_makes_nobody_an_approver(sqlite_gates):
    gate = sqlite_gates(tools([]), [confirm("refund"), ask("ship")])
    alice = User("alice", ["oncall"], "acme")
    own = gate.call_sync("refund", {"cents": 5}, user=alice)
    others = [
        gate.call_sync("refund", {"cents": 5}, user=User("bob", tenant="acme")),
        gate.call_sync("refund", {"cents": 5}, user=User("alice", tenant="globex")),
        gate.call_sync("ship", {"order": 1}, user=User("bob", tenant="acme")),
        gate.call_sync("ship", {"order": 1}, user=alice),
    ]
    with serving(create_app(gate)) as url:
        visitor = Visitor(f"{url}/console")
        with visitor.http:
            for scope in ("mcp", "complete"):
                assert visitor.sign_in(new_key(gate, "alice", scope, tenant="acme")[1]).status_code == 403
            assert visitor.sign_in(new_key(gate, "alice", "console", tenant="acme")[1]).status_code == 303
            assert [visitor.answer(call, "approve").status_code for call in others] == [403, 404, 403, 403]
            assert visitor.answer(own, "approve").status_code == 303
            assert [visitor.get(page).status_code for page in ("/audit", "/runs", "/pauses")] == [403] * 3
    assert [gate.get_call_sync(call.id).state for call in (own, *others)] == ["approved", *["waiting"] * 4]


async def test_a_proxys_headers_count_only_from_that_proxy(doors):
    door = await doors(**BEHIND_PROXY)
    assert await door.user(headers=BOB, source=PROXY) == {"id": "bob", "roles": ["lead", "oncall"], "tenant": "globex"}
    assert (await door.user(headers=[(b"X-User", "민지".encode())], source=PROXY))["id"] == "민지"
    problem(await door.who(headers=BOB), 401)
    problem(await door.who(headers=BOB | {"X-Forwarded-For": PROXY}), 401)
    problem(await door.who(headers={"X-User": " ", "X-Roles": "lead"}, source=PROXY), 401)
    assert "more than once" in problem(await door.who(headers=[("X-User", "eve"), *BOB.items()], source=PROXY), 403)


async def test_a_wrong_credential_is_refused_though_the_proxy_names_someone(doors):
    door = await doors(**BEHIND_PROXY)
    key = door.key()
    for wrong in (f"Bearer {key[:-1]}", "Bearer", "Bearer a.b.c", f"Bearer\t{key}", f"Token {key}", key, ""):
        problem(await door.who(headers=BOB | {"Authorization": wrong}, source=PROXY), 401)
    problem(await door.who(door.key(scopes="run"), BOB, source=PROXY), 403)
    problem(await door.who(key, BOB | {"Authorization": "Basic Ym9iOng="}, source=PROXY), 400)
    # That is how someone signs in to the proxy itself.
    assert (await door.user(headers=BOB | {"Authorization": "Basic Ym9iOng="}, source=PROXY))["id"] == "bob"
    problem(await door.who(headers=BOB | {"Authorization": "Basic Ym9iOng="}), 401)


async def test_a_browsers_sign_in_opens_nothing(doors):
    door = await doors(identify=lambda request: User("alice"), **BEHIND_PROXY)
    key, session = new_key(door.gate, "alice", "approve")[0], "a" * 64
    in_ledger(door.gate, lambda tx: access.start_session(tx, session, key.id))
    problem(await door.who(headers={"Cookie": f"callgate_console={session}"}, source=PROXY), 401)
    for origin in ("https://other.localhost", "http://localhost:8080", "null"):
        problem(await door.send("POST", "/mcp/afresh", headers=BOB | {"Origin": origin}, source=PROXY), 403)
    own_page = await door.send("POST", "/mcp/afresh", headers=BOB | {"Origin": "https://localhost"}, source=PROXY)
    assert own_page.status_code == 200


async def test_each_person_has_an_allowance_and_failed_sign_ins_use_up_only_their_address(doors):
    door = await doors(rate_limit=2, **BEHIND_PROXY)
    alice, second_key, namesake = door.key(), door.key(), door.key(tenant="globex")
    assert [(await door.who("cg_wrong")).status_code for _ in range(3)] == [401, 401, 429]
    assert (await door.who("cg_wrong", source="192.0.2.2")).status_code == 401
    assert [(await door.who(key)).status_code for key in (alice, second_key, alice, namesake)] == [200, 200, 429, 200]
    assert int((await door.who(headers={"X-User": "alice"}, source=PROXY)).headers["Retry-After"]) > 0
    assert (await door.who(headers=BOB, source=PROXY)).status_code == 200
