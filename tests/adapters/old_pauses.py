"""Writes `old_pauses.json`: a ledger of format 1 with a pause under each framework, and what each stored of it.

Run it in `tests/` with the source of that release on the path: python -m adapters.old_pauses
"""

import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import agents
import pydantic_ai
from adapters.scripted_models import ScriptedChatModel, ScriptedSdkModel, scripted_pydantic_model
from adapters.shop import PAY, PAY_MUCH, Shop
from langchain.agents import create_agent
from langchain_core.messages import messages_to_dict
from langgraph.checkpoint.memory import InMemorySaver

from callgate.adapters import langchain, openai_agents
from callgate.adapters import pydantic_ai as pydantic_adapter

PAUSES = Path(__file__).with_suffix(".json")
THREAD = {"configurable": {"thread_id": "langchain"}}


def sdk_agent(shop):
    gated = openai_agents.GateTools(shop.gate, user="u", conversation="agents")
    return gated, agents.Agent("desk", model=ScriptedSdkModel(shop), tools=gated.tools)


def pydantic_agent(shop):
    toolsets, output = [pydantic_adapter.GateTools(shop.gate, user="u")], [str, pydantic_ai.DeferredToolRequests]
    return pydantic_ai.Agent(scripted_pydantic_model(shop), toolsets=toolsets, output_type=output)


def graph(shop):
    tools = langchain.GateTools(shop.gate, user="u").tools
    return create_agent(ScriptedChatModel(shop=shop), tools, checkpointer=InMemorySaver())


if __name__ == "__main__":
    agents.set_tracing_disabled(True)
    with tempfile.TemporaryDirectory() as folder:
        shop = Shop(f"{folder}/ledger.db")
        shop.script(*[PAY, PAY_MUCH] * 3)
        stored = {
            "agents": agents.Runner.run_sync(sdk_agent(shop)[1], "Pay").to_state().to_json(),
            "pydantic_ai": json.loads(pydantic_agent(shop).run_sync("Pay").all_messages_json()),
            "langchain": messages_to_dict(graph(shop).invoke({"messages": [("user", "Pay")]}, THREAD)["messages"]),
        }
        shop.gate.close()
        with closing(sqlite3.connect(f"{folder}/ledger.db")) as ledger:
            ledger.execute("UPDATE callgate_calls SET expires_at = 1e11 WHERE state = 'waiting'")
            PAUSES.write_text(json.dumps({**stored, "ledger": "\n".join(ledger.iterdump())}) + "\n")
