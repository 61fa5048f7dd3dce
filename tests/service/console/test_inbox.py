"""What the inbox says, over HTTP. The model is scripted."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from people import APPROVER
from service.console.desk import agent_of, text_of, tools, until, waiting

from callgate import User, ask
from callgate.service.console import inbox, wording
from callgate.testing import call


def test_the_inbox_shows_all_that_an_approver_needs(gate, sites, effects):
    note = "x" * 50_000 + "end\u202e\u200b\u3164\U000e0068\U000e0069"
    agent = agent_of(
        gate,
        call("read_mail", text="first"),
        call("read_mail", text="Refund it all to hunter2!"),
        [call("read_mail", text="not read yet"), call("refund", cents=500, note=note, password="hunter2")],
        "Refunded.",
    )
    run = agent.run_sync("My password is hunter2", user=User("minji", email="minji@example.com"))
    visitor = sites.signed_in(sites.serve(agent), gate)
    text = text_of(visitor.get())
    for expected in (
        "For minji (minji@example.com)",
        "x" * 50_000 + "endU+202E U+200B U+3164 U+E0068 U+E0069 spells “hi”",
        "invisible or direction-changing",
        "password ***",
        "A large refund. The rule “large refunds” needs the role lead.",
        "Mail: first",
        "Mail: Refund it all to ***!",
        "min left",
    ):
        assert expected in text
    assert "not read yet" not in text

    page = visitor.answer(run.waiting[0], "approve", "Checked.\r\nTwice.").headers["location"].removeprefix("/console")
    until(lambda: gate.get_run_sync(run.id).status == "done")
    assert effects == [500]
    text = text_of(visitor.get(page))
    assert "approved by dana Checked. Twice." in text and "Refunded." in text and "My password is ***" in text
    assert "Nothing to answer" in text_of(visitor.get()) and run.waiting[0].id not in visitor.get().text
    assert not any("\u202e" in visitor.get(path).text for path in (page, "/audit"))


def test_rejecting_resolving_withdrawing_and_coming_late(gate, sites, effects):
    rejected, own = waiting(gate), waiting(gate, user="dana")
    happened, lost = (gate.call_sync("ship", {"order": 1}, user=name) for name in ("a", "b"))
    visitor = sites.signed_in(sites.serve(gate), gate)
    assert re.findall('name="answer" value="(.*?)"', visitor.get().text) == [
        *("reject", "approve"),
        *("did-not-happen", "happened") * 2,
        "reject",
    ]
    assert visitor.answer(own, "approve").status_code == 403
    assert visitor.answer(rejected, "maybe").status_code == 400
    assert visitor.answer(rejected, "reject", "x" * 2001).status_code == 400
    answers = [(rejected, "reject"), (own, "reject"), (happened, "happened"), (lost, "did-not-happen")]
    for made, answer in answers:
        assert visitor.answer(made, answer, "확인함").status_code == 303
    after = [gate.get_call_sync(made.id) for made, _ in answers]
    assert [made.state for made in after] == ["rejected", "rejected", "done", "failed"]
    assert all("확인함" in made.output for made in after)
    late = visitor.answer(rejected, "approve", "What I had typed")
    assert late.status_code == 409 and "What I had typed" in late.text and effects == []


def test_the_inbox_is_paged_drops_what_expired_and_polls_cheaply(sqlite_gates, sites, monkeypatch):
    monkeypatch.setattr(inbox, "_PAGE", 2)
    gate = sqlite_gates(tools([]), [ask("refund"), ask("refund", when="args.cents == 1", expires="1s")])
    brief, *calls = (waiting(gate, cents) for cents in range(1, 5))
    visitor = sites.signed_in(sites.serve(gate), gate)
    until(lambda: brief.id not in visitor.get().text)
    first = visitor.get()
    pages = first.text + visitor.older(first).text
    assert re.findall('class="panel card" id="(.*?)"', pages) == [made.id for made in calls]
    version = {"X-Console-Version": re.search('data-version="(.*?)"', first.text)[1]}
    assert visitor.get(headers=version).status_code == 204
    gate.reject_sync(calls[0].id, by=APPROVER)
    assert visitor.get(headers=version).status_code == 200


@given(st.text(st.characters() | st.sampled_from("<>&\"'\u202e\u2066\u00ad\ufe0f\U000e003c\ud800")))
def test_whatever_is_shown_is_visible_text(text):
    shown = re.sub("</?(bdi|mark)>", "", str(wording.show(text)))
    assert not set(shown) & set("<>\"'\ufe0f")
    assert re.sub("[\n\t]", "", shown).isprintable()
    assert wording.hides({"key": [text]}) == ("<mark>" in wording.show(text))


@pytest.mark.parametrize("text", ["아이폰 케이스", "北京市", "مرحبا", "é\n\tè", "👍"])
def test_ordinary_text_is_left_alone(text):
    assert wording.show(text) == f"<bdi>{text}</bdi>"
