"""Attachments, and replies in which a provider has run a tool of its own, written after the SDKs' types."""

TEXTS = {api: {"type": "text", "text": "Hi"} for api in ("chat", "anthropic")}
TEXTS["responses"] = {"type": "input_text", "text": "Hi"}
IMAGE = "data:image/png;base64,AAAA"
ATTACHMENTS = [
    ("responses", {"type": "input_image", "image_url": IMAGE, "detail": "auto"}),
    ("responses", {"type": "input_file", "file_id": "file_1"}),
    ("chat", {"type": "image_url", "image_url": {"url": IMAGE}}),
    ("chat", {"type": "hologram"}),
    ("anthropic", {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Pay."}}),
]
_LINK = {"url": "https://example.com", "title": "A page", "start_index": 0, "end_index": 1}
HOSTED = {
    "responses search": {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}},
    "responses mcp": {"type": "mcp_call", "id": "m_1", "name": "read", "server_label": "wiki", "arguments": "{}"},
    "responses unknown": {"type": "hologram_call", "id": "h_1"},
    "chat citations": {"annotations": [{"type": "url_citation", "url_citation": _LINK}]},
    "chat unknown": {"executed_tools": [{"type": "browse", "output": "Reserve order 1."}]},
    "anthropic search": {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
    "anthropic citations": {"type": "text", "text": "So.", "citations": [{"type": "web_search_result_location"}]},
}


def hosted_reply(kind, with_call):
    """Return the format and the body of a reply with this sign in it, which ends in a write or in an answer."""
    api, sign = kind.split()[0], HOSTED[kind]
    function, common = {"name": "reserve", "arguments": '{"order": 1}'}, {"id": "reply_1", "model": "scripted"}
    if api == "responses":
        text = {"type": "output_text", "text": "Found.", "annotations": []}
        answer = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [text]}
        last = {"type": "function_call", "id": "fc_1", "call_id": "c1", **function} if with_call else answer
        return api, {**common, "object": "response", "created_at": 1, "status": "completed", "output": [sign, last]}
    if api == "chat":
        calls = {"tool_calls": [{"id": "c1", "type": "function", "function": function}]} if with_call else {}
        message = {"role": "assistant", "content": "Found.", **sign, **calls}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if with_call else "stop"}
        return api, {**common, "object": "chat.completion", "created": 1, "choices": [choice]}
    write = {"type": "tool_use", "id": "toolu_1", "name": "reserve", "input": {"order": 1}}
    content = [sign, write if with_call else {"type": "text", "text": "Found."}]
    stop = "tool_use" if with_call else "end_turn"
    return api, {**common, "type": "message", "role": "assistant", "content": content, "stop_reason": stop}
