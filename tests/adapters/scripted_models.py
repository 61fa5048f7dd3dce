"""A scripted model for each framework, which needs no server. Importing this is slow, so tests do it as they run."""

import json

import agents
from adapters.shop import Shop
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel


class ScriptedChatModel(BaseChatModel):
    shop: Shop

    def bind_tools(self, tools, **options):
        return self

    @property
    def _llm_type(self):
        return "scripted"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        if isinstance(reply := self.shop.next_reply(), str):
            return ChatResult(generations=[ChatGeneration(message=AIMessage(reply))])
        calls = [{"id": call_id, "name": name, "args": json.loads(text)} for call_id, name, text in reply]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])


class ScriptedSdkModel(agents.Model):
    def __init__(self, shop):
        self.shop = shop

    async def get_response(self, *args, **options):
        if isinstance(reply := self.shop.next_reply(), str):
            text = ResponseOutputText(type="output_text", text=reply, annotations=[])
            items = [
                ResponseOutputMessage(id="m", type="message", role="assistant", status="completed", content=[text])
            ]
        else:
            items = [
                ResponseFunctionToolCall(type="function_call", call_id=call_id, name=name, arguments=text)
                for call_id, name, text in reply
            ]
        return agents.ModelResponse(items, agents.Usage(requests=1, input_tokens=9, total_tokens=9), None)

    def stream_response(self, *args, **options):
        raise NotImplementedError


def scripted_pydantic_model(shop, **fields):
    async def answer(messages, info):
        if isinstance(reply := shop.next_reply(), str):
            return ModelResponse([TextPart(reply)])
        return ModelResponse([ToolCallPart(name, text, call_id) for call_id, name, text in reply], **fields)

    return FunctionModel(answer)
