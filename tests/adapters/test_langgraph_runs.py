"""Under LangGraph, a write happens once in a run and again in the next. The packages are real, the model scripted."""

import itertools

import pytest
from adapters.shop import PAY, PAY_MUCH

from callgate import ConfigError
from callgate.testing import call

THREAD = {"configurable": {"thread_id": "c"}}
ONE_MORE = {"messages": [("user", "One more, please")]}
LOOK = call("look")


def look() -> str:
    """Look around."""
    return "Nothing."


def summary():
    from langchain.agents.middleware import SummarizationMiddleware
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel

    model = GenericFakeChatModel(messages=itertools.repeat("Pay."))
    return SummarizationMiddleware(model, trigger=("messages", 4), keep=("messages", 2))


def trim():
    from langchain.agents.middleware import before_model
    from langchain_core.messages import RemoveMessage

    return before_model(
        lambda state, runtime: {"messages": [RemoveMessage(each.id) for each in state["messages"][1:-2]]}
    )


def reminder():
    from langchain.agents.middleware import before_model
    from langchain_core.messages import HumanMessage

    return before_model(lambda state, runtime: {"messages": [HumanMessage("Go on.")]})


@pytest.fixture
def gated(shop):
    from callgate.adapters.langchain import GateTools

    return GateTools(shop.gate, user="u")


@pytest.fixture
def agent(shop, gated):
    from adapters.scripted_models import ScriptedChatModel
    from langchain.agents import create_agent
    from langgraph.checkpoint.memory import InMemorySaver

    def make(*middleware, tools=(look,), saves=True, **options):
        model, saver = ScriptedChatModel(shop=shop, **options), InMemorySaver() if saves else None
        return create_agent(model, [*gated.tools, *tools], middleware=middleware, checkpointer=saver)

    return make


@pytest.fixture
def restart(monkeypatch):
    """Gives a function that forgets what a new process would not know."""
    from callgate.adapters import langgraph_runs
    from callgate.adapters.recent import Recent

    def forget():
        monkeypatch.setattr(langgraph_runs, "_first_checkpoints", Recent())

    return forget


@pytest.mark.parametrize(
    ("middleware", "saves"), [(summary, False), (summary, "exit"), (trim, True), (trim, False), (reminder, True)]
)
def test_a_rewritten_history_neither_ends_a_run_nor_joins_two(shop, agent, middleware, saves):
    graph = agent(middleware(), saves=saves)
    for runs in (1, 2):
        shop.script(PAY, LOOK, PAY)
        graph.invoke(ONE_MORE, THREAD, durability="exit" if saves == "exit" else None)
        assert shop.paid == [7] * runs


def test_a_run_outlasts_a_summary_a_crash_a_pause_and_time_travel(shop, agent, gated, restart):
    graph = agent(summary())
    shop.script(PAY, LOOK, LOOK, OSError(), PAY, PAY_MUCH, LOOK, PAY, PAY_MUCH)
    with pytest.raises(OSError):
        graph.invoke(ONE_MORE, THREAD)
    restart()
    paused = graph.invoke(None, THREAD)
    shop.approve()
    restart()
    assert "__interrupt__" not in graph.invoke(gated.resume_sync(paused), THREAD)
    shop.script(PAY, PAY_MUCH)
    before_any_reply = list(graph.get_state_history(THREAD))[-2]
    assert "__interrupt__" not in graph.invoke(None, before_any_reply.config) and shop.paid == [7, 900]


@pytest.mark.parametrize(("saves", "caches"), [(False, False), (False, True), (True, True)])
def test_the_same_first_message_is_a_new_run_where_no_thread_is_kept(shop, agent, saves, caches):
    from langchain_core.caches import InMemoryCache

    cache = InMemoryCache() if caches else None
    for _ in range(2):
        shop.script(PAY)
        agent(saves=saves, cache=cache).invoke(ONE_MORE, THREAD)
    assert shop.paid == [7, 7]


@pytest.mark.parametrize("way", ["interrupt", "update_state", "command"])
def test_a_message_that_comes_without_new_input_starts_a_run(shop, agent, way):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import Command, interrupt

    def listen(state):
        return {"messages": [("user", interrupt("Yes?"))]} if way == "interrupt" else None

    builder = StateGraph(MessagesState).add_node("agent", agent(saves=False)).add_node(listen)
    builder.add_edge(START, "agent").add_edge("agent", "listen").add_edge("listen", "agent")
    graph = builder.compile(InMemorySaver(), interrupt_before=[] if way == "interrupt" else ["listen"])
    shop.script(PAY, "Paid.", PAY, PAY)
    graph.invoke(ONE_MORE, THREAD)
    if way == "update_state":
        graph.update_state(THREAD, ONE_MORE, as_node="listen")
    graph.invoke({"interrupt": Command(resume="One more"), "command": Command(update=ONE_MORE)}.get(way), THREAD)
    assert shop.paid == [7, 7]


@pytest.mark.parametrize("saves", [True, False])
async def test_agents_inside_tools_share_the_outer_run(shop, agent, saves):
    inner = agent(saves=False)

    async def delegate(task: str) -> str:
        """Hand a task over."""
        return (await inner.ainvoke({"messages": [("user", task)]}))["messages"][-1].text

    graph = agent(tools=[delegate], saves=saves)
    for runs in (1, 2):
        shop.script(call("delegate", task="Pay"), PAY, "Paid.", call("delegate", task="Pay now"), PAY, "Paid.", PAY)
        await graph.ainvoke(ONE_MORE, THREAD)
        assert shop.paid == [7] * runs


@pytest.mark.parametrize("has_own_thread", [False, True])
def test_a_node_that_is_tried_again_repeats_no_write_of_its_inner_graph(shop, gated, has_own_thread):
    from adapters.scripted_models import ScriptedChatModel
    from langchain.agents import create_agent
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import RetryPolicy

    inner = create_agent(
        ScriptedChatModel(shop=shop), gated.tools, checkpointer=InMemorySaver() if has_own_thread else True
    )
    errors = [ConnectionError()]

    def delegate(state):
        inner.invoke(ONE_MORE, {"configurable": {"thread_id": "inner"}} if has_own_thread else None)
        if errors:
            raise errors.pop()

    builder = StateGraph(MessagesState).add_node(delegate, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    graph = builder.add_edge(START, "delegate").compile(InMemorySaver())
    for runs in (1, 2):
        shop.script(PAY, "Paid.", PAY)
        graph.invoke(ONE_MORE, THREAD)
        assert shop.paid == [7] * (1 if has_own_thread else runs)


def test_a_history_that_the_application_keeps_carries_its_run(shop, gated, caplog):
    from langchain_core.messages import AIMessage, HumanMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    def results_of(*messages):
        graph = StateGraph(MessagesState).add_node("tools", ToolNode(gated.tools)).add_edge(START, "tools").compile()
        return graph.invoke({"messages": list(messages)}, THREAD)["messages"]

    def reply():
        return AIMessage("", tool_calls=[{"id": "c", "name": "pay", "args": {"cents": 7}}])

    history = results_of(HumanMessage("Pay"), reply())
    assert results_of(*history[:2])[-1].text == "7"
    assert "did not run again" in results_of(*history, reply())[-1].text

    summarised = HumanMessage("Pay", additional_kwargs={"lc_source": "summarization"})
    assert "nothing shows whether this is a new request" in results_of(summarised, reply())[-1].text
    assert shop.paid == [7] and "run_id" in caplog.text
    results_of(*history, AIMessage("Paid."), HumanMessage("Pay"), reply())
    assert shop.paid == [7, 7]


def test_a_tools_result_as_input_goes_on_with_its_run(shop, agent):
    from langchain_core.messages import ToolMessage

    graph = agent()
    shop.script(PAY, "Paid.", PAY)
    graph.invoke(ONE_MORE, THREAD)
    graph.invoke({"messages": [ToolMessage("Seen.", tool_call_id="browser")]}, THREAD)
    assert shop.paid == [7]


def test_a_loop_outside_any_graph_needs_a_run_id_to_write_the_same_again(shop, gated):
    from callgate.adapters.langchain import GateTools

    made = {"type": "tool_call", "id": "c", "name": "pay", "args": {"cents": 7}}
    assert [gated.tools[0].invoke(made, THREAD).status for _ in range(2)] == ["success", "error"]
    GateTools(shop.gate, user="u", run_id="next").tools[0].invoke(made, THREAD)
    assert shop.paid == [7, 7]


@pytest.mark.parametrize("way", ["update_state", "resume", "resume by id"])
def test_an_edit_of_a_held_call_is_refused_and_the_gate_can_still_make_it(shop, agent, gated, way):
    from langgraph.types import Command

    graph = agent()
    shop.script(PAY_MUCH)
    paused = graph.invoke(ONE_MORE, THREAD)
    edit = {"decisions": [{"type": "edit", "edited_action": {"name": "pay", "args": {"cents": 50}}}]}
    given = Command(resume=edit if way == "resume" else {paused["__interrupt__"][0].id: edit})
    if way == "update_state":
        reply, given = paused["messages"][-1], None
        reply.tool_calls[0]["args"] = {"cents": 50}
        graph.update_state(THREAD, {"messages": [reply]})
    with pytest.raises(ConfigError, match=r"gate\.approve\(call\.id, by, arguments="):
        graph.invoke(given, THREAD)
    assert shop.paid == []
    shop.approve(arguments={"cents": 50})
    assert graph.invoke(gated.resume_sync(paused), THREAD)["messages"][-1].text == "Done." and shop.paid == [50]


def test_an_approved_call_does_not_run_unchanged_when_it_is_resumed_with_an_edit(shop, agent, gated):
    from langgraph.types import Command

    graph = agent()
    shop.script(PAY_MUCH)
    paused = graph.invoke(ONE_MORE, THREAD)
    shop.approve()
    with pytest.raises(ConfigError, match="nothing ran"):
        graph.invoke(Command(resume={"action": "update", "data": {"cents": 50}}), THREAD)
    assert shop.paid == []
    graph.invoke(gated.resume_sync(paused), THREAD)
    assert shop.paid == [900]


@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_an_edit_before_the_gate_meets_the_rules_and_keeps_its_place(shop, agent, gated, mode):
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langgraph.types import Command

    review = {"allowed_decisions": ["edit"], "when": lambda request: request.tool_call["args"]["cents"] == 7}
    graph = agent(HumanInTheLoopMiddleware({"pay": review}, interrupt_mode=mode))
    shop.script([PAY, call("pay", cents=8)] if mode == "batched" else PAY)
    graph.invoke(ONE_MORE, THREAD)
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"cents": 900}}}
    paused = graph.invoke(Command(resume={"decisions": [edit]} if mode == "batched" else edit), THREAD)
    assert [each.arguments for each in gated.waiting_sync(paused)] == [{"cents": 900}] and shop.paid == []
    shop.approve()
    graph.invoke(gated.resume_sync(paused), THREAD)
    assert shop.paid == ([900, 8] if mode == "batched" else [900])


def test_two_threads_of_one_conversation_that_save_only_at_exit_have_a_run_each(shop):
    from adapters.scripted_models import ScriptedChatModel
    from langchain.agents import create_agent
    from langgraph.checkpoint.memory import InMemorySaver

    from callgate.adapters.langchain import GateTools

    tools = GateTools(shop.gate, user="u", conversation="c").tools
    for thread in ("one", "two", "two"):  # The last is a retry after a crash, which has saved nothing.
        shop.script(PAY)
        graph = create_agent(ScriptedChatModel(shop=shop), tools, checkpointer=InMemorySaver())
        graph.invoke(ONE_MORE, {"configurable": {"thread_id": thread}}, durability="exit")
    assert shop.paid == [7, 7]


@pytest.mark.parametrize("entry", [{"sender": "ann", "text": "Pay"}, 7])
def test_an_outer_graph_may_keep_anything_under_messages(shop, agent, entry):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, StateGraph

    inner = agent(saves=False)
    outer = StateGraph(dict).add_node("inner", lambda state: inner.invoke(ONE_MORE)).add_edge(START, "inner")
    graph = outer.compile(checkpointer=InMemorySaver())
    for runs in (1, 2):
        shop.script(PAY, PAY)
        graph.invoke({"messages": [entry]}, THREAD)
        assert shop.paid == [7] * runs
