"""Finding the provider's keys, their rotation, and a provider that is down."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from issuer import Issuer, SigningKey
from jwt.algorithms import ECAlgorithm
from service.rig import problem

from callgate.service import OAuth, issuer_keys, limits

RESOURCE = "https://localhost/mcp"


@pytest.fixture
def door_for(doors):
    return lambda issuer: doors(oauth=OAuth(issuer.issuer), public_url="https://localhost")


@pytest.fixture
async def door(door_for, issuer):
    return await door_for(issuer)


@pytest.fixture
def clock(monkeypatch):
    """The clock of the keys' age and of the limit on fetches. It moves only when a test moves it."""
    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now)
    monkeypatch.setattr(issuer_keys, "monotonic", clock.monotonic)
    monkeypatch.setattr(limits, "time", clock)
    return clock


async def status(door, token):
    return (await door.who(token)).status_code


@pytest.mark.parametrize(
    ("path", "metadata_path"),
    [
        ("", "/.well-known/oauth-authorization-server"),
        ("/", "/.well-known/openid-configuration"),
        ("/t/v2.0", "/.well-known/openid-configuration/t/v2.0"),
        ("/t/v2.0/", "/t/v2.0/.well-known/openid-configuration"),
    ],
)
async def test_the_metadata_is_found_at_each_standard_address(door_for, path, metadata_path):
    with Issuer(path, metadata_path) as issuer:
        assert await status(await door_for(issuer), issuer.token(RESOURCE)) == 200


@pytest.mark.parametrize("key_id", ["random", "same", None])
async def test_a_new_key_works_at_once_and_a_withdrawn_one_stops(door, issuer, clock, key_id):
    issuer.keys = [SigningKey(key_id=key_id)]
    old = issuer.token(RESOURCE)
    assert await status(door, old) == 200
    issuer.keys.append(SigningKey(key_id=key_id))
    assert [await status(door, token) for token in (issuer.token(RESOURCE), old)] == [200, 200]
    assert issuer.key_fetches == 2
    del issuer.keys[0]
    clock.now += 301
    assert [await status(door, token) for token in (old, issuer.token(RESOURCE))] == [401, 200]


async def test_made_up_keys_cause_few_fetches_and_lock_nobody_out(door, issuer, clock):
    for _ in range(20):
        assert await status(door, issuer.token(RESOURCE, key=SigningKey())) == 401
    assert await status(door, issuer.token(RESOURCE)) == 200
    assert issuer.key_fetches == 5
    issuer.keys.append(SigningKey())
    clock.now += 13
    assert await status(door, issuer.token(RESOURCE)) == 200


async def test_requests_share_one_fetch_which_holds_up_no_other_and_outlasts_a_cancel(door, issuer, released):
    def answer_late(received, answer=issuer.answer):
        released.wait(60)
        return answer(received)

    issuer.answer = answer_late
    first, *others = [asyncio.create_task(status(door, issuer.token(RESOURCE))) for _ in range(6)]
    while not issuer.received:
        await asyncio.sleep(0.005)
    assert await status(door, door.key()) == 200
    first.cancel()
    released.set()
    assert await asyncio.gather(*others) == [200] * 5
    assert issuer.key_fetches == 1


async def test_an_outage_is_no_verdict_on_a_token_and_known_keys_last_an_hour(door, issuer, clock, caplog):
    token, issuer.failure = issuer.token(RESOURCE), lambda: (500, {})
    for _ in range(10):
        refused = await door.who(token)
        assert "was not checked" in problem(refused, 503)
    assert "Retry-After" in refused.headers and "WWW-Authenticate" not in refused.headers
    assert caplog.text.count("can't be fetched") == 5
    assert await status(door, issuer.token(RESOURCE, iss="https://localhost")) == 401

    clock.now, issuer.failure = clock.now + 15, None
    assert await status(door, token) == 200
    clock.now, issuer.failure = clock.now + 3500, lambda: None
    forged = issuer.token(RESOURCE, key=SigningKey(key_id=issuer.keys[0].id))
    unknown = issuer.token(RESOURCE, key=SigningKey())
    assert [await status(door, each) for each in (token, token, forged, unknown)] == [200, 200, 401, 503]
    clock.now += 101
    assert await status(door, token) == 503


async def test_each_unfit_answer_of_the_providers_is_an_outage_whose_cause_is_logged(
    door, issuer, clock, caplog, monkeypatch, released
):
    async def cause(answer):
        caplog.clear()
        clock.now, issuer.failure = clock.now + 60, answer
        assert await status(door, issuer.token(RESOURCE)) == 503
        return caplog.text

    for answer, expected in [
        ((200, b"<html>"), "no JSON object"),
        ((200, b"[" * 100_000), "no JSON object"),
        ((200, b" " * 1_000_001), "more than 1,000,000 bytes"),
        ((302, {}, {"Location": f"{issuer.url}/keys"}), "HTTP 302"),
        (None, "can't be reached"),
        ((200, issuer.metadata | {"issuer": f"{issuer.issuer}/"}), f"names the issuer '{issuer.issuer}/'"),
        ((200, issuer.metadata | {"jwks_uri": None}), "no jwks_uri"),
        ((200, issuer.metadata | {"jwks_uri": issuer.url.replace("http", "ftp")}), "no jwks_uri"),
        ((200, issuer.metadata | {"keys": {}}), "no list"),
        ((200, issuer.metadata | {"keys": [{}] * 201}), "at most 200 keys"),
    ]:
        assert expected in await cause(lambda answer=answer: answer)
    monkeypatch.setattr(issuer_keys, "_FETCH_SECONDS", 0.05)
    assert "no answer in" in await cause(lambda: released.wait(60) and None)


async def test_keys_that_are_not_for_signatures_are_passed_over(door, issuer):
    good, encrypting, leaked, of_other_algorithm = issuer.keys[0], SigningKey(), SigningKey(), SigningKey("PS256")
    encrypting.published["use"], of_other_algorithm.published["alg"] = "enc", "RS256"
    leaked.published |= ECAlgorithm.to_jwk(leaked.private, as_dict=True)
    broken = ["text", {}, {"kty": ["RSA"]}, {"kty": "RSA", "n": 1, "e": []}, {"kty": "oct", "k": "AAAA"}]
    broken += [good.published | {"x": value} for value in ("AAAA", None, "é")]
    issuer.keys += [encrypting, leaked, of_other_algorithm, *(SimpleNamespace(published=each) for each in broken)]
    assert [await status(door, issuer.token(RESOURCE, key=key)) for key in issuer.keys[:4]] == [200, 401, 401, 401]
