import base64
import json
import struct
import zlib

import httpx2
import pytest
from exchanges import APIS, answered, body_with, request
from sdk_types import anthropic, openai

from callgate.models import Model, ModelError
from callgate.testing import FakeProvider, broken, call, http_error
from callgate.testing.events import events

KEY = "CANARY-key"
AWS = {"api_key": KEY, "aws_region": "us-east-1"}  # with both given, the SDK looks nothing up


def client_for(name, url):
    if "Azure" in name:
        return getattr(openai, name)(azure_endpoint=url, api_key=KEY, api_version="2026-01-01")
    if "Bedrock" in name:
        return getattr(anthropic, name)(base_url=url, **AWS)
    if "Vertex" in name:
        return getattr(anthropic, name)(base_url=url, region="r", project_id="p", access_token=KEY)
    return getattr(openai if "OpenAI" in name else anthropic, name)(base_url=url, api_key=KEY)


@pytest.mark.parametrize("flavour", ["", "Async"])
@pytest.mark.parametrize(
    ("spec", "name", "path"),
    [
        ("openai:m", "OpenAI", "/responses"),
        ("chat:m", "OpenAI", "/chat/completions"),
        ("openai:m", "AzureOpenAI", "/openai/responses?api-version=2026-01-01"),
        ("chat:m", "AzureOpenAI", "/openai/deployments/m/chat/completions?api-version=2026-01-01"),
        ("anthropic:m", "Anthropic", "/v1/messages"),
        ("anthropic:m", "AnthropicBedrock", "/model/m/invoke"),
        (
            "anthropic:m",
            "AnthropicVertex",
            "/projects/p/locations/r/publishers/anthropic/models/m:rawPredict",
        ),
    ],
)
async def test_a_round_through_the_users_own_client(flavour, spec, name, path):
    shown = []
    spent = http_error(429, f"{KEY} is spent", code="insufficient_quota")
    busy = http_error(503, headers={"retry-after": "0"})
    with FakeProvider(busy, call("stock"), "There are four.", spent, reasoning=True) as provider:
        model = Model(spec, client=client_for(flavour + name, provider.url), extra={"unheard_of": 1})
        first = await model.request(request(model.api))
        on_text = None if "Bedrock" in name else shown.append
        last = await model.request(request(model.api, answered(model.api, first)), on_text)
        with pytest.raises(ModelError, match=r"\[key\] is spent"):
            await model.request(request(model.api))
    assert (last.text, shown) == ("There are four.", ["There ar", "e four."] if on_text else [])
    assert (len(provider.requests), provider.paths[0], provider.requests[0]["unheard_of"]) == (4, path, 1)


@pytest.mark.parametrize("api", APIS)
async def test_a_broken_stream_through_a_client_is_a_model_error(api):
    with FakeProvider(broken("Seen")) as provider:
        client = client_for("AsyncAnthropic" if api == "anthropic" else "OpenAI", provider.url)
        with pytest.raises(ModelError) as raised:
            await Model(f"{api.replace('responses', 'openai')}:m", client=client).request(request(api), len)
    assert raised.value.kind == "transient"


def aws_frame(event):
    payload = json.dumps({"bytes": base64.b64encode(event.partition(b"data: ")[2]).decode()}).encode()
    pairs = [(b":event-type", b"chunk"), (b":message-type", b"event")]
    headers = b"".join(bytes([len(key)]) + key + struct.pack(">BH", 7, len(value)) + value for key, value in pairs)
    frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


async def test_bedrocks_binary_stream():
    frames = b"".join(aws_frame(event) for event in events("anthropic", {}, body_with("anthropic")))
    headers = {"content-type": "application/vnd.amazon.eventstream"}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=headers, content=frames))
    client = anthropic.AsyncAnthropicBedrock(
        base_url="http://bedrock.invalid", http_client=httpx2.AsyncClient(transport=transport), **AWS
    )
    reply = await Model("anthropic:m", client=client).request(request("anthropic"), len)
    assert (reply.stop, reply.calls) == ("calls", [("c1", "stock", {"item": "ink"})])
