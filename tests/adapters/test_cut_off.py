"""No call of a reply runs if a framework shows in any way that it was cut off or filtered. The replies are scripted."""

import enum
import json
from contextlib import nullcontext
from typing import TypedDict

import pytest
from adapters.shop import PAY

from callgate.testing import call

THREAD = {"configurable": {"thread_id": "c"}}
CALL = {"id": "c", "name": "pay", "args": {"cents": 12}}
FinishReason = enum.IntEnum("FinishReason", ["STOP", "MAX_TOKENS"])
CUT = [
    *(
        {"stopReason": word}
        for word in ("max_tokens", "guardrail_intervened", "content_filtered", "malformed_tool_use")
    ),
    *(
        {"finish_reason": word}
        for word in ("MAX_TOKENS", "SAFETY", "OTHER", "ERROR_TOXIC", "model_length", "a new one")
    ),
    *({"finish_reason": value} for value in ("lengthlength", "FinishReason.SPII", FinishReason.MAX_TOKENS, 2)),
    *({"stop_reason": word} for word in ("refusal", "pause_turn", "model_context_window_exceeded")),
    *({"done_reason": "length"}, {"done": False}, {"status": "failed"}, {"completionReason": "LENGTH"}),
    {"finish_reason": "tool_calls", "native_finish_reason": "max_output_tokens"},
    {"finish_reason": "stop", "normalized_finish_reason": "refusal"},
    {"finish_reason": "STOP", "is_blocked": True},
    {"details": {"finish_reason": "length"}},
]
WHOLE = [
    *({}, {"stopReason": "tool_use"}, {"done_reason": "stop", "done": True}, {"status": "completed"}),
    *({"finish_reason": value} for value in ("STOP", "TOOL_CALL", "COMPLETE", "tool_callstool_calls", "eos_token")),
    *({"finish_reason": value} for value in (FinishReason.STOP, 1, None, "", "FINISH_REASON_UNSPECIFIED")),
    {"finish_reason": "eos", "normalized_finish_reason": "other"},
    {"finish_reason": "tool_calls", "stop_reason": 128008},
    {"finish_reason": "stop", "stop_reason": "</call>"},
    {"finish_reason": None, "model_provider": "openai"},
]


@pytest.fixture
def tools(shop):
    from callgate.adapters import langchain

    return langchain.GateTools(shop.gate, user="u").tools


def graph_of(node, state=None):
    from langgraph.graph import START, MessagesState, StateGraph

    return StateGraph(state or MessagesState).add_node("tools", node).add_edge(START, "tools").compile()


def test_each_integrations_stop_reason_is_read(tools):
    from langchain_core.messages import AIMessage, HumanMessage
    from langgraph.prebuilt import ToolNode

    graph = graph_of(ToolNode(tools))

    def runs(metadata):
        messages = [HumanMessage("Pay"), AIMessage("", tool_calls=[CALL], response_metadata=metadata)]
        return graph.invoke({"messages": messages}, THREAD)["messages"][-1].text == "12"

    assert [each for each in (*CUT, *WHOLE) if runs(each)] == WHOLE


@pytest.mark.parametrize("way", ["another key", "own node"])
def test_the_reply_is_found_without_a_plain_tool_node(shop, tools, way):
    from langchain_core.messages import AIMessage, HumanMessage
    from langgraph.graph import MessagesState
    from langgraph.prebuilt import ToolNode

    class State(MessagesState):
        chat: list

    def own_node(state):
        return {"messages": [tools[0].invoke(each) for each in state["messages"][-1].tool_calls]}

    key, node = ("chat", ToolNode(tools, messages_key="chat")) if way == "another key" else ("messages", own_node)
    for reason in ("length", "tool_calls"):
        reply = AIMessage("", tool_calls=[CALL], response_metadata={"finish_reason": reason})
        graph_of(node, State).invoke({key: [HumanMessage("Pay"), reply]}, THREAD)
    assert shop.paid == [12]


def test_what_the_message_itself_keeps_of_the_cut_is_read(tools):
    from langchain_core.messages import AIMessage, AIMessageChunk
    from langgraph.prebuilt import ToolNode

    class State(TypedDict):
        messages: list  # `add_messages` would drop a chunk's text.

    replies = [
        AIMessageChunk("", tool_call_chunks=[{**CALL, "args": '{"cents": 12', "index": 0}]),
        AIMessage([{"type": "tool_use", "id": "c", "input": {}, "partial_json": '{"cents": 12'}], tool_calls=[CALL]),
        AIMessage([{"type": "function_call", "call_id": "c", "arguments": '{"cents": 12'}], tool_calls=[CALL]),
        AIMessage(
            "", tool_calls=[CALL], additional_kwargs={"tool_calls": [{"id": "c", "function": {"arguments": "{"}}]}
        ),
        AIMessage("", tool_calls=[CALL], additional_kwargs={"stop_reason": "max_tokens"}),
    ]
    for reply in replies:
        assert "cut off" in graph_of(ToolNode(tools), State).invoke({"messages": [reply]}, THREAD)["messages"][-1].text


@pytest.mark.parametrize("output_version", ["v0", "v1"])
@pytest.mark.parametrize(
    ("text", "finish", "paid"), [('{"cents": 12', None, []), ('{"cents": 12}', "tool_calls", [12])]
)
def test_a_stream_that_ends_inside_the_arguments(shop, tools, output_version, text, finish, paid):
    import httpx
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    made = {"index": 0, "id": "c", "type": "function", "function": {"name": "pay", "arguments": text}}
    choices = [{"delta": {"tool_calls": [made]}, "finish_reason": finish}, {"delta": {}, "finish_reason": "stop"}]

    def scripted_server(request):
        choice = choices.pop(0)
        chunk = {
            "id": f"chatcmpl-{len(choices)}",
            "choices": [{**choice, "delta": {"role": "assistant", **choice["delta"]}}],
        }
        return httpx.Response(200, headers={"content-type": "text/event-stream"}, text=f"data: {json.dumps(chunk)}\n\n")

    with httpx.Client(transport=httpx.MockTransport(scripted_server)) as client:
        options = {"base_url": "http://127.0.0.1/v1", "api_key": "key", "http_client": client}
        model = ChatOpenAI(model="scripted", streaming=True, output_version=output_version, **options)
        create_agent(model, tools).invoke({"messages": [("user", "Pay")]}, THREAD)
    assert shop.paid == paid and not choices


@pytest.mark.parametrize(
    ("made", "fields", "paid"),
    [
        (PAY, {"state": "incomplete"}, []),
        (PAY, {"finish_reason": "tool_call", "provider_details": {"finish_reason": "MAX_TOKENS"}}, []),
        (call("pay", ""), {"provider_url": "http://127.0.0.1/v1"}, []),
        (PAY, {"finish_reason": "tool_call", "provider_details": {"finish_reason": "tool_use"}}, [7]),
    ],
)
async def test_pydantic_ais_signs_are_read(shop, made, fields, paid):
    from adapters.scripted_models import scripted_pydantic_model
    from pydantic_ai import Agent

    from callgate.adapters import pydantic_ai

    shop.script(made)
    agent = Agent(scripted_pydantic_model(shop, **fields), toolsets=[pydantic_ai.GateTools(shop.gate, user="u")])
    result = await agent.run("Pay")
    assert shop.paid == paid and (paid or "cut off" in result.all_messages()[2].parts[0].content)


@pytest.mark.parametrize(
    ("streams", "ending", "last", "paid"),
    [
        (False, {"finish_reason": "length"}, "", []),
        (False, {"finish_reason": "tool_calls", "native_finish_reason": "max_tokens"}, "{}", []),
        (False, {"finish_reason": None}, "{}", [12, 0]),
        (True, {"finish_reason": "content_filter"}, "{}", []),
        (True, {"finish_reason": None}, '{"cents": 1', []),
        (True, {"finish_reason": None}, "", []),
        (True, {"finish_reason": None}, "{}", [12, 0]),
    ],
)
async def test_the_stop_reason_that_the_agents_sdk_drops_is_read(shop, streams, ending, last, paid):
    import agents
    import httpx2
    from openai import AsyncOpenAI

    from callgate.adapters import openai_agents

    functions = enumerate({"name": "pay", "arguments": text} for text in ('{"cents": 12}', last))
    calls = [{"index": place, "id": f"c{place}", "type": "function", "function": each} for place, each in functions]
    replies = [({"tool_calls": calls}, ending), ({"content": "A text may be cut"}, {"finish_reason": "length"})]

    def scripted_server(request):
        message, reasons = replies.pop(0)
        choice = {"index": 0, "delta" if streams else "message": {"role": "assistant", **message}, **reasons}
        body = {"id": "chatcmpl", "choices": [choice]}
        return httpx2.Response(200, **({"text": f"data: {json.dumps(body)}\n\n"} if streams else {"json": body}))

    async with httpx2.AsyncClient(transport=httpx2.MockTransport(scripted_server)) as http:
        client = AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="key", http_client=http)
        config = agents.RunConfig("scripted", agents.OpenAIProvider(openai_client=client, use_responses=False))
        agent = agents.Agent("desk", tools=openai_agents.GateTools(shop.gate, user="u", conversation="c").tools)
        with nullcontext() if paid else pytest.raises(agents.ModelBehaviorError, match="cut off"):
            if streams:
                async for _ in agents.Runner.run_streamed(agent, "Pay", run_config=config).stream_events():
                    pass
            else:
                await agents.Runner.run(agent, "Pay", run_config=config)
    assert shop.paid == paid
