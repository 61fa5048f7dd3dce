"""Each framework behind the same few methods, with its real OpenAI client pointed at a fake provider.

`say` and `resume` give the framework's own result. `save` gives what an application would store of a pause.
"""

import asyncio

import agents
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from callgate.adapters import langchain, openai_agents
from callgate.adapters import pydantic_ai as pydantic_adapter


def client(provider):
    return openai.AsyncOpenAI(base_url=f"{provider.url}/v1", api_key="key", max_retries=0)


class AgentsSdk:
    streams = False

    def __init__(self, provider, gate, user="u", conversation="c", responses=True, **options):
        self.gated = openai_agents.GateTools(gate, user=user, conversation=conversation, **options)
        self.client, self.history = client(provider), []
        model = (agents.OpenAIResponsesModel if responses else agents.OpenAIChatCompletionsModel)(
            "scripted", self.client
        )
        self.agent = agents.Agent("desk", model=model, tools=self.gated.tools)

    async def _run(self, given):
        if self.streams:
            result = agents.Runner.run_streamed(self.agent, given)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(self.agent, given)
        self.history = result.to_input_list()
        return result

    async def say(self, message):
        return await self._run([*self.history, {"role": "user", "content": message}])

    def save(self, paused):
        return paused.to_state().to_string()

    async def resume(self, saved):
        return await self._run(await self.gated.resume(await agents.RunState.from_string(self.agent, saved)))

    def answer(self, result):
        return None if result.interruptions else result.final_output


class AgentsSdkStreamed(AgentsSdk):
    streams = True


class PydanticAi:
    def __init__(self, provider, gate, user="u", responses=False, **options):
        self.gated = pydantic_adapter.GateTools(gate, user=user, **options)
        self.client, self.history = client(provider), []
        kind = OpenAIResponsesModel if responses else OpenAIChatModel
        model = kind("scripted", provider=OpenAIProvider(openai_client=self.client))
        output = [str, pydantic_ai.DeferredToolRequests]
        self.agent = pydantic_ai.Agent(model, toolsets=[self.gated], output_type=output)

    async def _run(self, *args, **options):
        result = await self.agent.run(*args, **options)
        self.history = result.all_messages()
        return result

    async def say(self, message):
        return await self._run(message, message_history=self.history)

    def save(self, paused):
        return paused.all_messages_json(), self.gated.resume_sync(paused)

    async def resume(self, saved):
        history = ModelMessagesTypeAdapter.validate_json(saved[0])
        return await self._run(message_history=history, deferred_tool_results=saved[1])

    def answer(self, result):
        return result.output if isinstance(result.output, str) else None


class LangChain:
    """`create_agent`, which gives each call a task of its own."""

    is_async = True

    def __init__(self, provider, gate, user="u", responses=False, **options):
        self.gated = langchain.GateTools(gate, user=user, **options)
        self.model = ChatOpenAI(
            model="scripted", base_url=f"{provider.url}/v1", api_key="key", max_retries=0, use_responses_api=responses
        )
        self.client, self.graph = None, self.build()

    def build(self):
        return create_agent(self.model, self.gated.tools, checkpointer=InMemorySaver())

    async def _run(self, given, config=None):
        config = config or {"configurable": {"thread_id": "c"}}
        if self.is_async:
            return await self.graph.ainvoke(given, config)
        return await asyncio.to_thread(self.graph.invoke, given, config)

    async def say(self, message):
        return await self._run({"messages": [("user", message)]})

    def save(self, paused):
        return self.gated.resume_sync(paused), self.graph.get_state({"configurable": {"thread_id": "c"}}).config

    async def resume(self, saved):
        command, checkpoint = saved
        if self.graph.get_state({"configurable": {"thread_id": "c"}}).next:
            return await self._run(command)
        return await self._run(None, checkpoint)  # The thread has moved on, so this is time travel.

    def answer(self, result):
        return None if result.get("__interrupt__") else result["messages"][-1].text


class LangGraph(LangChain):
    """A `ToolNode`, which takes all of a reply's calls in one task."""

    def build(self):
        model = self.model.bind_tools(self.gated.tools)
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_node("tools", ToolNode(self.gated.tools))
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        return graph.compile(checkpointer=InMemorySaver())


class LangGraphSync(LangGraph):
    is_async = False
