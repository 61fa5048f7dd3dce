"""What the pages of runs say, over HTTP. The model is scripted."""

import re

from service.console.desk import agent_of, text_of

from callgate.gate.gate import runtime_of
from callgate.ledger import purge
from callgate.testing import call


def test_a_timeline_shows_stages_time_and_tokens_also_after_a_purge(gate, sites):
    step = [call("count", number="x"), call("count", number=1), call("ship", order=1), call("refund", cents=500)]
    run = agent_of(gate, step).run_sync("Go", user="minji", run_id="web/7?a#b")
    done = agent_of(gate, call("read_mail", text="private"), "Bye").run_sync("Hello", user="jun")
    visitor = sites.signed_in(sites.serve(gate), gate)
    assert "/console/runs/web%2F7%3Fa%23b" in visitor.get("/runs").text
    page = visitor.get("/runs/web%2F7%3Fa%23b")
    assert re.findall('aria-current="step"><span>(.*?)<', page.text) == ["validate", "record", "execute", "approve"]
    tokens = f"{run.usage.input_tokens:,} tokens in, {run.usage.output_tokens} out"
    assert re.search(rf"Step 1 [\d:]+ · model [\d.]+ m?s · {tokens}", text_of(page))
    assert "Mail: private" in visitor.get(f"/runs/{done.id}").text
    purge.purge(runtime_of(gate).ledger, user="jun")
    text = text_of(visitor.get(f"/runs/{done.id}"))
    assert "The text has been purged." in text and not re.search("private|Hello|Bye", text)
