"""What is kept out of the ledger, out of the audit log, and away from the approver."""

import json
from pathlib import Path

import pytest
from people import APPROVER

from callgate import ConfigError, Gate, Tool, ToolError, allow, ask, tool
from callgate.gate.gate import runtime_of
from callgate.ledger.audit import Filter

SECRET = [
    *("pin", "card_pin", "PIN", "pinCode", "otp", "totp_code", "passcode", "cookie", "session_cookies", "Set-Cookie"),
    *(
        "비밀번호",
        "새_비밀번호",
        "密码",
        "パスワード",
        "contraseña",
        "card",
        "card_number",
        "access_token",
        "secret_id",
    ),
]
PERSONAL = ["iban", "payee_IBAN", "account_number", "accountNo", "routing_number", "계좌번호"]
ORDINARY = [
    "card_id",
    "cardIds",
    "card_title",
    "pin_id",
    "pinned",
    "shipping",
    "secret_name",
    "account_id",
    "footprint",
]


def logged(gate):
    events = runtime_of(gate).ledger.read_blocking(lambda tx: Filter(kind="call").page(tx, 100))
    return [(json.loads(event.arguments), event.reason) for event in events]


def test_names_decide_what_the_approver_and_the_audit_log_see(gates):
    gate = gates([Tool.from_schema("act", "", {}, lambda *_: True)])
    sent = dict.fromkeys([*SECRET, *PERSONAL, *ORDINARY], "4171")
    waiting = gate.call_sync("act", sent, user="u")
    gates([]).approve_sync(waiting.id, APPROVER)
    assert waiting.masked_arguments == sent | dict.fromkeys(SECRET, "***")
    assert [arguments for arguments, _ in logged(gate)] == [sent | dict.fromkeys([*SECRET, *PERSONAL], "***")] * 2


def test_a_refused_personal_number_stays_out_of_the_audit_log(sqlite_gates):
    schema = {"properties": {"iban": {"type": "string", "minLength": 15}}}
    gate = sqlite_gates([Tool.from_schema("pay", "", schema, print)])
    assert gate.call_sync("pay", {"iban": "DE89370400"}, user="u").state == "invalid"
    assert "DE89370400" not in str(logged(gate))


def test_a_tool_says_which_arguments_are_secret(sqlite_gates):
    def act(code: str, pin: str, iban: str, card: str, pins: bool) -> bool: ...

    gate = sqlite_gates([tool(act, mask={"code": True, "pin": False, "iban": False})])
    shown = {"code": "***", "pin": "b", "iban": "c", "card": "***", "pins": True}
    assert gate.call_sync("act", shown | {"code": "a", "card": "d"}, user="u").masked_arguments == shown
    assert logged(gate)[0][0] == shown
    for mask, message in [({"cod": True}, "Did you mean 'code'"), (["code"], "as in mask=")]:
        with pytest.raises(ConfigError, match=message):
            tool(act, mask=mask)


@tool(bind={"database": "deps.url"})
def save(database: str, rows: int) -> int:
    """Save rows. No row at all is refused."""
    if not rows:
        raise ToolError(f"Nothing to save in {database}.")
    return len(database)


def test_a_value_from_deps_is_never_stored(tmp_path):
    def send(password, rows):
        with Gate([save], [allow("*", "args.rows == 0")], tmp_path / "l.db", deps={"url": f"pg:{password}"}) as gate:
            made = gate.call_sync("save", {"rows": rows}, user="u", run_id="r")
            return gate.approve_sync(made.id, APPROVER) if made.state == "waiting" else made

    approved = send("hunter2", 1)
    assert approved.arguments == approved.masked_arguments == {"rows": 1}
    assert send("hunter2 rotated", 1).result == len("pg:hunter2 rotated")
    assert [send("hunter2 again", rows).state for rows in (1, 0)] == ["repeat", "failed"]
    assert not any(b"hunter2" in path.read_bytes() for path in Path(tmp_path).iterdir())


def test_a_call_that_ledger_format_1_stored_with_its_deps_goes_on(gates):
    def as_format_1():
        fingerprint = save.fingerprint({"rows": 1, "database": "pg:x"})
        ledger.write_blocking(lambda tx: tx.execute("UPDATE callgate_calls SET fingerprint = ?", fingerprint))

    def send():
        return gate.call_sync("save", {"rows": 1}, user="u", run_id="r")

    gate = gates([save], [ask("*")], deps={"url": "pg:x"})
    ledger = runtime_of(gate).ledger
    gate.approve_sync(send().id, APPROVER)
    for expected in ("done", "repeat"):
        as_format_1()
        assert send().state == expected
