"""Look up the codec of a wire format. Each format has one module here, with its codec and stream assembler."""

from callgate.errors import ConfigError
from callgate.models.providers.anthropic import AnthropicCodec
from callgate.models.providers.chat import ChatCodec
from callgate.models.providers.responses import ResponsesCodec
from callgate.models.wire import Api, Codec, Item

CODECS: dict[Api, Codec] = {"responses": ResponsesCodec(), "chat": ChatCodec(), "anthropic": AnthropicCodec()}


def api_of(body: Item) -> Api:
    """Detect the wire format of a response body."""
    if isinstance(body, dict):
        if isinstance(body.get("choices"), list):
            return "chat"
        if isinstance(body.get("output"), list) or body.get("object") == "response":
            return "responses"
        if isinstance(body.get("content"), list) and ("stop_reason" in body or body.get("type") == "message"):
            return "anthropic"
    raise ConfigError(
        "This is not a model's response. Pass the whole of one: from Responses (with `output`), "
        "Chat Completions (with `choices`) or Anthropic Messages (with `content` and `stop_reason`)."
    )
