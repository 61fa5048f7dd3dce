"""An approver reads only the calls that are put to them, and a customer none of the approvers' words.

The model is scripted.
"""

import pytest
from service.console.desk import Visitor, text_of
from service.rig import client, in_thread, new_key, problem

from callgate import Agent, User, allow, ask, tool
from callgate.service import create_app
from callgate.testing import ScriptedModel, call

POLICY = [
    allow("*"),
    ask("pay", approvers=["finance"], reason="FOR-APPROVERS: it may be fraud."),
    ask("sign", approvers=["legal"]),
    ask("note"),
]


@tool(effect="write", trusted=True)
def pay(iban: str) -> bool:
    """Pay."""
    return True


@tool(effect="write", trusted=True)
def sign(contract: str) -> bool:
    """Sign."""
    return True


@tool(effect="write", trusted=True)
def note(text: str) -> bool:
    """Take a note."""
    return True


@tool(effect="read", trusted=True)
def look(text: str) -> str:
    """Look something up."""
    return text


def identify(request):
    name, *roles = request.headers.get("x-user", "").split() or [None]
    return name and User(name, roles)


class Office:
    def __init__(self, gate, url):
        self.gate, self.url = gate, url

    def holder(self, *grants):
        return client(self.url, new_key(self.gate, *grants)[1])

    def visitor(self, user):
        return Visitor(f"{self.url}/console", {"X-User": user})


@pytest.fixture
def office(sqlite_gates):
    gate = sqlite_gates([pay, sign, note, look], POLICY)
    calls = [call("look", text="CONTEXT"), call("pay", iban="DE-ACCOUNT"), call("sign", contract="MERGER")]
    agent = Agent(ScriptedModel(lambda asked: "Done." if asked.results else calls, repeat=True), gate)
    with in_thread(create_app(agent, identify=identify)) as url:
        yield Office(gate, url)


@pytest.mark.parametrize("scope", ["approve", "delegate"])
def test_a_call_is_as_hidden_by_its_id_as_in_the_list(office, scope):
    paid, noted, looked = (
        office.gate.call_sync(name, {key: "PRIVATE"}, user="u1")
        for name, key in (("pay", "iban"), ("note", "text"), ("look", "text"))
    )
    clerk, finance = office.holder("cy", scope), office.holder("fay", scope, ["finance"])
    assert [each["id"] for each in clerk.get("/v1/pending").json()["calls"]] == [noted.id]
    assert [each["id"] for each in finance.get("/v1/pending").json()["calls"]] == [paid.id, noted.id]

    for _ in ("while it waits", "after its answer"):
        assert finance.get(f"/v1/calls/{paid.id}").json()["arguments"] == {"iban": "PRIVATE"}
        for hidden in (paid, looked):
            missing = problem(clerk.get("/v1/calls/x"), 404).replace("'x'", repr(hidden.id))
            assert problem(clerk.get(f"/v1/calls/{hidden.id}"), 404) == missing
        for answer, body in (("approve", {}), ("reject", {"by": "u1"}), ("resolve", {"happened": True})):
            assert "rejected" not in problem(clerk.post(f"/v1/calls/{paid.id}/{answer}", json=body), 403)
        finance.post(f"/v1/calls/{paid.id}/reject")
    assert "done" not in problem(clerk.post(f"/v1/calls/{looked.id}/approve"), 409)
    assert clerk.post(f"/v1/calls/{noted.id}/approve").json()["approver"] == "cy"


def test_a_runs_page_leaves_out_the_calls_that_are_put_to_others(office):
    run = office.holder().post("/v1/runs", json={"message": "Go", "user": "u1"}).json()
    finance, legal, auditor = (
        text_of(office.visitor(user).get(f"/runs/{run['id']}")) for user in ("fay finance", "lee legal", "al auditor")
    )
    words = ("CONTEXT", "DE-ACCOUNT", "MERGER", "Not shown: 1 call")
    assert [[word in page for word in words] for page in (finance, legal, auditor)] == [
        [True, True, False, True],
        [True, False, True, True],
        [True, True, True, False],
    ]
    assert "DE-ACCOUNT" in office.visitor("fay finance").get().text


def test_a_customer_who_is_signed_in_answers_nothing_and_can_only_withdraw(office):
    own, others = (
        office.gate.call_sync("pay", {"iban": "x"}, user="u1"),
        office.gate.call_sync("note", {"text": "x"}, user="u2"),
    )
    customer = office.visitor("u1")
    inbox = customer.get().text
    assert own.id in inbox and not any(word in inbox for word in (others.id, "FOR-APPROVERS", "finance"))
    assert [customer.get(f"/runs/{each.run_id}").status_code for each in (own, others)] == [404, 404]
    assert customer.answer(others, "approve").status_code == 403
    assert customer.answer(own, "reject").headers["location"] == f"/console/calls/{own.id}"

    with_key = Visitor(f"{office.url}/console")
    with_key.sign_in(new_key(office.gate, "cy", "approve")[1])
    assert all(others.id in visitor.get().text for visitor in (with_key, office.visitor("ann approver")))
    assert with_key.answer(others, "approve").status_code == 303
    assert with_key.answer(own, "approve").status_code == 403  # Not a 409, which would give its state.


@pytest.mark.parametrize("hidden", ["\u202e", "\u2066", "\u200b", "\U000e0041"])
def test_no_page_holds_an_invisible_character_even_in_an_attribute(office, hidden):
    user = User(f"u{hidden}1", [f"r{hidden}"], email=f"e{hidden}")
    waiting = office.gate.call_sync("pay", {"iban": hidden}, user=user, conversation=f"c{hidden}", run_id=f"r{hidden}")
    office.gate.call_sync(f"tool{hidden}", {}, user=user)
    visitor, filters = office.visitor("fay finance auditor"), dict.fromkeys(["q", "user", "state", "status"], hidden)
    own = f"/calls/{waiting.id}", f"/calls/{waiting.id}/change", f"/runs/{waiting.run_id}", f"/conversations/c{hidden}"
    for path in ("", "/runs", *own, "/audit", "/overview", "/pauses", "/sign-in"):
        assert hidden not in visitor.get(path).text + visitor.get(path, **filters).text
    assert "U+" in visitor.get().text
