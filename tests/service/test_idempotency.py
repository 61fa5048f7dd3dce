"""What the ledger keeps of a request with an Idempotency-Key."""

from service.rig import in_ledger

from callgate import User
from callgate.jsontext import digest
from callgate.ledger import access

BODY = {"tool": "create_ticket", "arguments": {"severity": "low"}, "user": "u1", "conversation": None, "run_id": None}


def send(site):
    return site.app.post("/v1/calls", json=BODY, headers={"Idempotency-Key": "k"}).json()


def test_the_stored_row_is_not_enough_to_test_a_guess_at_the_arguments(site):
    first = send(site)
    ((name, fingerprint, ref),) = in_ledger(
        site.gate, lambda tx: tx.tuples("SELECT id, fingerprint, ref FROM callgate_requests")
    )
    assert send(site)["id"] == first["id"] and fingerprint != digest([name, "call", {}, BODY])
    assert site.gate.call_sync(BODY["tool"], BODY["arguments"], user="u1", ref=ref).id != first["id"]


def test_a_request_that_the_last_release_stored_is_still_known_by_its_retry(site):
    name = digest(["idempotency", None, "app", "k"])
    stored = access.RequestRow(name, digest([name, "call", {}, BODY]), "run_1", 1e12)
    in_ledger(site.gate, lambda tx: access.remember_request(tx, stored))
    first = site.gate.call_sync(BODY["tool"], BODY["arguments"], user=User("u1"), ref="run_1")
    assert (send(site)["id"], len(site.tickets)) == (first.id, 1)
