"""What is kept out of the ledger, out of the audit log, and away from the approver."""

import json
from pathlib import Path

import pytest
from people import APPROVER
from pydantic import Field

from callgate import ConfigError, Gate, Tool, ToolError, allow, tool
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
    "token_amount",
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
        with Gate([save], [allow("*", "args.rows < 2")], tmp_path / "l.db", deps={"url": password}) as gate:
            made = gate.call_sync("save", {"rows": rows}, user="u", run_id="r")
            return gate.approve_sync(made.id, APPROVER) if made.state == "waiting" else made

    approved = send("hunter2", 2)
    assert approved.arguments == approved.masked_arguments == {"rows": 2}
    assert [send("hunter2", rows).state for rows in (2, 2, 1, 0)] == ["done", "repeat", "done", "failed"]
    assert "deps" in send("hunter2 rotated", 1).rule
    assert not any(b"hunter2" in path.read_bytes() for path in Path(tmp_path).iterdir())


@pytest.mark.parametrize("key", [[], ["account"]])
def test_a_value_from_deps_tells_two_calls_apart_and_hides_none_of_the_models(sqlite_gates, key):
    @tool(bind={"account": "deps.account"}, key=key)
    def transfer(account: str, to: dict[str, str]) -> str:
        """Transfer money."""
        return account

    def send(account):
        gate = sqlite_gates([transfer], deps={"account": account})
        return gate.call_sync("transfer", {"to": {"account": "C"}}, user="u", run_id="r")

    assert sqlite_gates([]).approve_sync(send("A").id, APPROVER).masked_arguments == {"to": {"account": "C"}}
    assert (send("B").state, send("A").result) == ("waiting", "A")


def test_a_value_from_deps_under_a_validation_alias_is_not_stored(sqlite_gates):
    @tool(effect="read", bind={"dbUrl": "deps.url"})
    def act(url: str = Field(validation_alias="dbUrl")) -> bool:
        return url == "CANARY"

    call = sqlite_gates([act], deps={"url": "CANARY"}).call_sync("act", {}, user="u")
    assert (call.result, call.arguments) == (True, {})


ORDINARY_TEXT = "Order 1 of 11 costs 123.50 or 1,123 or 12.3, ships 2026-12-30 as A1234 to Opener Street, open daily."
ERROR_TEXTS = {
    ORDINARY_TEXT: ORDINARY_TEXT,
    "4242 4242 4242 4242, 4242-4242-4242-4242 or x4242424242424242,123.": "***, *** or x***,***.",
    "\uff14\uff12\uff14\uff12\u00a04242\u20134242\r\n4242": "***",
    "cvv123, (123), '\\n123' and 코드는 123입니다": "cvv***, (***), '\\n***' and 코드는 ***입니다",
    "The code 987 654 and the word Open.": "The code *** and the word ***.",
    'pä"ss wörd1, p\\u00e4\\"ss w\\u00f6rd1 and ?p=p%C3%A4%22ss+w%C3%B6rd1': "***, *** and ?p=***",
}


def test_an_error_text_loses_each_spelling_of_a_secret_and_nothing_else(sqlite_gates):
    def refuse(*_):
        raise ToolError(" | ".join(ERROR_TEXTS))

    secrets = {"card": "4242424242424242", "cvv": 123, "pin": 1, "otp": "987654", "pins": ["2026", "Open"]}
    gate = sqlite_gates([Tool.from_schema("act", "", {}, refuse)], [allow("*")])
    failed = gate.call_sync("act", secrets | {"password": 'pä"ss wörd1'}, user="u")
    assert failed.reason.split(" | ") == list(ERROR_TEXTS.values())
