"""The gate refuses no sound call of a real model. A scripted model gives the replies that were recorded."""

import json
from collections import Counter

import pytest
from jsonschema import Draft202012Validator
from servers import shared

from benchmarks.policy.recordings import DOMAINS, ERROR_PREFIX, load_domain
from benchmarks.policy.replayer import Replayer


def is_valid(tool, arguments):
    """Judge arguments by the manual's rules, with another validator than the gate's."""
    schema = tool["parameters"]
    closed = {"additionalProperties": False} if schema.get("properties") else {}
    return Draft202012Validator(closed | schema).is_valid(arguments)


def shown_text(recorded):
    """Return a recorded result as the model should see it, which for JSON is without the blanks."""
    if isinstance(result := recorded.parsed_result, str):
        return result.removeprefix(ERROR_PREFIX)
    return json.dumps(result, separators=(",", ":"), ensure_ascii=False)


def expected_states(tools, turn):
    """Yield the state in which each call of a turn should end, from the recording alone."""
    done_writes = []
    for recorded in turn.calls:
        tool, arguments = tools.get(recorded.tool), json.loads(recorded.arguments)
        if tool is None or not is_valid(tool, arguments):
            yield "invalid"
        elif (recorded.tool, arguments) in done_writes:
            yield "repeat"
        elif recorded.failed:
            yield "failed"
        else:
            yield "done"
            if tool["effect"] == "write":
                done_writes.append((recorded.tool, arguments))


@pytest.mark.parametrize("name", DOMAINS)
async def test_no_recorded_call_is_wrongly_refused(name):
    domain, states = load_domain(shared(f"data/tau/{name}")), Counter()
    replayer = Replayer(domain, "sqlite://")
    with replayer.gate:
        for conversation in domain.conversations:
            runs = await replayer.replay(conversation)
            for turn, run in zip(conversation.turns, runs, strict=True):
                assert (run.status, run.text) == ("done", turn.answer), (conversation.id, run.reason)
                for recorded, call, state in zip(
                    turn.calls, run.calls, expected_states(domain.tools, turn), strict=True
                ):
                    assert call.state == state, (conversation.id, recorded, call.rule, call.reason)
                    if state in ("done", "failed"):
                        assert call.arguments == json.loads(recorded.arguments)
                        assert shown_text(recorded) in call.output
                    states[state] += 1
    assert states["done"] and states["failed"]
