"""What a model gets of an MCP result: its text, its structured content, and its images and PDFs as files."""

import json
from base64 import b64encode

from mcp import Client

from callgate import Agent, User, allow, tool
from callgate.files import File
from callgate.mcp.proxy import Proxy
from callgate.testing import FakeProvider, call
from tests.mcp.rig import PICTURE, says

PNG, JPEG, PDF = b"\x89PNG\r\n\x1a\n" + bytes(99), b"\xff\xd8\xff\xe0 photo", b"%PDF-1.7 report"
PROJECTS = {"projects": [{"id": "p-4171"}, {"id": "p-9"}]}


def image(data, media_type="image/png"):
    return {"type": "image", "data": b64encode(data).decode(), "mimeType": media_type}


def gives(*blocks, **extra):
    return {"result": {"content": list(blocks), **extra}}


def test_structured_content_reaches_the_model_once(raws, connected, sqlite_gates):
    compact, pretty = json.dumps(PROJECTS, separators=(",", ":")), json.dumps(PROJECTS, indent=2)
    items = [{"type": "text", "text": json.dumps(item)} for item in PROJECTS["projects"]]
    cases = {
        "summary": (says("Found 2.", structuredContent=PROJECTS), f"Found 2.\n{compact}"),
        "same": (says(pretty, structuredContent=PROJECTS), pretty),
        "within": (says(f"Found: {pretty}.", structuredContent=PROJECTS), f"Found: {pretty}."),
        "wrapped": (says("5", structuredContent={"result": 5}), "5"),
        "items": (gives(*items, structuredContent=PROJECTS), '{"id": "p-4171"}\n{"id": "p-9"}'),
        "one item": (gives(items[0], structuredContent=PROJECTS), f'{{"id": "p-4171"}}\n{compact}'),
        "none found": (says("Done.", structuredContent={"projects": []}), 'Done.\n{"projects":[]}'),
        "blocks": (gives(PICTURE, structuredContent={"content": [PICTURE]}), "[image: image/png]"),
        "base64": (
            gives(image(PNG), structuredContent={"n": 1, "png": image(PNG)["data"]}),
            '[image: image/png]\n{"n":1,"png":"[binary data]"}',
        ),
    }
    answers = {name: answer for name, (answer, _) in cases.items()}
    raw = raws("get", answers=answers | {"error": says("No.", structuredContent=PROJECTS, isError=True)})
    gate = sqlite_gates([connected(s=raw.entry(effect="read"))])
    for name, (_, output) in cases.items():
        assert gate.call_sync("s__get", {"do": name}, user="u").output == output
    assert "p-4171" in gate.call_sync("s__get", {"do": "error"}, user="u").output


async def test_images_and_pdfs_become_files_that_are_as_trusted_as_their_tool(raws, connected):
    report = {"uri": "file:///a/report.pdf?v=2", "mimeType": "application/octet-stream", "blob": image(PDF)["data"]}
    wrapped = image(PNG) | {"data": f"data:image/png;base64,{image(PNG)['data'].rstrip('=')}\n"}
    answer = gives(image(PNG), image(JPEG), {"type": "resource", "resource": report}, wrapped)
    raw = raws("plain", "sure", "fields", answers={"get": answer})
    tools = {"sure": {"trusted": True}, "fields": {"trusted_fields": ["id"]}}
    for each in connected(s=raw.entry(tools=tools)):
        files = (await each.handler({"do": "get"}, None)).files
        assert [(file.data, file.media_type, file.name) for file in files] == [
            (PNG, "image/png", None),
            (JPEG, "image/jpeg", None),
            (PDF, "application/pdf", "report.pdf"),
            (PNG, "image/png", None),
        ]
        assert {file.trusted for file in files} == {each.name == "s__sure"}


def test_a_block_that_cannot_be_a_file_is_named_and_fails_no_call(raws, connected, sqlite_gates, monkeypatch):
    monkeypatch.setattr("callgate.mcp.content.MAX_FILE_BYTES", 1000)
    monkeypatch.setattr("callgate.mcp.session.MAX_TEXT", 5000)
    cases = {
        "audio": ([image(b"RIFF....WAVE", "audio/wav") | {"type": "audio"}], "[audio: audio/wav, left out: it is no"),
        "svg": ([image(b"<svg/>", "image/svg+xml")], "[image: image/svg+xml, left out: it is no"),
        "empty": ([image(b"")], "left out: it is no"),
        "garbled": ([image(PNG) | {"data": "né!"}], "left out: its data is not base64"),
        "large": ([image(PNG * 100)], "left out: a result's files may have 1,000 bytes"),
        "many": ([PICTURE] * 21, "[image: image/png]\n[image: image/png, left out: a result may have 20 files]"),
        "video": ([{"type": "video", "data": "AAAA"}], "[video, left out"),
        "no type": ([{"type": "image", "data": "AAAA"}], "[image, left out"),
    }
    raw = raws("put", answers={name: gives(*blocks) for name, (blocks, _) in cases.items()})
    gate = sqlite_gates([connected(s=raw.entry())], [allow("*", after_untrusted=True)])
    for name, (_, words) in cases.items():
        made = gate.call_sync("s__put", {"do": name}, user="u")
        assert made.state == "done" and words in made.output, name


def test_an_agents_model_gets_the_image_and_the_servers_instructions(raws, connected, sqlite_gates):
    raw = raws("shot", "other", answers={"shot": gives(image(PNG))}, instructions="Take one shot.")
    gate = sqlite_gates([connected(s=raw.entry(effect="read"))])
    with FakeProvider() as provider:
        provider.add(call("s__shot"), "Done.")
        Agent(provider.model("anthropic"), gate).run_sync("Look", user="u")
    (result,) = provider.requests[1]["messages"][-1]["content"]
    assert [part["source"]["data"] for part in result["content"] if part["type"] == "image"] == [image(PNG)["data"]]
    assert json.dumps(provider.requests[1]).count("Take one shot.") == 1


async def test_the_proxy_hands_on_each_file_once(raws, connected, sqlite_gates, monkeypatch):
    @tool(effect="read")
    def own():
        """Make a chart and a report."""
        return [File(PNG, "image/png"), File(PDF, "application/pdf", name="a b.pdf")]

    monkeypatch.setattr("callgate.tools.results.MAX_STORED", 1000)
    raw = raws("small", "large", answers={"small": gives(image(PNG)), "large": gives(image(PNG * 20))})
    gate = sqlite_gates([own, connected(s=raw.entry(effect="read"))])
    async with Client(Proxy(gate, User("u"), "c", None).server) as client:
        for name, data in [("s__small", PNG), ("s__large", PNG * 20), ("own", PNG)]:
            blocks = (await client.call_tool(name)).content
            assert [block.data for block in blocks if block.type == "image"] == [image(data)["data"]]
    assert blocks[-1].resource.blob == image(PDF)["data"]
