"""Serve what real providers once answered to an agent, and hold the agent to what each reply holds."""

import gzip
import json
from dataclasses import dataclass

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from exchanges import read, request, shared

from callgate import Agent, Budget, Gate, Tool, events
from callgate.models import Model, ModelError
from callgate.testing.bodies import encode, turn_body
from callgate.testing.history import checked_steps

AFTERWARDS = "This scripted answer follows the recorded reply."
HISTORY = {"responses": "input", "chat": "messages", "anthropic": "messages"}
CALL_TYPES = ("function_call", "function", "tool_use")
# Besides what a server is known to have accepted back, these are fields of the formats' own request types.
STANDARD_FIELDS = {"role", "content", "refusal", "annotations", "index", "citations", "caller", "status"}
REASONING_FIELDS = {"reasoning", "reasoning_content", "reasoning_details", "extra_content", "thought_signature"}


class Replayer:
    """Answers a conversation's first request with a record, and the later ones with a scripted text."""

    def start(self, record):
        self.record, self.requests = record, []

    async def answer(self, incoming):
        record = self.record
        self.requests.append(await incoming.json())
        if len(self.requests) > 1:
            return web.json_response(body=encode({**turn_body(record["api"], {}, 0, [AFTERWARDS], False), "usage": {}}))
        kind = "text/event-stream" if record["streamed"] else "application/json"
        return web.Response(status=record["status"], body=record["body"].encode(), content_type=kind)


def called_schemas(record):
    """Return the schema of each tool that a reply calls, or None for one that was not offered."""
    offered = {
        tool["name"]: tool.get("input_schema") or tool.get("parameters") or {"type": "object"}
        for tool in (each.get("function", each) for each in record["tools"])
    }
    return {each["name"]: offered.get(each["name"]) for each in record["expect"].get("calls", [])}


class Gates:
    """Gives a gate with the tools that a reply calls. Replies share one unless they disagree about a tool."""

    def __init__(self, records):
        self.ran, self.places, groups = [], {}, [{}]  # The first has no tools, for the replies with no calls.
        for record in records:
            schemas = called_schemas(record)
            fits = (
                place
                for place, group in enumerate(groups)
                if bool(place) == bool(schemas) and len(group) < 12 and group | schemas == schemas | group
            )
            self.places[record["id"]] = place = next(fits, len(groups))
            groups[place : place + 1] = [(groups[place] if place < len(groups) else {}) | schemas]
        self.made = [
            Gate([self.tool(name, schema) for name, schema in group.items() if schema], ledger="sqlite://")
            for group in groups
        ]

    def get(self, record):
        return self.made[self.places[record["id"]]]

    def tool(self, name, schema):
        async def note(arguments, ctx):
            self.ran.append((name, arguments))
            return "ok"

        return Tool.from_schema(name, "A recorded tool.", schema, note, effect="read", outbound=False)


@dataclass
class Played:
    run: object
    shown: str
    ran: list
    requests: list


async def play(record, model, gates, replayer):
    replayer.start(record)
    gates.ran.clear()
    agent, shown = Agent(model, gates.get(record), budget=Budget(calls=200)), ""
    options = dict.fromkeys(["user", "conversation"], record["id"][-100:])
    if record["streamed"]:
        async for run in agent.stream("Hello.", **options):
            shown += run.text if isinstance(run, events.Text) else ""
    else:
        run = await agent.run("Hello.", **options)
    if len(replayer.requests) == 1:
        assert (await agent.run("And then?", **options)).text == AFTERWARDS, "the conversation is dead"
    return Played(run, shown.removesuffix(AFTERWARDS), list(gates.ran), replayer.requests)


def objects(value):
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects(child)


def has_all(found, wanted):
    return all(found.get(key, "" if key == "text" else None) == value for key, value in wanted.items())


def is_within(sent, got):
    """The gate fills in defaults, and reads the null of an optional property as absent."""
    if isinstance(sent, dict) and isinstance(got, dict):
        return all(is_within(value, got.get(key)) for key, value in sent.items() if value is not None)
    if isinstance(sent, list) and isinstance(got, list):
        return len(sent) == len(got) and all(map(is_within, sent, got))
    return sent == got and isinstance(sent, bool) == isinstance(got, bool)


def check_error(error, played):
    run = played.run
    assert not played.ran and not run.calls
    if error["kind"] == "bad_generation":
        assert (run.status, run.text, run.steps) == ("done", AFTERWARDS, 2), "the model was not asked again"
    else:
        assert run.status == "failed"
        assert " ".join(error["message"].split()) in run.reason, "the message is lost"


async def check_kind(error, record, model, replayer):
    replayer.start(record)
    try:
        reply = await model.request(request(record["api"]))
    except ModelError as raised:
        assert raised.kind == error["kind"], "kind"
    else:
        assert error["kind"] == "bad_generation" and error["message"] in reply.fault, "kind"


def check_turn(record, played):
    expect, run = record["expect"], played.run
    calls = expect["calls"]
    assert [call.tool for call in run.calls] == [each["name"] for each in calls], "calls"
    assert [call.state == "done" for call in run.calls] == [each["valid"] and not expect["cut_off"] for each in calls]
    # A run shows neither of these for a reply with calls, or for one that is cut off.
    reply = read(record["api"], record["body"].encode())
    assert (reply.text, reply.finish) == (expect["text"], expect["finish"]), "text or stop reason"
    valid = [] if expect["cut_off"] else [each for each in calls if each["valid"]]
    assert is_within([[each["name"], each["arguments"]] for each in valid], [list(each) for each in played.ran]), "ran"
    if expect["cut_off"]:
        assert run.status == "failed" or run.text == AFTERWARDS, "a cut-off reply was taken as the answer"
    else:
        assert (run.status, run.text) == ("done", AFTERWARDS if calls else expect["text"]), "answer"
    if record["streamed"]:
        has_commentary = '"commentary"' in record["body"]
        assert played.shown.endswith(expect["text"]) if has_commentary else played.shown == expect["text"], "streamed"
    if usage := expect.get("usage"):
        assert (run.usage.input_tokens, run.usage.total_tokens) == (usage["input"], usage["total"]), "usage"


def check_next_request(record, body):
    api, expect = record["api"], record["expect"]
    checked_steps(api, body)
    sent = list(objects(body[HISTORY[api]]))
    for keep in expect["keep"]:
        is_kept = any(has_all(each, wanted) for each in sent for wanted in keep["one_of"])
        assert is_kept or not keep["needed"], "something that must go back is missing"
        signatures = [wanted["signature"] for wanted in keep["one_of"] if "signature" in wanted]
        assert is_kept or not any(each.get("signature") in signatures for each in sent), "a signature lacks its text"
    if thinking := expect.get("thinking"):
        chunks = [chunk for each in sent if each.get("type") == "thinking" for chunk in each["thinking"]]
        assert "".join(chunk["text"] for chunk in chunks) == thinking, "thinking"
    if api == "chat":
        turn = [message for message in body["messages"] if message["role"] == "assistant"]
        fields = {key for message in turn for each in (message, *message.get("tool_calls", ())) for key in each}
        assert record["server"] != "groq" or not fields & {"channel", "reasoning_content"}, "fields that Groq refuses"
        accepted = {key for each in objects(record["accepted_next"]) for key in each}
        known = accepted | STANDARD_FIELDS | REASONING_FIELDS
        assert not record["accepted_next"] or fields <= known, f"unaccepted fields {fields - known}"
    if record["accepted_next"] and expect["calls"]:
        ids = [
            {each.get(key) for each in objects(turn) if each.get("type") in CALL_TYPES for key in ("id", "call_id")}
            for turn in (body[HISTORY[api]], record["accepted_next"])
        ]
        assert {each for each in ids[1] if each and each in record["body"]} <= ids[0], "a call's id changed"


@pytest.fixture(scope="module")
def records():
    with gzip.open(shared("data/replies/replies.jsonl.gz"), "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


@pytest.mark.parametrize("api", HISTORY)
async def test_no_recorded_reply_is_mishandled(records, api):
    records = [record for record in records if record["api"] == api]
    replayer, gates, app, faults = Replayer(), Gates(records), web.Application(client_max_size=2**24), []
    app.router.add_post("/{path:.*}", replayer.answer)
    async with TestServer(app, host="127.0.0.1") as server:
        prefix = "openai" if api == "responses" else api
        model = Model(f"{prefix}:recorded", base_url=str(server.make_url("")), api_key="key-for-tests", retries=0)
        for record in records:
            try:
                played = await play(record, model, gates, replayer)
                if error := record["expect"].get("error"):
                    check_error(error, played)
                    await check_kind(error, record, model, replayer)
                else:
                    check_turn(record, played)
                    check_next_request(record, played.requests[1])
            except AssertionError as fault:
                faults.append(f"{record['id']}: {str(fault)[:200]}")
    for gate in gates.made:
        gate.close()
    assert not faults, f"{len(faults)} mishandled:\n" + "\n".join(faults)
