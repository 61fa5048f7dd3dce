"""`callgate keys`, for the people who call through the MCP gateway."""

from service.rig import in_ledger

from callgate import Gate, User
from callgate.ledger import access


def test_a_persons_key_holds_their_attributes_and_hands_them_to_its_successor(cli, ledger):
    person = ("--role", "oncall,dba", "--tenant", "acme", "--email", "민지@example.com", "--attr", "level=3")
    first = cli("keys", "create", "minji", "--scope", "MCP", *person, "--ledger", ledger, "--json").json
    second = cli("keys", "rotate", "minji", "--ledger", ledger, "--json").json
    assert first["attributes"] == second["attributes"] == {"level": 3, "email": "민지@example.com"}
    with Gate([], None, ledger) as gate:
        user = in_ledger(gate, lambda tx: access.authenticate(tx, second["secret"])).user
    assert user == User("minji", ["oncall", "dba"], "acme", email="민지@example.com", level=3)


def test_a_key_that_would_mislead_is_not_made_and_two_of_one_name_are_told_apart(cli):
    assert "one key for each" in cli("keys", "create", "alice", "--scope", "mcp,approve").err
    assert "scope mcp" in cli("keys", "create", "alice", "--email", "a@example.com").err
    assert "can't set 'roles'" in cli("keys", "create", "alice", "--scope", "mcp", "--attr", "roles=lead").err
    made = [cli("keys", "create", "alice", "--scope", scope, "--json").json["id"] for scope in ("mcp", "console")]
    said = " ".join(cli("keys", "revoke", "alice").err.split())
    assert f"{made[0]} (mcp)" in said and f"{made[1]} (console)" in said
    assert [key["state"] for key in cli("keys", "list", "--json").json] == ["active", "active"]
