"""Images and PDFs in messages and results, against scripted models."""

import base64
import json

import pytest
from people import APPROVER
from sdk_types import check_request

from callgate import Agent, ConfigError, File, allow, ask, tool
from callgate.gate.gate import runtime_of
from callgate.ledger.audit import verify
from callgate.testing import ScriptedModel, call, http_error

APIS = ["responses", "chat", "anthropic"]
PNG, PDF = b"\x89PNG\r\n\x1a\nthe customer's screenshot", b"%PDF-1.7 an invoice"
PNG_64, PDF_64 = base64.b64encode(PNG).decode(), base64.b64encode(PDF).decode()
SCREENSHOT, INVOICE = File(PNG, "image/png"), File(PDF, "application/pdf", name="Invoice.PDF")
OWN_IMAGE = {
    "responses": {"type": "input_image", "image_url": f"data:image/png;base64,{PNG_64}", "detail": "auto"},
    "chat": {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG_64}"}},
    "anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG_64}},
}
DOWN = http_error(503)


@tool(effect="read")
def invoice() -> File:
    return INVOICE


@tool
def sign() -> File:
    return INVOICE


@tool
def refund() -> bool:
    return True


TOOLS, POLICY = [invoice, sign, refund], [allow("refund"), ask("sign")]


def sent(model, number=-1):
    check_request(model.api, model.requests[number])
    assert not model.refused
    return json.dumps(model.requests[number])


def without_files(*replies):
    """A scripted reply of a model that reads text alone."""
    left = list(replies)
    return lambda asked: http_error(400, "No images.") if "base64" in json.dumps(asked.body) else left.pop(0)


def stored_copies(gate, data):
    tables = [f"callgate_{name}" for name in ("files", "messages", "calls", "runs", "events", "said")]
    rows = runtime_of(gate).ledger.read_blocking(lambda tx: [tx.tuples(f"SELECT * FROM {name}") for name in tables])
    return repr(rows).count(data)


@pytest.mark.parametrize("api", APIS)
def test_files_of_a_message_and_of_a_result_reach_the_model_in_its_own_form(sqlite_gates, api):
    gate, model = sqlite_gates(TOOLS, POLICY), ScriptedModel(call("invoice"), "They match.", api=api)
    run = Agent(model, gate).run_sync(["Is this my invoice?", SCREENSHOT], user="u1")
    assert run.status == "done"
    assert json.dumps(OWN_IMAGE[api]) in sent(model, 0)
    assert (sent(model).count(PNG_64), sent(model).count(PDF_64)) == (1, 1)
    assert "callgate_file" not in sent(model)
    assert gate.get_files_sync(run.calls[0].id) == [INVOICE]
    assert OWN_IMAGE[api] in gate.history_sync(run.conversation, "u1")[0]["items"][0]["content"]


@pytest.mark.parametrize("second_api", APIS)
@pytest.mark.parametrize("first_api", APIS)
@pytest.mark.parametrize("is_own_part", [False, True])
def test_a_screenshot_and_a_tools_file_outlive_a_failover(sqlite_gates, first_api, second_api, is_own_part):
    first, second = ScriptedModel(call("invoice"), DOWN, api=first_api), ScriptedModel("They match.", api=second_api)
    message = ["Is this my invoice?", OWN_IMAGE[first_api] if is_own_part else SCREENSHOT]
    assert Agent([first, second], sqlite_gates(TOOLS)).run_sync(message, user="u1").text == "They match."
    assert json.dumps(OWN_IMAGE[second_api]) in sent(second)
    assert PDF_64 in sent(second)


def test_a_file_that_the_other_format_cannot_carry_fails_the_run_and_not_the_conversation(sqlite_gates):
    first, second = ScriptedModel(DOWN, api="responses", repeat=True), ScriptedModel("Hello.", api="anthropic")
    agent = Agent([first, second], sqlite_gates([]))
    run = agent.run_sync(["What is this?", {"type": "input_image", "file_id": "file-1"}], user="u1", conversation="c")
    assert (run.status, second.requests) == ("failed", [])
    assert "a file (input_image) that the anthropic format can't carry" in run.reason
    assert agent.run_sync("Hello?", user="u1", conversation="c").status == "done"
    assert "it can't be shown to you" in sent(second)


def test_a_model_that_refuses_the_users_file_says_so_and_the_next_message_is_answered(sqlite_gates):
    model = ScriptedModel(without_files("I can't see it."), repeat=True)
    agent = Agent(model, sqlite_gates([]))
    run = agent.run_sync(["What is this?", SCREENSHOT], user="u1", conversation="c")
    assert (run.status, run.error, len(model.requests)) == ("failed", "rejected", 1)
    assert "refused a message that has a file" in run.reason
    assert agent.run_sync("Hello?", user="u1", conversation="c").status == "done"
    assert "What is this?" in sent(model)
    assert "it can't be shown to you" in sent(model)


def test_a_model_that_refuses_a_tools_file_is_told_that_there_was_one(sqlite_gates):
    model = ScriptedModel(without_files(call("invoice"), "I can't read it."), repeat=True)
    assert Agent(model, sqlite_gates(TOOLS)).run_sync("Read my invoice.", user="u1").text == "I can't read it."
    assert "Invoice.PDF" in sent(model)
    assert "it can't be shown to you" in sent(model)


def test_a_request_with_too_many_files_keeps_the_latest(sqlite_gates):
    def reply(asked):
        return http_error(413) if json.dumps(asked.body).count("base64") > 3 else "Seen."

    model = ScriptedModel(reply, repeat=True)
    agent = Agent(model, sqlite_gates([]))
    for number in range(8):
        file = File(b"image %d" % number, "image/png")
        assert agent.run_sync(["And this?", file], user="u1", conversation="c").text == "Seen."
        assert base64.b64encode(file.data).decode() in sent(model)


def test_a_file_is_stored_once_and_erased_with_the_last_run_that_has_it(gates, pass_time):
    gate = gates(TOOLS)
    first, second = ScriptedModel(call("invoice"), DOWN, DOWN), ScriptedModel("One.", "Two.", api="anthropic")
    agent = Agent([first, second], gate)
    old = agent.run_sync(["Look.", SCREENSHOT], user="u1", conversation="c")
    pass_time(1000)
    agent.run_sync([SCREENSHOT, " "], user="u1", conversation="c")
    assert (stored_copies(gate, PNG_64), stored_copies(gate, PDF_64)) == (1, 1)

    gate.purge_sync(older_than=500)
    assert (stored_copies(gate, PNG_64), stored_copies(gate, PDF_64), stored_copies(gate, "Invoice.PDF")) == (1, 0, 0)
    assert gate.get_files_sync(old.calls[0].id) == []
    first.add("Three.")
    agent.run_sync("And now?", user="u1", conversation="c")
    assert (sent(first).count(PNG_64), sent(first).count(PDF_64)) == (1, 0)

    gate.purge_sync(user="u1")
    assert stored_copies(gate, PNG_64) == stored_copies(gate, SCREENSHOT.sha256) == 0
    assert verify(runtime_of(gate).ledger).problems == []


@pytest.mark.parametrize("file", [SCREENSHOT, INVOICE])
def test_the_audit_check_finds_a_file_that_was_edited(gates, file):
    gate = gates(TOOLS)
    run = Agent(ScriptedModel(call("invoice"), "Fine."), gate).run_sync(["Look.", SCREENSHOT], user="u1")
    ledger = runtime_of(gate).ledger
    assert verify(ledger).problems == []
    ledger.write_blocking(
        lambda tx: tx.execute("UPDATE callgate_files SET base64 = 'AAAA' WHERE sha256 = ?", file.sha256)
    )
    assert verify(ledger).problems == [f"Run {run.id}: one of its files was edited or removed."]


def test_a_users_part_that_looks_like_a_stored_file_does_not_fail_the_audit_check(sqlite_gates):
    gate, part = sqlite_gates([]), {"type": "text", "text": "Hi.", "more": {"type": "callgate_file", "sha256": "ab"}}
    Agent(ScriptedModel("Hello."), gate).run_sync([part], user="u1")
    assert verify(runtime_of(gate).ledger).problems == []


@pytest.mark.parametrize(
    ("files", "state"),
    [
        ([SCREENSHOT], "waiting"),
        ([File(PNG, "image/png", trusted=True)], "done"),
        ([File(PNG, "image/png", trusted=True), INVOICE], "waiting"),
        ([File(PNG, "image/png", trusted=True), OWN_IMAGE["chat"]], "waiting"),
    ],
)
def test_a_file_marks_the_conversation_unless_it_is_trusted(sqlite_gates, files, state):
    agent = Agent(ScriptedModel(call("refund"), "Done."), sqlite_gates(TOOLS, POLICY))
    assert agent.run_sync(["Refund this.", *files], user="u1").calls[0].state == state


@pytest.mark.parametrize("api", APIS)
def test_the_file_of_a_call_that_was_approved_later_comes_with_its_note(sqlite_gates, api):
    gate, model = sqlite_gates(TOOLS, POLICY), ScriptedModel(call("sign"), "Not yet.", "Here it is.", api=api)
    agent = Agent(model, gate)
    run = agent.run_sync("Sign it.", user="u1", conversation="c")
    agent.run_sync("Any news?", user="u1", conversation="c")
    gate.approve_sync(run.waiting[0].id, by=APPROVER)
    assert agent.resume_sync(run.id).text == "Here it is."
    assert PDF_64 in sent(model)


def test_your_own_loop_gets_a_tools_file_among_the_items(sqlite_gates):
    gate = sqlite_gates(TOOLS)
    block = {"type": "tool_use", "id": "c1", "name": "invoice", "input": {}}
    response = {"id": "m1", "type": "message", "content": [block], "stop_reason": "tool_use"}
    for _ in range(2):
        (result,) = gate.handle_sync(response, user="u1", conversation="c").items[1]["content"]
        assert result["content"][-1]["source"] == {"type": "base64", "media_type": "application/pdf", "data": PDF_64}


def test_a_retried_message_is_known_by_its_files(sqlite_gates):
    agent = Agent(ScriptedModel("A cat."), sqlite_gates([]))
    for _ in range(2):
        assert agent.run_sync(["What is this?", SCREENSHOT], user="u1", run_id="r1").text == "A cat."
    with pytest.raises(Exception, match="another message"):
        agent.run_sync(["What is this?", INVOICE], user="u1", run_id="r1")


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ([SCREENSHOT] * 21, "may have 20 files"),
        ([" "], "isn't blank"),
        (["Look.", PNG], "a list of texts, Files"),
        ([{"type": "callgate_file", "sha256": SCREENSHOT.sha256}], "a list of texts, Files"),
    ],
)
def test_a_bad_message_is_refused(sqlite_gates, message, fault):
    with pytest.raises(ConfigError, match=fault):
        Agent(ScriptedModel(), sqlite_gates([])).run_sync(message, user="u1")


def test_a_file_is_read_from_a_path_and_a_bad_one_is_refused(tmp_path):
    (tmp_path / "Photo.JPG").write_bytes(b"jpeg")
    assert File.from_path(tmp_path / "Photo.JPG") == File(b"jpeg", "Image/JPEG; q=1", name="Photo.JPG")
    (tmp_path / "notes.txt").write_text("Words.")
    (tmp_path / "misnamed.jpg").write_bytes(PNG)
    assert File.from_path(tmp_path / "misnamed.jpg").media_type == "image/png"
    assert "jpeg'" not in repr(File(b"jpeg", "image/png"))
    for make, fault in [
        (lambda: File.from_path(tmp_path / "notes.txt"), "Send a text file as text"),
        (lambda: File("a.png", "image/png"), "File.from_path"),
        (lambda: File(b"", "image/png"), "from 1 to 20,000,000 bytes"),
        (lambda: File(b"<svg>", "image/svg+xml"), "must be one of image/png"),
    ]:
        with pytest.raises(ConfigError, match=fault):
            make()
