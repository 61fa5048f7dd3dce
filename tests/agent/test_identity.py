"""An agent takes no run that isn't its own, with or without a name. The models are scripted."""

import runpy
import threading
import weakref

import pytest
from people import APPROVER
from release.old_app import AUDIT_KEY, new_gate
from release.test_old_ledgers import restore

from callgate import Agent, Conflict, tool
from callgate.testing import ScriptedModel, call

DESK, HR = (
    "You work at the refund desk. Refund only paid orders.",
    "You work at the HR desk. Answer questions on leave.",
)


@tool
def refund(order: int) -> int:
    return order


@tool(effect="read")
def search() -> int:
    return 1


@tool(effect="read")
def leave() -> int:
    return 1


def leave_a_run_due(agent):
    """The call is rejected, so that no open call gives away whose the run is."""
    agent.model.add(call("refund", order=1))
    run = agent.run_sync("Refund", user="u", run_id="r")
    agent.gate.reject_sync(run.waiting[0].id, APPROVER)


def assert_leaves_it(agent):
    assert agent.recover_sync() == []
    for act in (lambda: agent.resume_sync("r"), lambda: agent.run_sync("Refund", user="u", run_id="r")):
        with pytest.raises(Conflict, match="name"):
            act()
    assert agent.model.requests == []


def assert_takes_it(agent):
    agent.model.add("Sorry.")
    assert [run.text for run in agent.recover_sync()] == ["Sorry."]


@pytest.mark.parametrize(
    ("instructions", "tools"),
    [(HR, None), (DESK + " Be brief.", None), (lambda user: HR, None), (DESK, [leave]), (DESK, [refund, leave])],
)
def test_two_agents_of_one_process_keep_to_their_own_runs(gates, instructions, tools, caplog):
    desk = Agent(ScriptedModel(), gates([refund]), instructions=DESK)
    other = Agent(ScriptedModel(), gates(tools) if tools else desk.gate, instructions=instructions)
    leave_a_run_due(desk)
    assert_leaves_it(other)
    other.recover_sync()
    assert caplog.text.count("Give each agent its own name=") == 1
    assert_takes_it(desk)


@pytest.fixture
def start(tmp_path, sqlite_gates):
    """Starts an application from a file, as a new process would. The one before it has stopped by then."""
    running = []

    def start(file, instructions, tools, *, from_settings=False, name=None):
        while running:
            running.pop().close()
        running.append(sqlite_gates(tools))
        (path := tmp_path / file).parent.mkdir(exist_ok=True)
        given = "setting" if from_settings else repr(instructions)
        path.write_text(f"agent = Agent(model, gate, instructions={given}, name=name)")
        names = {"Agent": Agent, "model": ScriptedModel(), "gate": running[0], "setting": instructions, "name": name}
        return runpy.run_path(str(path), names)["agent"]

    return start


@pytest.mark.parametrize(
    ("file", "instructions", "tools"),
    [
        ("a/app.py", "Be polite. " + DESK, [refund, search]),
        ("a/app.py", DESK, [refund]),
        ("release2/app.py", DESK + " Be brief.", [refund, search, leave]),
        ("a/worker.py", DESK, [search, refund]),
    ],
)
def test_a_lone_agent_goes_on_after_a_deploy(start, file, instructions, tools):
    leave_a_run_due(start("a/app.py", DESK, [refund, search]))
    assert_takes_it(start(file, instructions, tools))


@pytest.mark.parametrize(
    ("file", "instructions", "tools"),
    [
        ("a/hr.py", DESK + " Be brief.", [refund, search]),
        ("a/hr.py", DESK, [refund, search, leave]),
        ("hr/app.py", HR, [refund, search]),
        ("a/app.py", HR, [refund, search]),
        ("a/app.py", DESK.replace("refund desk", "HR office").replace("Refund", "Approve"), [refund, search]),
        ("a/app.py", None, [refund, search, leave]),
        ("a/app.py", f"{DESK} {HR} Never discuss pay, and send anything else to a manager.", [refund, search]),
        ("a/app.py", HR, [leave, search]),
        ("a/app.py", DESK, []),
    ],
)
def test_an_agent_of_another_process_leaves_the_run(start, file, instructions, tools):
    leave_a_run_due(start("a/app.py", DESK, [refund, search]))
    other = start(file, instructions, tools)
    assert other.recover_sync() == []
    if refund not in tools:
        assert_leaves_it(other)
    assert_takes_it(start("a/app.py", DESK, [refund, search]))


def test_instructions_from_settings_may_be_edited_but_not_swapped_unless_the_name_says_so(start):
    leave_a_run_due(start("app.py", DESK, [refund], from_settings=True))
    assert start("app.py", HR, [refund], from_settings=True).recover_sync() == []
    assert_leaves_it(start("app.py", DESK, [refund], name="hr"))
    assert start("app.py", HR, [leave], name="agent").resume_sync("r").status == "failed"  # Its script is empty.
    edited = start("app.py", DESK.replace("paid", "returned"), [refund], from_settings=True)
    edited.model.add("Sorry.")
    assert edited.resume_sync("r").text == "Sorry."


def test_a_lone_agent_that_is_given_its_run_resumes_it_under_quite_new_instructions(start):
    leave_a_run_due(start("app.py", DESK, [refund], from_settings=True))
    rewritten = start("moved.py", "Something quite new.", [refund, search], from_settings=True)
    rewritten.model.add("Sorry.")
    assert rewritten.resume_sync("r").text == "Sorry."


def test_of_two_agents_the_one_that_a_deploy_edited_goes_on(sqlite_gates):
    gate = sqlite_gates([refund])
    leave_a_run_due(Agent(ScriptedModel(), gate, instructions=DESK))
    desk, hr = (Agent(ScriptedModel(), gate, instructions=text) for text in (DESK + " Be brief.", HR))
    assert_leaves_it(hr)
    assert_takes_it(desk)


def test_the_runs_of_a_released_ledger_go_to_the_agent_that_fits(ledger, gates, monkeypatch):
    monkeypatch.setenv("CALLGATE_AUDIT_KEY", AUDIT_KEY)
    restore(ledger, 1)
    with new_gate(ledger, print) as gate:
        model = ScriptedModel("Done.", repeat=True)
        assert Agent(model, gates([leave])).recover_sync() == []
        seller, other = (Agent(model, gate, instructions=text) for text in ("Sell.", HR))
        assert other.recover_sync() == []
        gone = threading.Event()
        weakref.finalize(other, gone.set)
        del other
        assert gone.wait(5)  # A thread of the ledger's may hold it for a moment longer.
        seller.instructions = "Sell more."
        assert {run.id for run in seller.recover_sync()} == {"approved", "running"}
