"""Several approvers, confirmation, staff, changes, notes and pauses over HTTP. The model is scripted."""

import pytest
from service.rig import client, in_thread, new_key, problem, until

from callgate import Agent, allow, ask, confirm, deny, limit, settings, tool
from callgate.service import create_app
from callgate.testing import ScriptedModel, call

ANN = {"id": "ann", "tenant": "acme"}
RULES = [
    settings(staff=["support"]),
    allow("*"),
    ask("pay", when="args.cents >= 100 && args.cents < 900", approvers="finance", count=2, reason="FOR-APPROVERS"),
    ask("pay", when="args.cents >= 900", approvers="board"),
    deny("pay", when="args.cents > 1000"),
    confirm("close", reason="Close it for good?"),
    ask("close", when='args.account == "joint"', approvers="finance", reason="FOR-APPROVERS"),
    ask("close", when='args.account == "own"', self_approval=True),
    ask("rename", self_approval=True),
    limit("pay", max=3, per="conversation", over="ask", approvers="finance"),
]


class Office:
    def __init__(self, gates):
        self.iban, self.effects = "DE-OLD", []

        def vendor(arguments, ctx):
            return {"iban": self.iban, "risk": "FOR-APPROVERS"}

        @tool(trusted=True, repeatable=True, facts=vendor, summary="Pay {args.cents} to {facts.iban}")
        def pay(cents: int, memo: str = "") -> int:
            """Pay the vendor."""
            self.effects.append((cents, self.iban))
            return cents

        @tool(trusted=True, facts=vendor, summary="Close {args.account}")
        def close(account: str) -> bool:
            """Close an account."""
            self.effects.append(account)
            return True

        @tool(trusted=True)
        def rename(account: str) -> bool:
            """Rename an account."""
            return True

        def reply(asked):
            if asked.results:
                return asked.results[0]
            name, value = asked.message.split()
            return call(name, cents=int(value), memo="rent") if name == "pay" else call(name, account=value)

        self.gate = gates([pay, close, rename], RULES)
        self.agent = Agent(ScriptedModel(reply, repeat=True), self.gate)

    def holder(self, name="app", scopes="run", roles=(), tenant="acme"):
        return client(self.url, new_key(self.gate, name, scopes, roles, tenant)[1])

    def finance(self, *names):
        return [self.holder(name, "approve", ["finance"]) for name in names]

    def start(self, message, user=ANN):
        return self.app.post("/v1/runs", json={"message": message, "user": user}).json()["calls"][0]

    def answer_of(self, call):
        return until(lambda: self.app.get(f"/v1/runs/{call['run_id']}").json()["text"])

    def now(self, call):
        return self.app.get(f"/v1/calls/{call['id']}").json()


@pytest.fixture
def office(gates, monkeypatch):
    monkeypatch.setattr("callgate.service.worker._RETRY_SECONDS", 0.01)
    made = Office(gates)
    with in_thread(create_app(made.agent)) as made.url:
        made.app = made.holder(tenant=None)
        yield made


def approve(holder, call, key=None, **body):
    return holder.post(f"/v1/calls/{call['id']}/approve", json=body, headers={"Idempotency-Key": key} if key else {})


def pending(holder):
    return [each["id"] for each in holder.get("/v1/pending").json()["calls"]]


def test_two_people_approve_and_both_again_when_the_account_changes(office):
    (fay, gil), first = office.finance("fay", "gil"), office.start("pay 500")
    assert first["summary"] == "Pay 500 to DE-OLD"
    for _ in ("once", "and its retry"):
        given = approve(fay, first, "k1", reason="Checked.").json()
        assert (given["state"], [each["by"] for each in given["approvals"]]) == ("waiting", ["fay"])
    for _ in ("once", "and its retry"):
        assert "already" in problem(approve(fay, first, "k2"), 409)
    assert (pending(fay), pending(gil)) == ([], [first["id"]])
    assert fay.get(f"/v1/calls/{first['id']}").json()["approvals"][0]["reason"] == "Checked."

    office.iban = "DE-NEW"
    assert approve(gil, first, "k3", asked_at=first["asked_at"]).json()["state"] == "approved"
    until(lambda: pending(fay))
    again = office.now(first)
    assert again["changes"] == [{"name": "facts.iban", "before": "DE-OLD", "after": "DE-NEW"}]
    for stale in (approve(fay, first, asked_at=first["asked_at"]), approve(fay, first, "k1", reason="Checked.")):
        assert "again" in problem(stale, 409)
    assert "asked_at" in problem(approve(fay, first, asked_at="2026-01-01T10:00:00"), 422)
    for holder in (fay, gil):
        approve(holder, first, asked_at=again["asked_at"])
    assert (office.answer_of(first), office.effects) == ("500", [(500, "DE-NEW")])


def test_a_run_key_confirms_for_the_calls_own_user_and_approves_nothing(office):
    app, joint, own = office.app, office.start("close joint"), office.start("close own")
    others = ["ann", {"id": "bob", "tenant": "acme"}, {"id": "ann", "tenant": "other"}]
    for body in ({}, {"by": ANN, "arguments": {"account": "x"}}, *({"by": each} for each in others)):
        assert "'approve'" in problem(approve(app, joint, **body), 403)
    for asks_no_confirmation in (office.start("pay 500"), office.start("rename own")):
        problem(approve(app, asks_no_confirmation, by=ANN | {"roles": ["finance"]}), 403)
    problem(approve(office.holder("elsewhere", tenant="other"), joint, by="ann"), 404)

    delegate = office.holder("portal", "delegate", ["finance", "support"], None)
    for each in (joint, own):
        assert "'run' key" in problem(approve(delegate, each, by=ANN), 403)
    problem(approve(office.holder("ann", "approve", ["support"], None), office.start("close plain")), 403)

    for each in (joint, own, joint):
        assert approve(app, each, each["id"], by=ANN | {"roles": ["finance"]}).json()["state"] == "waiting"
    (fay,) = office.finance("fay")
    assert [approve(fay, each).json()["approver"] for each in (joint, own)] == ["fay", "fay"]
    alone = office.start("close alone")
    assert approve(office.holder("shop"), alone, by="ann").json()["state"] == "approved"
    assert [office.answer_of(each) for each in (joint, own, alone)] == ["true"] * 3


def test_a_user_with_a_key_reads_what_they_confirm_and_none_of_the_approvers_words(office):
    ann, (fay,), joint = office.holder("ann", "approve"), office.finance("fay"), office.start("close joint")
    approve(fay, joint, reason="FOR-APPROVERS")
    problem(office.holder("ann", "approve", tenant="other").get(f"/v1/calls/{joint['id']}"), 404)
    for seen in (ann.get("/v1/pending"), ann.get(f"/v1/calls/{joint['id']}"), approve(ann, joint)):
        assert "Close joint" in seen.text and "Close it for good?" in seen.text and "FOR-APPROVERS" not in seen.text
    assert office.answer_of(joint) == "true"


def test_staff_answer_for_every_tenant_by_each_asks_roles(office):
    here, there = office.start("pay 900"), office.start("pay 900", {"id": "ann", "tenant": "other"})
    sam, clerk = (office.holder(name, "approve", ["support", name], None) for name in ("board", "clerk"))
    outsider = office.holder("out", "approve", ["board"], None)
    assert (pending(sam), pending(clerk), pending(outsider)) == ([here["id"], there["id"]], [], [])
    problem(approve(outsider, here), 404)
    assert approve(sam, there).json()["state"] == "approved" and office.answer_of(there) == "900"
    assert "done" not in problem(approve(clerk, there), 403)
    assert [each.get(f"/v1/calls/{there['id']}").status_code for each in (sam, clerk, outsider)] == [200, 404, 404]


def test_an_approval_with_changes_makes_one_new_call_however_often_it_is_sent(office):
    (fay, gil), first = office.finance("fay", "gil"), office.start("pay 500")
    assert "cents" in problem(approve(fay, first, arguments={"cents": "many"}), 422)
    second = approve(fay, first, "k", arguments={"cents": 400}).json()
    assert (second["replaces"], second["state"], office.now(first)["state"]) == (first["id"], "waiting", "replaced")
    third = approve(gil, second, arguments={"cents": 50}).json()
    assert approve(fay, first, "k", arguments={"cents": 400}).json()["id"] == second["id"]
    problem(approve(fay, first, "another", arguments={"cents": 400}), 409)
    assert third["arguments"] == {"cents": 50, "memo": "rent"}
    assert '{"cents":50}' in office.answer_of(first) and office.effects == [(50, "DE-OLD")]

    for cents, state in ((900, "waiting"), (2000, "denied")):
        made = approve(fay, office.start("pay 500"), arguments={"cents": cents}).json()
        assert fay.get(f"/v1/calls/{made['id']}").json()["state"] == state
        problem(office.holder(f"clerk{cents}", "approve").get(f"/v1/calls/{made['id']}"), 404)
    assert "denied" in office.answer_of(made)


def test_a_note_reaches_the_audit_log_alone_and_a_limit_asks(office):
    here = {"tool": "pay", "user": ANN, "conversation": "c", "arguments": {"cents": 1}}
    calls = [office.app.post("/v1/calls", json=here).json() for _ in range(4)]
    assert [each["state"] for each in calls] == ["done", "done", "done", "waiting"]
    (fay,) = office.finance("fay")
    approve(fay, calls[-1], arguments={"cents": 2})
    repeated = office.app.post("/v1/calls", json=here).json()
    assert (repeated["replaces"], repeated["result"]) == (calls[-1]["id"], 2)

    first = office.start("pay 500")
    rejected = fay.post(f"/v1/calls/{first['id']}/reject", json={"reason": "Not today.", "note": "FRAUD"})
    assert "Not today." in office.answer_of(first)
    paths = [f"calls/{first['id']}", f"runs/{first['run_id']}", "audit"]
    paths.append(f"conversations/{first['conversation']}?user=ann&tenant=acme")
    assert "FRAUD" not in rejected.text + "".join(office.app.get(f"/v1/{path}").text for path in paths)
    assert "FRAUD" in office.holder("al", "audit").get("/v1/audit?kind=note").text


def test_a_pause_holds_for_a_tenant_or_for_all_and_the_run_goes_on_after_it(office):
    board, sam = office.holder("bo", "approve", ["board"]), office.holder("sam", "approve", ["support"], None)
    stranger, waiting, pay = office.holder("eve", "approve", tenant="other"), office.start("pay 900"), {"tools": "pay"}

    def post(holder, path, key, **body):
        return holder.post(path, json=pay | body, headers={"Idempotency-Key": key})

    def paused(holder):
        return [(each["tools"], each["all_tenants"]) for each in holder.get("/v1/pauses").json()["pauses"]]

    problem(post(office.app, "/v1/pause", "k"), 403)
    assert "'pay'" in problem(post(board, "/v1/pause", "typo", tools=["pai"]), 422)
    (made,) = post(board, "/v1/pause", "stop", reason="The bank is down.").json()["pauses"]
    assert (made["by"], made["tenant"], made["reason"]) == ("bo", "acme", "The bank is down.")
    assert "The bank is down." in office.start("pay 1")["output"]
    assert office.start("pay 2", {"id": "ann", "tenant": "other"})["state"] == "done"
    post(sam, "/v1/pause", "stop", tools=["clo*"])
    post(stranger, "/v1/unpause", "go")
    assert paused(board) == paused(sam) == [("pay", False), ("clo*", True)] and paused(stranger) == [("clo*", True)]
    assert "staff" in problem(post(board, "/v1/unpause", "close", tools="close"), 403)

    approve(board, waiting)
    until(lambda: office.holder("al", "audit").get("/v1/audit?kind=held").json()["events"])
    post(board, "/v1/unpause", "go")
    assert (office.answer_of(waiting), len(office.effects)) == ("900", 2)

    post(board, "/v1/pause", "stop", reason="The bank is down.")
    assert paused(board) == [("clo*", True)]
    post(board, "/v1/pause", "stop again")
    assert "paused again" in problem(post(board, "/v1/unpause", "go"), 409)
