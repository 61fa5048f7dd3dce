"""One service for agents whose gates have a tool of the same name and different policies. The models are scripted."""

import json
import threading

import pytest
from service.rig import SECRET, Endpoint, client, in_thread, new_key, problem, until

from callgate import Agent, ConfigError, Deferred, Gate, User, allow, ask, deny, tool
from callgate.policy import Settings
from callgate.service import Webhook, create_app
from callgate.testing import ScriptedModel, call

ACME = {"id": "u1", "tenant": "acme"}


class Team:
    """An agent whose tool `send` does what its argument says. Its staff have the role NAME-staff."""

    def __init__(self, name, gates, **options):
        self.sent, self.checked, self.holding, self.release = [], [], threading.Event(), threading.Event()
        self.has_effect = True

        def verify(args, result, ctx):
            self.checked.append(name)
            if self.has_effect is None:
                raise OSError
            return self.has_effect

        @tool(effect="write", trusted=name == "billing", verify=verify)
        def send(how: str) -> str | Deferred:
            """Send something."""
            self.sent.append(how)
            if how == "hold":
                self.holding.set()
                self.release.wait(60)
            if how == "late":
                return Deferred(timeout=0.01)
            return Deferred() if how == "defer" else name

        @tool(name=f"{name}_status", effect="read")
        def status() -> str:
            """Tell the status."""
            return "fine"

        def reply(asked):
            return f"{name} heard" if asked.results else [call("send", how=how) for how in asked.message.split()]

        policy = [
            *(allow("send"), ask("send", when='args.how == "ask"'), deny("send", when=f'args.how == "not {name}"')),
            Settings(staff=(f"{name}-staff",)),
        ]
        self.gate = gates([send, status], policy, **options)
        self.agent = Agent(ScriptedModel(reply, repeat=True), self.gate, name=name)


class Served:
    def __init__(self, url, gate):
        self.url, self.gate = url, gate
        self.app, self.lead = self.holder(), self.holder("lee", "approve")

    def holder(self, *grants, **options):
        return client(self.url, new_key(self.gate, *grants, **options)[1])

    def start(self, message, agent="billing", user="u1", **more):
        return self.app.post("/v1/runs", json={"message": message, "user": user, "agent": agent, **more})

    def call(self, how, agent="billing", **more):
        body = {"tool": "send", "arguments": {"how": how}, "user": "u1", "agent": agent}
        return self.app.post("/v1/calls", json=body | more)

    def reply(self, how, agent="billing"):
        sent = {"id": "c1", "type": "function", "function": {"name": "send", "arguments": json.dumps({"how": how})}}
        response = {
            "choices": [{"message": {"role": "assistant", "tool_calls": [sent]}, "finish_reason": "tool_calls"}]
        }
        body = {"response": response, "user": "u1", "conversation": "c", "agent": agent}
        return self.app.post("/v1/replies", json=body)

    def text_at_the_end(self, run):
        until(lambda: self.gate.get_run_sync(run["id"]).status == "done")
        return self.gate.get_run_sync(run["id"]).text


@pytest.fixture
def teams(sqlite_gates):
    return Team("support", sqlite_gates), Team("billing", sqlite_gates)


@pytest.fixture
def served(teams):
    with in_thread(create_app([team.agent for team in teams])) as url:
        yield Served(url, teams[0].gate)


def test_each_request_goes_to_the_agent_that_it_names(served, teams):
    runs = [served.start("now", name).json() for name in ("support", "billing")]
    assert [(run["agent"], run["text"]) for run in runs] == [("support", "support heard"), ("billing", "billing heard")]
    first = served.call("one").json()
    assert (first["result"], served.call("not billing").json()["state"]) == ("billing", "denied")
    assert served.call("two", None, run_id=first["run_id"]).json()["result"] == "billing"
    assert "'billing'" in problem(served.call("three", "support", run_id=first["run_id"]), 409)
    tools = served.app.get("/v1/tools", params={"agent": "billing"}).json()["tools"]
    assert [each["name"] for each in tools] == ["send", "billing_status"]
    assert [team.sent for team in teams] == [["now"], ["now", "one", "two"]]


def test_a_request_that_names_no_known_agent_is_told_their_names(served, teams):
    reply = served.app.post("/v1/replies", json={"response": {}, "user": "u1", "conversation": "c"})
    for refused in (served.start("x", None), served.call("x", None), served.app.get("/v1/tools"), reply):
        assert "'support', 'billing'" in problem(refused, 422)
    assert "Did you mean 'billing'" in problem(served.start("x", "biling"), 422)
    body, retry = {"message": "now", "user": "u1"}, {"Idempotency-Key": "k"}
    served.app.post("/v1/runs", json=body | {"agent": "support"}, headers=retry)
    problem(served.app.post("/v1/runs", json=body | {"agent": "billing"}, headers=retry), 422)
    assert [team.sent for team in teams] == [["now"], []]


def test_agents_that_share_a_gate_need_no_name_for_a_call(teams):
    gate = teams[0].gate
    with in_thread(create_app([teams[0].agent, Agent(ScriptedModel("Hello."), gate, name="greeter")])) as url:
        served = Served(url, gate)
        assert served.call("now", None).json()["state"] == "done"
        assert served.start("Hi", "greeter").json()["text"] == "Hello."


def test_a_run_is_resumed_and_cancelled_by_its_own_agent(served, teams):
    run = served.start("ask").json()
    assert served.app.post(f"/v1/runs/{run['id']}/resume").json()["status"] == "waiting"
    served.lead.post(f"/v1/calls/{run['waiting'][0]['id']}/approve")
    assert served.text_at_the_end(run) == "billing heard"
    held = served.start("hold next", wait=False).json()
    teams[1].holding.wait(60)
    assert served.app.post(f"/v1/runs/{held['id']}/cancel").json()["status"] == "stopped"
    teams[1].release.set()
    until(lambda: served.gate.get_run_sync(held["id"]).calls[0].state == "done")
    assert [team.sent for team in teams] == [[], ["ask", "hold"]]
    foreign = Agent(ScriptedModel(call("send", how="ask")), teams[0].gate, name="other").run_sync("x", user="u2")
    assert "'other'" in problem(served.app.post(f"/v1/runs/{foreign.id}/resume"), 409)


@pytest.mark.parametrize("door", ["run", "call"])
def test_a_change_and_a_completion_are_checked_by_the_calls_own_gate(served, teams, door):
    def make(how):
        return served.start(how).json()["calls"][0] if door == "run" else served.call(how).json()

    changed = served.lead.post(f"/v1/calls/{make('ask')['id']}/approve", json={"arguments": {"how": "not billing"}})
    assert changed.json()["state"] == "denied"
    teams[1].has_effect = False
    done = served.holder("bank", "complete").post(f"/v1/calls/{make('defer')['id']}/complete", json={"result": "ok"})
    assert (done.json()["state"], [team.checked for team in teams]) == ("no_effect", [[], ["billing"]])


@pytest.mark.parametrize("door", ["call", "reply"])
def test_an_approved_call_is_run_by_no_other_gate(served, teams, door):
    make = getattr(served, door)
    make("ask")
    served.lead.post(f"/v1/calls/{served.gate.pending_sync()[0].id}/approve")
    assert "'billing'" in problem(make("ask", "support"), 409)
    assert make("ask").status_code == 200
    assert [team.sent for team in teams] == [[], ["ask"]]


def test_an_alert_that_a_sweep_raises_goes_to_the_calls_own_gate(sqlite_gates):
    alerts = {"support": [], "billing": []}
    support, billing = (Team(name, sqlite_gates, on_alert=alerts[name].append) for name in alerts)
    create_app([support.agent, billing.agent])
    for how in [*["not billing"] * 10, "late"]:
        billing.gate.call_sync("send", {"how": how}, user="u1")
    until(support.gate.pending_sync)
    assert [len(each) for each in alerts.values()] == [0, 1]


def test_an_unknown_call_is_recovered_by_its_own_gate(teams):
    agents, teams[1].has_effect = [team.agent for team in teams], None
    with in_thread(create_app(agents)) as url:
        served = Served(url, teams[0].gate)
        unknown = [served.call("one").json(), served.start("two").json()["calls"][0]]
    assert [each["state"] for each in unknown] == ["unknown"] * 2
    teams[1].has_effect = True
    with in_thread(create_app(agents)):
        until(lambda: all(served.gate.get_call_sync(each["id"]).state == "done" for each in unknown))
    assert teams[0].checked == []


def test_a_shutdown_hands_over_the_run_of_any_agent(teams):
    app = create_app([team.agent for team in teams])
    with in_thread(app) as url:
        served = Served(url, teams[0].gate)
        run = served.start("hold next", wait=False).json()
        teams[1].holding.wait(60)
        threading.Thread(
            target=lambda: until(lambda: app.state.service.worker.is_stopping) and teams[1].release.set()
        ).start()
    assert served.gate.get_run_sync(run["id"]).status == "running"
    with in_thread(create_app([team.agent for team in teams])):
        assert served.text_at_the_end(run) == "billing heard"
    assert teams[1].sent == ["hold", "next"]


def test_staff_reach_other_tenants_only_by_the_policy_of_the_calls_gate(served):
    support, billing = (served.start("ask", name, ACME).json()["waiting"][0]["id"] for name in ("support", "billing"))
    staff = served.holder("sam", "approve", ["billing-staff"])
    assert [each["id"] for each in staff.get("/v1/pending").json()["calls"]] == [billing]
    assert [staff.get(f"/v1/calls/{each}").status_code for each in (support, billing)] == [404, 200]
    assert [staff.post(f"/v1/calls/{each}/reject").status_code for each in (support, billing)] == [404, 200]


def test_a_pause_takes_the_tools_of_any_agent(served):
    staff = served.holder("sam", "approve", ["billing-staff"])
    assert "Did you mean 'billing_status'" in problem(staff.post("/v1/pause", json={"tools": "biling_status"}), 422)
    assert "only some" in problem(staff.post("/v1/pause", json={"tools": "send"}), 403)
    assert staff.post("/v1/pause", json={"tools": "billing_status"}).json()["pauses"][0]["all_tenants"]
    assert served.call("x", tool="billing_status", arguments={}, user=ACME).json()["state"] == "skipped"
    assert staff.post("/v1/unpause", json={"tools": "billing_status"}).json() == {"pauses": []}
    served.lead.post("/v1/pause", json={"tools": ["send", "support_status", "billing_status"]})
    assert [served.call("x", name).json()["state"] for name in ("support", "billing")] == ["skipped"] * 2


def test_the_receivers_of_every_gate_get_their_notices(sqlite_gates):
    with Endpoint() as hook:
        teams = Team("support", sqlite_gates), Team("billing", sqlite_gates, webhook=Webhook(hook.url, SECRET))
        with in_thread(create_app([team.agent for team in teams])) as url:
            waiting = Served(url, teams[0].gate).start("ask").json()["waiting"][0]
            assert waiting["id"].encode() in until(lambda: hook.received)[0].body


def test_agents_that_cannot_share_a_service_are_refused(teams, tmp_path):
    first, gate = teams[0].agent, teams[0].gate
    other, one, another = (Gate([], ledger=url) for url in (tmp_path / "other.db", ":memory:", ":memory:"))
    with other, one, another:
        for apps, cause in (
            ([first, Agent(gate=teams[1].gate, name="support")], "Two agents are named 'support'"),
            ([Agent(gate=gate), Agent(gate=gate)], "given none"),
            ([first, Agent(gate=other, name="far")], "different ledgers .*other.db"),
            ([Agent(gate=one, name="a"), Agent(gate=another, name="b")], "different ledgers"),
            ([first, teams[1].gate], "a Gate has none"),
            ([], "an empty list"),
            ([first, User("u1")], "not a User"),
        ):
            with pytest.raises(ConfigError, match=cause):
                create_app(apps)


def test_a_loop_that_turns_to_another_agent_begins_a_run_at_that_gate(served):
    first, second = served.reply("now", "support").json(), served.reply("ask").json()
    assert first["run_id"] != second["run_id"] == served.reply("next").json()["run_id"]
    change = {"arguments": {"how": "not billing"}}
    assert served.lead.post(f"/v1/calls/{second['waiting'][0]['id']}/approve", json=change).json()["state"] == "denied"
