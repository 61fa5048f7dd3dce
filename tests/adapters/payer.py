"""A LangGraph application that is killed right after it pays. Usage: payer.py gated|plain URL"""

import os
import signal
import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver

from callgate import Gate, allow, tool
from callgate.adapters.langchain import GateTools

PAYMENTS = Path("payments")
is_first = not PAYMENTS.exists()


def pay(order: int) -> int:
    """Pay for an order."""
    with PAYMENTS.open("a") as payments:
        print(order, file=payments)
    if is_first:
        os.kill(os.getpid(), signal.SIGKILL)
    return order


tools = GateTools(Gate([tool(pay)], [allow("pay")], "callgate.db"), user="u").tools if sys.argv[1] == "gated" else [pay]
with SqliteSaver.from_conn_string("checkpoints.db") as saver:
    graph = create_agent(ChatOpenAI(model="scripted", base_url=sys.argv[2], api_key="key"), tools, checkpointer=saver)
    given = {"messages": [("user", "Pay order 7.")]} if is_first else None
    print(graph.invoke(given, {"configurable": {"thread_id": "c"}}, durability="sync")["messages"][-1].text)
