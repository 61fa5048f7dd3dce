"""A call that waited under a framework in ledger format 1 goes on in its run. The models are scripted."""

import json
import sqlite3
from contextlib import closing


async def test_each_frameworks_stored_pause_goes_on_and_repeats_no_write(tmp_path):
    from adapters import old_pauses
    from adapters.shop import LEAD, PAY, Shop
    from agents import Runner, RunState
    from langchain_core.messages import messages_from_dict
    from pydantic_ai import DeferredToolResults
    from pydantic_ai.messages import ModelMessagesTypeAdapter

    stored = json.loads(old_pauses.PAUSES.read_text())
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as ledger:
        ledger.executescript(stored["ledger"])
    shop = Shop(str(tmp_path / "ledger.db"))
    with shop.gate as gate:
        waiting = [await gate.approve(call.id, LEAD) for call in await gate.pending()]
        shop.script(*[PAY.with_id("again"), "Paid."] * 3)

        gated, agent = old_pauses.sdk_agent(shop)
        await Runner.run(agent, await gated.resume(await RunState.from_json(agent, stored["agents"])))

        history = ModelMessagesTypeAdapter.validate_json(json.dumps(stored["pydantic_ai"]))
        results = DeferredToolResults(approvals={"c3": True})
        await old_pauses.pydantic_agent(shop).run(message_history=history, deferred_tool_results=results)

        graph = old_pauses.graph(shop)
        graph.update_state(old_pauses.THREAD, {"messages": messages_from_dict(stored["langchain"])}, as_node="model")
        await graph.ainvoke(None, old_pauses.THREAD)

        runs = [await gate.get_run(call.run_id) for call in waiting]
    assert [[call.state for call in run.calls] for run in runs] == [["done", "done", "repeat"]] * 3
    assert shop.paid == [900] * 3
