"""One console for agents whose gates differ. The models are scripted."""

import html
import re

from service.console.desk import new_key
from service.test_several_agents import Team

from callgate import User


def test_each_call_is_shown_and_changed_by_its_own_gate(sqlite_gates, sites):
    teams = Team("support", sqlite_gates), Team("billing", sqlite_gates)
    support, billing = (team.agent.run_sync("ask", user=User("u1", tenant="acme")).waiting[0] for team in teams)
    base = sites.serve([team.agent for team in teams])
    staff = sites.visitor(base)
    staff.sign_in(new_key(teams[0].gate, scopes=["approve"], roles=["billing-staff"]))

    assert [call.id in staff.get().text for call in (support, billing)] == [False, True]
    assert [staff.get(f"/calls/{call.id}").status_code for call in (support, billing)] == [404, 200]
    assert [staff.get(f"/runs/{call.run_id}").status_code for call in (support, billing)] == [404, 200]
    assert staff.answer(support, "approve").status_code == 404
    seen_at = html.unescape(re.search('name="seen_at" value="(.*?)"', staff.get(f"/calls/{billing.id}/change").text)[1])
    staff.post(f"/calls/{billing.id}/change", csrf=staff.token(), seen_at=seen_at, **{"argument-0": "not billing"})
    assert [call.state for call in teams[1].gate.get_run_sync(billing.run_id).calls] == ["replaced", "denied"]

    assert staff.post("/pauses", csrf=staff.token(), do="pause", tools="billing_status").status_code == 303
    assert teams[1].gate.call_sync("billing_status", {}, user=User("u1", tenant="acme")).state == "skipped"
