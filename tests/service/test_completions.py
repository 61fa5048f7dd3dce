"""An outside system ends deferred calls over HTTP. The model is scripted."""

import pytest
from service.rig import client, in_ledger, in_thread, new_key, problem, until

from callgate import Agent, Deferred, User, allow, ask, tool
from callgate.ledger import audit
from callgate.service import create_app, worker
from callgate.testing import ScriptedModel, call

LEAD = User("lee", ["lead"])


def treasury(gates, **options):
    @tool(effect="write", trusted=True, facts=lambda args, ctx: {"rating": "FACT"}, **options)
    def transfer(invoice: str) -> Deferred:
        """Hand a transfer to the bank."""
        sent.append(invoice)
        return Deferred("TR-1", timeout="1h")

    def reply(asked):
        return f"Heard: {asked.results[0]}" if asked.results else call("transfer", invoice=asked.message)

    sent = []
    gate = gates([transfer], [allow("*"), ask("transfer", when='args.invoice == "LARGE"', approvers=["lead"])])
    return Agent(ScriptedModel(reply, repeat=True), gate), sent


class Served:
    def __init__(self, agent, url):
        self.gate, self.url = agent.gate, url
        self.app, self.bank = self.holder(), self.holder("bank", "complete")

    def holder(self, *grants, **options):
        return client(self.url, new_key(self.gate, *grants, **options)[1])

    def defer(self, invoice="7", user="u1"):
        body = {"tool": "transfer", "arguments": {"invoice": invoice}, "user": user}
        return self.app.post("/v1/calls", json=body).json()["id"]

    def start(self, **more):
        return self.app.post("/v1/runs", json={"message": "7", "user": "u1"}, **more)

    def text_at_the_end(self, run):
        until(lambda: self.gate.get_run_sync(run["id"]).status == "done")
        return self.gate.get_run_sync(run["id"]).text


@pytest.fixture
def served(sqlite_gates):
    agent, sent = treasury(sqlite_gates)
    with in_thread(create_app(agent)) as url:
        served = Served(agent, url)
        served.sent = sent
        yield served


def test_a_completion_wakes_the_run_without_waiting_for_a_poll(gates, monkeypatch):
    monkeypatch.setattr(worker, "_POLL_SECONDS", 3600)
    agent, sent = treasury(gates)
    with in_thread(create_app(agent)) as url:
        served, retry = Served(agent, url), {"Idempotency-Key": "k"}
        first, again = served.start(headers=retry), served.start(headers=retry)
        run, (deferred,) = first.json(), first.json()["deferred"]
        assert (first.status_code, run["status"], deferred["reference"]) == (200, "deferred", "TR-1")
        assert (again.json()["id"], again.json()["status"]) == (run["id"], "deferred")
        done = served.bank.post(f"/v1/calls/{deferred['id']}/complete", json={"result": {"paid": 5}})
        assert done.json()["state"] == "done" and "paid" in served.text_at_the_end(run)
        assert (served.start(headers=retry).json()["status"], sent) == ("done", ["7"])
    (event,) = in_ledger(agent.gate, lambda tx: audit.Filter(kind="completion").page(tx, limit=9, after=0))
    assert event.approver == "bank"


def test_the_run_goes_on_when_another_process_completes_its_call_or_its_time_is_up(served, sqlite_gates, pass_time):
    completed, overdue = served.start().json(), served.start().json()
    sqlite_gates([]).complete_sync(completed["deferred"][0]["id"], "Paid.")
    assert "Paid." in served.text_at_the_end(completed)
    pass_time(3601)
    assert "unknown" in served.text_at_the_end(overdue)
    late = served.bank.post(f"/v1/calls/{overdue['deferred'][0]['id']}/complete", json={"result": None})
    assert late.json()["state"] == "done"


@pytest.mark.parametrize(
    ("first", "state"), [(("complete", {"result": {"a": 1}}), "done"), (("fail", {"reason": "No funds."}), "failed")]
)
def test_the_same_answer_again_is_harmless_and_another_is_a_conflict(served, first, state):
    url = f"/v1/calls/{served.defer()}"
    for _ in range(2):
        assert served.bank.post(f"{url}/{first[0]}", json=first[1]).json()["state"] == state
    for route, body in (("complete", {"result": {"a": 2}}), ("fail", {"reason": "Closed."})):
        problem(served.bank.post(f"{url}/{route}", json=body), 409)
    late = served.bank.post(f"{url}/progress", json={"done": 1}).json()
    assert (late["state"], late["progress"]) == (state, None)


def test_a_completer_is_shown_only_a_receipt(served):
    call_id = served.defer("LARGE")
    problem(served.bank.post(f"/v1/calls/{call_id}/complete", json={"result": 1}), 409)
    served.gate.approve_sync(call_id, LEAD)
    assert served.defer("LARGE") == call_id
    report = {"message": "Clearing", "done": 1, "total": 2.5}
    shown = [served.bank.post(f"/v1/calls/{call_id}/progress", json=report)]
    assert shown[0].json()["progress"] == served.app.get(f"/v1/calls/{call_id}").json()["progress"] == report
    shown.append(served.bank.post(f"/v1/calls/{call_id}/complete", json={"result": 1}))
    assert [bool(each.json()["expires_at"]) for each in shown] == [True, False]
    assert not [word for word in ("LARGE", "FACT", "lee", "lead", "u1") for each in shown if word in each.text]
    for path in (f"/v1/calls/{call_id}", "/v1/pending", "/v1/tools", "/v1/metrics"):
        problem(served.bank.get(path), 403)


@pytest.mark.parametrize(("route", "body"), [("complete", {"result": 1}), ("fail", {"reason": "x"}), ("progress", {})])
def test_it_takes_the_scope_and_stays_within_the_keys_tenant(served, route, body):
    acme, plain = (f"/v1/calls/{served.defer(user=user)}/{route}" for user in ({"id": "u1", "tenant": "acme"}, "u1"))
    for scopes in ("run", "approve delegate", "audit", "mcp"):
        problem(served.holder("other", scopes).post(acme, json=body), 403)
    own, other = (served.holder("bank", "complete", tenant=name) for name in ("acme", "globex"))
    for refused in (
        other.post(acme, json=body),
        own.post(plain, json=body),
        own.post(f"/v1/calls/x/{route}", json=body),
    ):
        assert problem(refused, 404).startswith("There is no call")
    assert [each.post(acme, json=body).status_code for each in (own, served.bank)] == [200, 200]


def test_a_wrong_body_leaves_the_call_deferred(served):
    call_id = served.defer()
    wrong = [("complete", {}), ("complete", {"paid": 5}), ("fail", {"reason": 5}), ("progress", {"done": "1"})]
    for route, body in [*wrong, ("complete", None), ("progress", {"done": 10**400})]:
        problem(served.bank.post(f"/v1/calls/{call_id}/{route}", json=body), 422)
    assert served.gate.get_call_sync(call_id).state == "deferred"


def test_a_retried_call_or_reply_is_deferred_once_and_then_has_the_result(served):
    function = {"name": "transfer", "arguments": '{"invoice": "8"}'}
    message = {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": function}]}
    response = {"id": "r1", "choices": [{"index": 0, "finish_reason": "tool_calls", "message": message}]}

    def send_both():
        body = {"tool": "transfer", "arguments": {"invoice": "7"}, "user": "u1"}
        single = served.app.post("/v1/calls", json=body, headers={"Idempotency-Key": "k"}).json()
        handled = served.app.post("/v1/replies", json={"response": response, "user": "u1", "conversation": "c"}).json()
        return [single, *handled["calls"]], handled

    (calls, handled), (again, _) = send_both(), send_both()
    assert [(each["id"], "deferred") for each in calls] == [(each["id"], each["state"]) for each in again]
    described = served.app.get("/openapi.json").json()["components"]["schemas"]
    assert set(handled) == set(described["Handled"]["properties"]) and handled["deferred"] == calls[1:]
    assert "deferred" in described["Run"]["properties"]["status"]["enum"]
    assert served.app.get("/v1/pending").json() == {"calls": []}
    for each in calls:
        served.bank.post(f"/v1/calls/{each['id']}/complete", json={"result": "Paid."})
    assert ([each["result"] for each in send_both()[0]], served.sent) == (["Paid."] * 2, ["7", "8"])


def test_a_cancelled_run_stays_stopped_when_its_call_is_completed(served):
    run = served.start().json()
    assert served.app.post(f"/v1/runs/{run['id']}/resume").json()["status"] == "deferred"
    assert served.app.post(f"/v1/runs/{run['id']}/cancel").json()["deferred"] == run["deferred"]
    served.bank.post(f"/v1/calls/{run['deferred'][0]['id']}/complete", json={"result": 1})
    after = served.app.get(f"/v1/runs/{run['id']}").json()
    assert (after["status"], after["calls"][0]["state"]) == ("stopped", "done")
