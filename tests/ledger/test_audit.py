"""Promise 8: everything is on record, and secrets are not."""

import csv
import json
import logging
import stat

import pytest
from people import APPROVER
from pydantic import BaseModel, SecretStr, field_validator

from callgate import Agent, Gate, LedgerError, Tool, ToolError, User, allow, ask, limit, settings, tool
from callgate.gate.gate import runtime_of
from callgate.ledger import audit, exports
from callgate.ledger.purge import purge
from callgate.testing import ScriptedModel, call

ANYTHING = [allow("*", after_untrusted=True)]
echo = Tool.from_schema("echo", "", {}, lambda arguments, ctx: "RESULT", effect="read", trusted=True)
save = Tool.from_schema("save", "", {}, lambda arguments, ctx: "RESULT", trusted=True)


def ledger_of(gate):
    return runtime_of(gate).ledger


def events(gate, **filters):
    return [json.loads(line) for line in exports.json_lines(audit.events(ledger_of(gate), audit.Filter(**filters)))]


def sql(gate, *statements):
    ledger_of(gate).write_blocking(lambda tx: [tx.execute(statement) for statement in statements])


def problems(gate, seal=None):
    return audit.verify(ledger_of(gate), seal).problems


def test_each_move_is_an_event_with_who_what_and_why(gates):
    gate = gates([save], [ask("save", name="large")])
    user = User("u", ip="192.0.2.1", request_id="req-1")
    gate.approve_sync(gate.call_sync("save", {"n": 1}, user=user).id, by=APPROVER)
    gate.call_sync("save", {"n": 1}, user=user)
    *_, last = log = events(gate)
    assert [event["outcome"] for event in log] == ["waiting", "approved", "running", "done"]
    expected = {"request_id": "req-1", "user": "u", "ip": "192.0.2.1", "tool": "save", "arguments": {"n": 1}}
    assert last == last | expected | {"rule": "large", "approver": "lead"} and last["duration_ms"] >= 0
    assert "RESULT" not in json.dumps(log)
    assert events(gate, state="done", user="u", tool="save", since=1) == [last] and events(gate, until=1) == []


SECRET = "password Pass_Word newPASSWD token accessToken ACCESS_TOKEN authtoken refresh_tokens api_key X-API-Key APIKey"
SECRET += " clientSecret SSN user_ssn card cardNumber credit-card CREDITCARD Authorization"
PLAIN = "max_tokens maxOutputTokens tokenizer discard wildcard cardinality classname secretary author key"


def test_masking_by_key(sqlite_gates):
    gate = sqlite_gates([echo])
    gate.call_sync("echo", {"a": [{"b": dict.fromkeys((SECRET + " " + PLAIN).split(), "x")}]}, user="u")
    expected = dict.fromkeys(SECRET.split(), "***") | dict.fromkeys(PLAIN.split(), "x")
    assert events(gate)[0]["arguments"] == {"a": [{"b": expected}]}


class Login(BaseModel):
    user: str
    pin: SecretStr
    codes: list[SecretStr] | None = None

    @field_validator("pin")
    @classmethod
    def _short(cls, value):
        if "long" in value.get_secret_value():
            raise ValueError(f"{value.get_secret_value()} is too long")
        return value


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("login", {"user": "raises", "pin": "CANARY-'\"é", "codes": ["CANARY-2"]}),
        ("login", {"user": "refuses", "pin": "CANARY-1"}),
        ("login", {"user": "u", "pin": ["CANARY-1"]}),
        ("login", {"user": "u", "pin": "CANARY-long"}),
        ("login", {"user": "u", "pinn": "CANARY-1"}),
        ("login", {"user": {"password": "CANARY-1"}, "pin": "x", "codes": [{"a": "CANARY-2"}]}),
        ("login", '{"user": "u", "pin": "CANARY-1"'),
        ("logn", {"user": "u", "pin": "CANARY-1"}),
    ],
)
def test_a_secret_leaks_through_no_error(sqlite_gates, caplog, name, arguments):
    @tool(idempotent=True)
    def login(form: Login) -> None:
        secrets = [secret.get_secret_value() for secret in (form.pin, *(form.codes or ()))]
        if form.user == "refuses":
            raise ToolError(f"bad pin {secrets[0]}")
        raise ValueError(f"bad pin {secrets[0]}") from KeyError(secrets)

    caplog.set_level(logging.DEBUG)
    gate = sqlite_gates([login], ANYTHING)
    made = gate.call_sync(name, arguments, user="u")
    logged = [vars(record) for record in caplog.records]
    assert made.state != "done" and "CANARY" not in str(
        [made, made.output, made.masked_arguments, events(gate), logged]
    )
    if made.state == "unknown":
        assert all(word in caplog.text for word in ("login", made.id, "ValueError", "bad pin"))


def test_csv_keeps_formulas_and_escapes_as_text(sqlite_gates):
    gate = sqlite_gates([echo])
    gate.call_sync("=cmd|' /C calc'!A0\x1b[2J", {"a": "한\n,"}, user=User("@SUM(1)", ip=" +1\r=2"))
    (row,) = csv.DictReader(exports.csv_lines(audit.events(ledger_of(gate))))
    assert (row["user"], row["ip"], json.loads(row["arguments"])) == ("'@SUM(1)", "' +1\\x0d=2", {"a": "한\n,"})
    assert row["tool"].startswith("'=") and "\x1b" not in str(row.values())


def test_exports_spell_out_what_a_reader_cannot_see(sqlite_gates):
    hidden = "\u202e\u2066\u200f\u061c\u200b\u00ad\ufeff\u3164\U000e0041"
    gate = sqlite_gates([echo])
    gate.call_sync("echo", {"file": f"a{hidden}한"}, user=User("u", ip=hidden))
    for form in (exports.json_lines, exports.csv_lines):
        text = "".join(form(audit.events(ledger_of(gate)))).removeprefix("\ufeff")
        assert not set(hidden) & set(text) and "\\u202e" in text and "한" in text
    assert events(gate)[0]["arguments"] == {"file": f"a{hidden}한"}


@pytest.fixture
def logged(gates):
    gate = gates([echo])
    for run_id in "aab":
        gate.call_sync("echo", {"n": 1}, user="u", run_id=run_id)
    return gate


SWAP = [f"UPDATE callgate_events SET id = {new} WHERE id = {old}" for new, old in [(99, 2), (2, 3), (3, 99)]]


@pytest.mark.parametrize(
    "tampering",
    [
        ["UPDATE callgate_events SET outcome = 'denied' WHERE id = 2"],
        ["UPDATE callgate_events SET time = time + 1 WHERE id = 1"],
        ["UPDATE callgate_events SET arguments = '{}' WHERE id = 2"],
        ["UPDATE callgate_events SET arguments = NULL, salt = NULL WHERE id = 2"],
        ["DELETE FROM callgate_events WHERE id = 2"],
        ["DELETE FROM callgate_events WHERE id = 4"],
        ["DELETE FROM callgate_runs WHERE id = 'b'"],
        ["UPDATE callgate_calls SET state = 'denied' WHERE run_id = 'b'"],
        ["UPDATE callgate_calls SET arguments = '{\"n\":2}' WHERE run_id = 'b'"],
        ["DELETE FROM callgate_calls WHERE run_id = 'b'"],
        SWAP,
    ],
)
def test_verify_finds_tampering(logged, tampering):
    assert problems(logged) == []
    sql(logged, *tampering)
    assert problems(logged)


def test_a_seal_finds_a_removed_run_and_outlives_new_events(logged):
    seal = audit.seal(ledger_of(logged))
    logged.call_sync("echo", {}, user="u", run_id="a")
    assert problems(logged, seal) == []
    sql(logged, "DELETE FROM callgate_events WHERE run_id = 'b'", "DELETE FROM callgate_runs WHERE id = 'b'")
    assert problems(logged) == ["Run b: it has calls, but the run and its events were removed."]
    sql(logged, "DELETE FROM callgate_calls WHERE run_id = 'b'")
    assert problems(logged) == [] and problems(logged, seal)


def test_a_key_signs_the_chain_and_can_be_rotated(logged, gates, monkeypatch):
    seal = audit.seal(ledger_of(logged))
    monkeypatch.setenv("CALLGATE_AUDIT_KEY", "one")
    keyed = gates([echo])
    keyed.call_sync("echo", {}, user="u", run_id="c")
    assert "not signed" in problems(keyed)[0] and problems(keyed, seal) == []
    with pytest.raises(LedgerError, match="CALLGATE_AUDIT_KEY"):
        logged.call_sync("echo", {}, user="u", run_id="c")
    monkeypatch.setenv("CALLGATE_AUDIT_KEY", "two")
    assert problems(gates([]), seal)
    monkeypatch.setenv("CALLGATE_OLD_AUDIT_KEYS", "one")
    gates([echo]).call_sync("echo", {}, user="u", run_id="c")
    assert problems(gates([]), seal) == []


def test_one_alert_for_a_user_whatever_others_do(gates, caplog):
    alerts = []
    gate = gates([echo], [limit("*", 999, window="1m")], on_alert=alerts.append)
    for number in range(1, 14):
        gate.call_sync("nope", {}, user="u")
        gate.call_sync("echo", {}, user=User("u", tenant="other"))
        assert len(alerts) == (number > 10)
    assert alerts[0]["user"] == "u" and len(events(gate, kind="alert")) == caplog.text.count("Alert") == 1


def test_old_faults_leave_the_window(sqlite_gates):
    alerts = []
    gate = sqlite_gates([echo], [limit("*", 999, window="1m")], on_alert=alerts.append)
    for name in ["nope"] * 10 + ["echo"] * 90 + ["nope"] * 10:
        gate.call_sync(name, {}, user="u")
    assert alerts == [] and gate.call_sync("nope", {}, user="u") and len(alerts) == 1


def test_an_alert_can_block_its_user_for_a_time(gates, pass_time):
    gate = gates([echo], [settings(block_after_alert="1h")])
    for _ in range(11):
        gate.call_sync("nope", {}, user="u")
    assert [gate.call_sync("echo", {}, user=user).state for user in "uv"] == ["denied", "done"]
    pass_time(3600)
    assert gate.call_sync("echo", {}, user="u").state == "done"


def everything_in(gate):
    tables = ("conversations", "runs", "messages", "calls", "events")
    return str(ledger_of(gate).read_blocking(lambda tx: [tx.tuples(f"SELECT * FROM callgate_{t}") for t in tables]))


def test_purge_erases_text_but_not_open_calls_quotas_or_the_chain(gates, ledger, tmp_path):
    gate = gates([echo, save], [*ANYTHING, ask("save", "args.n == 2"), limit("save", 3, sum="args.n")])
    model = ScriptedModel(call("save", n=1, text="GONE"), "GONE", call("save", n=2, text="OPEN"), "ok", "ok")
    agent = Agent(model, gate)
    agent.run_sync("GONE", user=User("u", email="GONE", ip="GONE"), conversation="c")
    waiting = agent.run_sync("OPEN", user="u", conversation="c")
    gate.call_sync("echo", {"text": "OTHER"}, user=User("u", tenant="t"))
    seal = audit.seal(ledger_of(gate))
    assert purge(ledger_of(gate), older_than=3600).purged == 0
    purged = purge(ledger_of(gate), user="u")
    left = everything_in(gate)
    assert (purged.purged, purged.kept) == (1, 1) and "GONE" not in left and "OPEN" in left and "OTHER" in left
    assert all(b"GONE" not in path.read_bytes() for path in tmp_path.glob("ledger.db*"))
    gate.approve_sync(waiting.waiting[0].id, by=APPROVER)
    assert agent.resume_sync(waiting.id).status == "done" and "GONE" not in json.dumps(model.requests[-1])
    assert purge(ledger_of(gate), older_than=0).purged == 2 and "OPEN" not in everything_in(gate)
    assert gate.call_sync("save", {"n": 1}, user="u").state == "denied"
    assert agent.run_sync("hello", user="u", conversation="c").status == "done" and problems(gate, seal) == []


def test_a_newer_ledger_is_refused(logged, gates):
    sql(logged, "INSERT INTO callgate_version VALUES (99)")
    with pytest.raises(LedgerError, match="newer callgate"):
        gates([])


def test_the_file_is_private_and_a_newer_one_stays_untouched(tmp_path):
    path = tmp_path / "한 글" / "ledger.db"
    path.parent.mkdir()
    with Gate([echo], ledger=f"sqlite:///{path}") as gate:
        sql(gate, "INSERT INTO callgate_version VALUES (99)")
        assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}
    before = path.read_bytes()
    with pytest.raises(LedgerError):
        Gate([], ledger=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(("gates_made", "calls_each"), [(1, 900), (45, 20)])
def test_sqlites_log_stays_short_while_another_gate_keeps_it_open(sqlite_gates, tmp_path, gates_made, calls_each):
    ping = tool(lambda: 1, name="ping", effect="read")
    sqlite_gates([ping]).call_sync("ping", {}, user="idle")
    for _ in range(gates_made):
        with sqlite_gates([ping]) as gate:
            for number in range(calls_each):
                assert gate.call_sync("ping", {}, user=f"u{number}").state == "done"
    assert (tmp_path / "ledger.db-wal").stat().st_size < 32 * 2**20
