"""Spans and metrics. A provider can be set once in a process, so each scenario runs in its own."""

import json
import os
import subprocess
import sys

import pytest

SCENARIO = """
import json
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from callgate import Agent, Gate, User, tool
from callgate.testing import FakeProvider, call, http_error

spans, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(spans))
trace.set_tracer_provider(provider)
metrics.set_meter_provider(MeterProvider([reader]))

@tool
def pay(note: str, password: str, iban: str) -> str:
    with trace.get_tracer("app").start_as_current_span("bank"):
        return "CONTENT"

paying = call("pay", note="CONTENT\\u202e", password="CANARY", iban="CANARY1")
replies = [call("CONTENT"), paying], http_error(401, "CONTENT"), "CONTENT"
with FakeProvider(*replies) as fake:
    agent = Agent(fake.model("chat"), Gate([pay], ledger="sqlite://"), name="desk")
    run = agent.run_sync("CONTENT", user="u", conversation="c")
    agent.gate.approve_sync(run.waiting[0].id, by=User("lead", "approver"))
    assert [agent.resume_sync(run.id).status for _ in range(2)] == ["failed", "done"]
found = json.loads(reader.get_metrics_data().to_json())["resource_metrics"][0]["scope_metrics"][0]["metrics"]
print(json.dumps([
    [json.loads(span.to_json()) for span in spans.get_finished_spans()],
    {metric["name"]: metric["data"]["data_points"] for metric in found},
]))
"""


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="module")
def output():
    return python(SCENARIO)


def test_spans_nest_name_the_deciding_stage_and_link_across_a_resume(output):
    spans, _ = json.loads(output)
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    first, *resumed = [span for span in spans if span["name"] == "invoke_agent desk"]
    assert [span["links"][0]["context"]["span_id"] for span in resumed] == [first["context"]["span_id"]] * 2
    tools = [span for span in spans if span["name"].startswith("execute_tool")]
    assert [(s["name"], s["attributes"]["callgate.call.stage"], s["attributes"].get("error.type")) for s in tools] == [
        ("execute_tool unknown", "validate", "invalid"),
        ("execute_tool pay", "approve", None),
        ("execute_tool pay", "record", None),
    ]
    chats = [span for span in spans if span["name"].startswith("chat ")]
    assert [span["attributes"].get("error.type") for span in chats] == [None, "rejected", None]
    assert chats[0]["kind"] == "SpanKind.CLIENT" and chats[0]["attributes"]["gen_ai.usage.input_tokens"] > 0
    assert {names[span["parent_id"]] for span in tools + chats} == {"invoke_agent desk"}
    assert [names[span["parent_id"]] for span in spans if span["name"] == "bank"] == ["execute_tool pay"]


def test_metrics_count_outcomes_latency_and_tokens(output):
    _, metrics = json.loads(output)
    calls = {point["attributes"]["callgate.outcome"]: point["value"] for point in metrics["callgate.calls"]}
    assert calls == {"invalid": 1, "waiting": 1, "approved": 1, "running": 1, "done": 1}
    histograms = ("callgate.tool.duration", "gen_ai.client.operation.duration", "gen_ai.client.token.usage")
    assert [sum(point["count"] for point in metrics[name]) for name in histograms] == [1, 3, 4]


def test_content_is_off_by_default_and_secrets_always(output):
    assert "CONTENT" not in output
    shown = python(SCENARIO, OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="true")
    assert "gen_ai.tool.call.result" in shown and "gen_ai.input.messages" in shown and "CANARY" not in shown
    assert "\u202e" not in json.dumps(json.loads(shown), ensure_ascii=False)


SETTINGS = """
import json, os
from opentelemetry import trace
from opentelemetry.logs import set_logger_provider
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from callgate import Agent, Gate, tool
from callgate.testing import ScriptedModel, call

@tool(effect="read")
def look(note: str, password: str) -> str:
    return "RESULT"

def seen(setting, address=""):
    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = setting
    spans.clear(), logs.clear()
    model = ScriptedModel(call("look", note="NOTE", password="CANARY"), "ANSWER")
    model._transport.address = address  # Only its name is used: a scripted model opens no socket.
    Agent(model, gate).run_sync("QUESTION", user="u")
    return {
        "spans": [dict(span.attributes) for span in spans.get_finished_spans()],
        "events": [dict(each.log_record.attributes) for each in logs.get_finished_logs()],
    }

gate, spans, logs = Gate([look], ledger="sqlite://"), InMemorySpanExporter(), InMemoryLogRecordExporter()
loggers, tracers = LoggerProvider(), TracerProvider()
loggers.add_log_record_processor(SimpleLogRecordProcessor(logs))
set_logger_provider(loggers)
found = {"no tracer": seen("EVENT_ONLY")}
tracers.add_span_processor(SimpleSpanProcessor(spans))
trace.set_tracer_provider(tracers)
found |= {setting: seen(setting) for setting in json.loads(os.environ["SETTINGS"])}
found |= {host: seen("", f"https://{host}/v1") for host in json.loads(os.environ["HOSTS"])}
print(json.dumps(found))
"""
CONTENT_GOES_TO = {
    "SPAN_AND_EVENT": ["spans", "events"],
    "span_only": ["spans"],
    "EVENT_ONLY": ["events"],
    "NO_CONTENT": [],
    "false": [],
}
PROVIDERS = {
    "shop.openai.azure.com": "azure.ai.openai",
    "shop.cognitiveservices.azure.com": "azure.ai.openai",
    "shop.services.ai.azure.com": "azure.ai.inference",
    "bedrock-runtime.eu-west-1.amazonaws.com": "aws.bedrock",
    "bedrock-mantle.us-east-1.api.aws": "aws.bedrock",
    "api.groq.com": "groq",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "us-east5-aiplatform.googleapis.com": "gcp.vertex_ai",
    "api.x.ai": "x_ai",
    "api.mistral.ai": "mistral_ai",
    "api.anthropic.com": "anthropic",
    "api.minimax.ai": "openai",
    "groq.com.example": "openai",
}


@pytest.fixture(scope="module")
def seen():
    return json.loads(python(SETTINGS, SETTINGS=json.dumps([*CONTENT_GOES_TO]), HOSTS=json.dumps([*PROVIDERS])))


@pytest.mark.parametrize(("setting", "places"), [*CONTENT_GOES_TO.items(), ("no tracer", ["events"])])
def test_content_goes_where_the_setting_says(seen, setting, places):
    for place, found in seen[setting].items():
        words = [word for word in ("QUESTION", "NOTE", "RESULT", "ANSWER", "CANARY") if word in json.dumps(found)]
        assert words == (["QUESTION", "NOTE", "RESULT", "ANSWER"] if place in places else [])


def test_providers_are_named_by_their_address(seen):
    names = {host: {span.get("gen_ai.provider.name") for span in seen[host]["spans"]} - {None} for host in PROVIDERS}
    assert names == {host: {name} for host, name in PROVIDERS.items()}


def test_what_is_unused_is_not_even_imported():
    code = """
import sys
from callgate import Gate, tool

@tool(effect="read")
def find(ids: list[int], name: str | None = None) -> list[dict[str, int]]:
    return [{"id": 1}]

assert Gate([find], ledger="sqlite://").call_sync("find", {"ids": [1]}, user="u").result
print(*{name.partition(".")[0] for name in sys.modules})
"""
    heavy = {
        "opentelemetry",
        "aiohttp",
        "typer",
        "rich",
        "psycopg",
        "markdown_it",
        "mcp",
        "fastapi",
        "numpy",
    }
    assert heavy & set(python(code).split()) == set()


DEFERRED = """
import json
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from callgate import Agent, Deferred, Gate, allow, ask, tool
from callgate.testing import ScriptedModel, call

@tool(verify=lambda args, result, ctx: result == "paid")
def pay(n: int) -> Deferred:
    return Deferred()

def collect():
    data = reader.get_metrics_data()
    found = json.loads(data.to_json())["resource_metrics"][0]["scope_metrics"][0]["metrics"] if data else []
    return {metric["name"]: metric["data"]["data_points"] for metric in found}

gate, on_same_ledger = (Gate([pay], [allow("pay"), ask("pay", when="args.n == 0")], LEDGER) for _ in range(2))
spans, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(spans))
trace.set_tracer_provider(provider)
metrics.set_meter_provider(MeterProvider([reader]))
collected = [collect()]
run = Agent(ScriptedModel([call("pay", n=n) for n in (1, 2, 3, 0)]), gate).run_sync("Pay", user="u")
collected.append(collect())
gate.complete_sync(run.calls[0].id, "paid")
gate.complete_sync(run.calls[1].id, "not paid")
gate.fail_sync(run.calls[2].id, "No funds.")
collected.append(collect())
gate.close(), on_same_ledger.close()
print(json.dumps([[span.status.is_ok for span in spans.get_finished_spans()], *collected, collect()]))
"""


def test_a_deferred_call_is_counted_once_is_no_error_and_shows_in_the_gauges(tmp_path):
    are_ok, idle, deferred, ended, closed = json.loads(python(f"LEDGER = {str(tmp_path / 'l.db')!r}{DEFERRED}"))

    def by(points, attribute="callgate.call.state", figure="value"):
        return {point["attributes"][attribute]: point[figure] for point in points}

    assert len(are_ok) >= 5 and all(are_ok)
    assert by(idle["callgate.calls.open"]) == {"waiting": 0, "unknown": 0, "deferred": 0}
    assert by(deferred["callgate.calls.open"]) == {"waiting": 1, "unknown": 0, "deferred": 3}
    assert [state for state, age in by(ended["callgate.calls.oldest_age"]).items() if age] == ["waiting"]
    outcomes = {"running": 3, "deferred": 3, "waiting": 1, "done": 1, "no_effect": 1, "failed": 1}
    assert by(ended["callgate.calls"], "callgate.outcome") == outcomes
    assert by(ended["callgate.tool.duration"], "callgate.outcome", "count") == {"deferred": 3}
    assert "callgate.calls.open" not in closed
