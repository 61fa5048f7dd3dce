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
replies = [call("CONTENT"), paying], http_error(400, "CONTENT"), "CONTENT"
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
