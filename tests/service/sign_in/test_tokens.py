"""Which access tokens `/mcp` accepts, whom they name, and what a client is told."""

import base64
import json
import logging
import time

import jwt
import pytest
from fastapi import FastAPI
from hypothesis import given, settings
from hypothesis import strategies as st
from issuer import SigningKey
from service.rig import problem

from callgate import ConfigError
from callgate.cli.oauth_options import oauth_from
from callgate.service import OAuth, create_app
from callgate.service.oauth import InvalidToken, missing_scopes, user_from

PUBLIC = "https://localhost"
RESOURCE = f"{PUBLIC}/mcp"
WELL_KNOWN = "/.well-known/oauth-protected-resource"
METADATA = f'resource_metadata="{PUBLIC}{WELL_KNOWN}/mcp"'


@pytest.fixture
def door_for(doors, issuer):
    return lambda public_url=PUBLIC, **options: doors(oauth=OAuth(issuer.issuer, **options), public_url=public_url)


def invalid(response):
    assert response.headers["WWW-Authenticate"].startswith(f'Bearer error="invalid_token", {METADATA}')
    return problem(response, 401)


def unsigned(header, claims="{}"):
    parts = [part if isinstance(part, str) else json.dumps(part) for part in (header, claims, "")]
    return ".".join(base64.urlsafe_b64encode(part.encode()).decode().rstrip("=") for part in parts)


async def test_a_client_without_a_token_is_told_where_to_get_one_whatever_host_it_names(door_for, issuer):
    door, forged = await door_for(scope="tools:call  team"), {"Host": "other.localhost", "X-Forwarded-Host": "other"}
    refused = await door.who(headers=forged, params={"access_token": issuer.token(RESOURCE, scope="tools:call team")})
    problem(refused, 401)
    assert refused.headers["WWW-Authenticate"] == f'Bearer {METADATA}, scope="tools:call team"'
    for path in (WELL_KNOWN, f"{WELL_KNOWN}/mcp"):
        assert (await door.send("GET", path, headers=forged)).json() == {
            "resource": RESOURCE,
            "authorization_servers": [issuer.issuer],
            "bearer_methods_supported": ["header"],
            "scopes_supported": ["tools:call", "team"],
        }
    problem(await door.send("GET", f"{WELL_KNOWN}/v1"), 404)
    assert "aud" in invalid(await door.who(issuer.token("http://other.localhost/mcp"), forged))


async def test_without_a_provider_there_is_no_metadata_and_no_token_counts(doors, issuer):
    door = await doors(public_url=PUBLIC)
    problem(await door.send("GET", f"{WELL_KNOWN}/mcp"), 404)
    problem(await door.who(issuer.token(RESOURCE)), 401)


async def test_under_a_prefix_the_challenge_leads_to_the_metadata(door_for, issuer):
    door, host = await door_for("HTTPS://LocalHost:443/gate/"), FastAPI()
    host.mount("/gate", door.api)
    challenge = (await door.send("POST", "/gate/v1/who", app=host)).headers["WWW-Authenticate"]
    assert challenge == f'Bearer resource_metadata="{PUBLIC}/gate{WELL_KNOWN}/mcp"'
    # The second is the address of RFC 9728, as `--root-path` presents it when the proxy passes it on.
    for path in (f"/gate{WELL_KNOWN}/mcp", f"/gate{WELL_KNOWN}/gate/mcp"):
        assert (await door.send("GET", path, app=host)).json()["resource"] == f"{PUBLIC}/gate/mcp"
    assert (await door.user(issuer.token(f"{PUBLIC}/gate/mcp")))["id"] == "alice"
    problem(await door.who(issuer.token(RESOURCE)), 401)


async def test_every_asymmetric_algorithm_and_usual_form_is_accepted(door_for, issuer):
    door, now = await door_for(), int(time.time())
    issuer.keys = [SigningKey(name) for name in ("RS256", "RS512", "PS256", "ES256", "ES384", "ES512", "EdDSA")]
    for token in [
        *(issuer.token(RESOURCE, key=key) for key in issuer.keys),
        *(issuer.token(RESOURCE, header={"typ": kind}) for kind in ("JWT", "application/at+jwt", None)),
        issuer.token(["account", RESOURCE], typ="Bearer"),
        issuer.token(f"{RESOURCE}/", iat=None),
        issuer.token(RESOURCE, nbf=now + 20, iat=now + 20),
    ]:
        assert await door.user(token) == {"id": "alice", "roles": [], "tenant": None}
    assert issuer.key_fetches == 1
    assert (await door.user(door.key("bob")))["id"] == "bob"


@pytest.mark.filterwarnings("ignore:.*key is.* long")
async def test_a_bad_token_is_refused_with_its_cause_and_appears_nowhere(door_for, issuer, caplog):
    caplog.set_level(logging.DEBUG)
    door, now, weak = await door_for(), int(time.time()), SigningKey("RS256", bits=1024)
    issuer.keys.insert(0, weak)
    claims = {"iss": issuer.issuer, "aud": RESOURCE, "sub": "alice", "exp": now + 600}
    head, _, signature = issuer.token(RESOURCE).split(".")
    stranger = SigningKey(key_id=issuer.keys[-1].id)
    for token, cause in [
        (issuer.token(RESOURCE, exp=now - 1), "expired"),
        (issuer.token(RESOURCE, exp=None), "'exp'"),
        (issuer.token(RESOURCE, exp="soon"), "wrong type"),
        (issuer.token(RESOURCE, exp=float("inf")), "wrong type"),
        (issuer.token(RESOURCE, nbf=now + 600), "not valid yet"),
        *((issuer.token(aud), f"must hold {RESOURCE}") for aud in (None, [], PUBLIC, f"{RESOURCE}2", {RESOURCE: 1})),
        *((issuer.token(RESOURCE, iss=iss), "iss must be") for iss in (None, issuer.url, f"{issuer.issuer}/")),
        (issuer.token(RESOURCE, sub=None), "'sub'"),
        (issuer.token(RESOURCE, sub="alice\nbob"), "control character"),
        (issuer.token(RESOURCE, typ="ID"), "no access token"),
        (issuer.token(RESOURCE, token_use="id"), "no access token"),
        (issuer.token(RESOURCE, header={"typ": "logout+jwt"}), "no access token"),
        (issuer.token(RESOURCE, cnf={"jkt": "x"}), "bound to a key"),
        (issuer.token(RESOURCE, key=weak), "2048 bits"),
        (issuer.token(RESOURCE, key=stranger), "not signed"),
        (issuer.token(RESOURCE, key=stranger, header={"jwk": stranger.published, "jku": issuer.url}), "not signed"),
        (f"{head}.{issuer.token(RESOURCE, sub='root').split('.')[1]}.{signature}", "not signed"),
        (jwt.encode(claims, issuer.keys[-1].published["x"], "HS256"), "asymmetric"),
        *((unsigned({"alg": name}, claims), "asymmetric") for name in ("none", "None", None, ["ES256"], {})),
        (unsigned({"alg": "ES256"}, claims), "not signed"),
        (issuer.token(RESOURCE, filler="x" * 32_000), "32,000"),
        *((text, "JWT") for text in ("opaque-token", "a.b.c", unsigned({"alg": "ES256", "kid": 1}), unsigned("[]"))),
        *((unsigned({"alg": "ES256"}, text), "JWT") for text in ("[]", "[" * 20_000, f'{{"exp": {"9" * 5000}}}')),
    ]:
        refused = await door.who(token)
        assert cause in invalid(refused)
        assert token[:40] not in refused.text + str(refused.headers) + caplog.text
    assert {received.path for received in issuer.received} == {issuer.metadata_path, "/keys"}
    assert not any("Authorization" in received.headers for received in issuer.received)


async def test_a_stated_audience_takes_the_place_of_the_address(door_for, issuer):
    door = await door_for(audience="api://gate")
    assert (await door.user(issuer.token("api://gate")))["id"] == "alice"
    assert "api://gate" in invalid(await door.who(issuer.token(RESOURCE)))


async def test_a_token_that_lacks_a_scope_is_told_all_that_it_needs(door_for, issuer):
    door = await door_for(scope="mcp team")
    for claims in ({"scope": "openid team mcp"}, {"scp": ["mcp", "team"]}, {"scp": "mcp team"}):
        assert (await door.user(issuer.token(RESOURCE, **claims)))["id"] == "alice"
    for scope in ("team", "team mcp:read", "team MCP", "mcp,team", None, {"mcp": 1, "team": 1}):
        refused = await door.who(issuer.token(RESOURCE, scope=scope))
        assert "lacks the scope mcp" in problem(refused, 403)
        wanted = f'Bearer error="insufficient_scope", {METADATA}, scope="mcp team"'
        assert refused.headers["WWW-Authenticate"].startswith(wanted)


async def test_a_bad_token_is_not_made_good_by_the_proxy_and_counts_against_its_address(doors, issuer):
    proxy = {"trusted_proxies": ["192.0.2.1"], "user_header": "X-User"}
    door, bob = await doors(oauth=OAuth(issuer.issuer), public_url=PUBLIC, rate_limit=2, **proxy), {"X-User": "bob"}
    expired = issuer.token(RESOURCE, exp=1)
    assert [(await door.who(expired, bob)).status_code for _ in range(3)] == [401, 401, 429]
    assert (await door.user(issuer.token(RESOURCE), bob))["id"] == "alice"
    assert [(await door.who(issuer.token(RESOURCE))).status_code for _ in range(2)] == [200, 429]
    assert (await door.user(headers=bob))["id"] == "bob"


AUTH0 = "https://acme.example.com/"


@pytest.mark.parametrize(
    ("options", "claims", "expected"),
    [
        pytest.param(
            {"user_claim": "preferred_username", "roles_claim": "realm_access.roles", "tenant_claim": "organization"},
            {"preferred_username": "al", "realm_access": {"roles": ["oncall"]}, "organization": ["acme"]},
            {"id": "al", "roles": ["oncall"], "tenant": "acme"},
            id="Keycloak's realm",
        ),
        pytest.param(
            {"roles_claim": "resource_access.gate.example.com.roles"},
            {"resource_access": {"gate": {}, "gate.example.com": {"roles": ["oncall"]}}},
            {"roles": ["oncall"]},
            id="Keycloak's client",
        ),
        pytest.param(
            {"user_claim": "oid", "tenant_claim": "tid", "scope": "api://1f2e/tools.call"},
            {"oid": "9b1c", "tid": "72f9", "roles": ["OnCall"], "scp": "tools.call", "uti": "x"},
            {"id": "9b1c", "roles": ["OnCall"], "tenant": "72f9"},
            id="Entra",
        ),
        pytest.param(
            {"roles_claim": "groups", "scope": "mcp", "attribute_claims": ["department", "absent"]},
            {"groups": ["Everyone", "On Call", "Everyone"], "scp": ["mcp"], "department": "ops", "email": "a@x.test"},
            {"roles": ["Everyone", "On Call"], "email": "a@x.test", "department": "ops"},
            id="Okta",
        ),
        pytest.param(
            {"roles_claim": f"{AUTH0}roles", "tenant_claim": f"{AUTH0}org.id", "attribute_claims": [f"{AUTH0}email"]},
            {"sub": "auth0|6", f"{AUTH0}roles": ["oncall"], f"{AUTH0}org": {"id": 7}, f"{AUTH0}email": "a@x.test"},
            {"id": "auth0|6", "roles": ["oncall"], "tenant": "7", "email": "a@x.test"},
            id="Auth0",
        ),
        pytest.param({}, {"roles": "Former Admins"}, {"roles": ["Former Admins"]}, id="one role"),
        pytest.param({"roles_claim": "scope"}, {"scope": "read write"}, {"roles": ["read", "write"]}, id="scopes"),
        pytest.param(
            {}, {"tenant": "acme", "email": "a@x.test", "email_verified": False}, {}, id="unasked, unverified"
        ),
    ],
)
def test_claims_describe_the_user_as_providers_shape_them(options, claims, expected):
    oauth, claims = OAuth(PUBLIC, **options), {"sub": "alice"} | claims
    assert user_from(oauth, claims).as_dict() == {"id": "alice", "roles": [], "tenant": None} | expected
    assert missing_scopes(oauth, claims) == []


def test_claims_that_leave_the_user_in_doubt_are_refused():
    oauth = OAuth(PUBLIC, user_claim="email", roles_claim="groups", tenant_claim="org.id")
    good = {"email": "a@x.test", "org": {"id": "acme"}}
    assert user_from(oauth, good).tenant == "acme"
    for change in [
        *({"email": value} for value in (None, "", " ", True, 1.5, {}, ["a", "b"], "x" * 201)),
        *({"email_verified": value} for value in (False, "false")),
        *({"org": value} for value in (None, "acme", {}, {"id": ""}, {"id": []}, {"id": ["acme", "globex"]})),
        *({"groups": value} for value in (7, {"admin": False}, [["admin"]], ["a\x00"])),
        {"_claim_names": {"groups": "src1"}},
        {"hasgroups": True},
    ]:
        with pytest.raises(InvalidToken):
            user_from(oauth, good | change)


NAMES = st.sampled_from(["a", "b", "a.b", "email", "email_verified", "scp", "scope", "_claim_names"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner), max_leaves=4)


@settings(max_examples=30)
@given(st.dictionaries(NAMES, VALUES), NAMES)
def test_any_claims_give_a_user_or_a_refusal(claims, name):
    oauth = OAuth(PUBLIC, roles_claim=name, scope="tools", attribute_claims=["a.b"])
    assert missing_scopes(oauth, claims) == ["tools"]
    try:
        assert user_from(oauth, claims | {"sub": "alice"}).id == "alice"
    except InvalidToken as error:
        assert "claim" in str(error)


@pytest.mark.parametrize(
    ("issuer_url", "options", "cause"),
    [
        *((url, {}, "https URL") for url in ("", "login.test", "http://login.test", "http://localhost.test", 7)),
        *((url, {}, "https URL") for url in (f"{PUBLIC}?a", f"{PUBLIC}#a", f"{PUBLIC} ", "https://a:b@localhost")),
        (f"{PUBLIC}/.well-known/openid-configuration", {}, "not the address of the provider's metadata"),
        (None, {"scope": "mcp"}, "need --oauth-issuer"),
        (PUBLIC, {"tenant_claim": ""}, "tenant claim must be text"),
        (PUBLIC, {"audience": ["a"]}, "audience must be text"),
        (PUBLIC, {"user_claim": " sub"}, "user claim must be text"),
        (PUBLIC, {"scope": 'a"b'}, "no quote"),
        (PUBLIC, {"attribute_claims": "department"}, "must be a list"),
        (PUBLIC, {"attribute_claims": ["realm_access.roles"]}, "`user.roles` is not free"),
    ],
)
def test_a_bad_option_is_named(issuer_url, options, cause):
    with pytest.raises(ConfigError, match=cause):
        oauth_from(issuer_url, **options)


def test_the_service_does_not_start_without_a_safe_address_of_its_own(sqlite_gates):
    gate = sqlite_gates([])
    for public_url in (None, "http://gate.test"):
        with pytest.raises(ConfigError, match="--public-url"):
            create_app(gate, oauth=OAuth(PUBLIC), public_url=public_url)
    with pytest.raises(ConfigError, match="OAuth\\(issuer\\)"):
        create_app(gate, oauth=PUBLIC, public_url=PUBLIC)
