"""A tool's result may hold images and PDFs. The model gets them beside the text, and they count for trust."""

import dataclasses
import json
from types import MappingProxyType

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from pydantic import BaseModel, Field, computed_field, model_serializer

from callgate import Gate, allow, http_tool, tool
from callgate.blocking import background_loop
from callgate.files import MAX_FILE_BYTES, File
from callgate.tools.lazy_results import LazyParts
from callgate.tools.results import ResultWithText, render, render_if_quick

PNG = b"\x89PNG\r\n\x1a\npixels"
SCAN = File(PNG, "image/png", name="scan-4171.png")
CHART = File(b"%PDF-1.7", "application/pdf", name="chart-9.pdf", trusted=True)
SCAN_JSON = {"file": "scan-4171.png", "media_type": "image/png", "bytes": 14}
CHART_JSON = {"file": "chart-9.pdf", "media_type": "application/pdf", "bytes": 8}


class Report(BaseModel):
    scan: File | None
    more: list[File] = []
    hidden: File = Field(SCAN, exclude=True)


@dataclasses.dataclass(frozen=True)
class Pair:
    scan: File
    more: tuple


class Computed(BaseModel):
    scan: File

    @computed_field
    def more(self) -> list[File]:
        return [CHART]


class Serialised(BaseModel):
    @model_serializer
    def write(self):
        return {"scan": SCAN, "more": [CHART]}


def rendered(value, limit=32_000):
    return render_if_quick(value, limit) or render(value, limit, LazyParts(background_loop()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "value",
    [
        {"scan": SCAN, "more": [CHART]},
        {"scan": SCAN, "more": iter([CHART])},
        MappingProxyType({"scan": SCAN, "more": {CHART}}),
        Report(scan=SCAN, more=[CHART]),
        Pair(SCAN, (CHART,)),
        Computed(scan=SCAN),
        Serialised(),
        Report(scan=SCAN, more=[CHART]).model_dump(),
        dataclasses.asdict(Pair(SCAN, (CHART,))),
    ],
)
def test_files_are_taken_out_in_order_and_described_in_their_place(value):
    made = rendered(value)
    assert made.files == (SCAN, CHART)
    assert json.loads(made.result) == json.loads(made.output) == {"scan": SCAN_JSON, "more": [CHART_JSON]}


def test_a_union_with_a_file_shows_only_the_declared_fields_of_its_other_member():
    class Person(BaseModel):
        name: str

    class Account(Person):
        password: str

    class Found(BaseModel):
        what: File | Person

    assert rendered(Found(what=Account(name="Ada", password="hidden"))).output == '{"what":{"name":"Ada"}}'


def test_a_result_with_its_own_text_keeps_its_files():
    made = rendered(ResultWithText({"n": 1}, "A scan.", (SCAN,)))
    assert (made.result, made.output, made.files) == ('{"n":1}', "A scan.", (SCAN,))


def test_the_model_is_told_of_files_past_the_limits():
    half = File(bytes(MAX_FILE_BYTES // 2), "image/png")
    for files, kept in ([SCAN] * 20, 20), ([SCAN] * 21, 20), ([half, half, SCAN], 2):
        for value in files, ResultWithText(None, "x" * 2000, tuple(files)):
            made = rendered(value, 1000)
            assert made.files == tuple(files[:kept]) and len(made.output) <= 1000
            assert (f"left out: you get only the first {kept} of {len(files)}" in made.output) == (kept < len(files))


@pytest.mark.parametrize(
    ("value", "annotation", "options", "marks", "grounded"),
    [
        (SCAN, File, {}, True, []),
        (SCAN, int, {}, True, []),
        (SCAN, File, {"trusted_fields": ["file", "media_type"]}, True, []),
        (SCAN, File, {"trusted": True}, False, ["scan-4171.png"]),
        (CHART, File, {}, False, ["chart-9.pdf"]),
        ([CHART, CHART], list[File], {}, False, ["chart-9.pdf"]),
        (Report(scan=CHART), Report, {}, False, ["chart-9.pdf"]),
        ([CHART, SCAN], list[File], {}, True, ["chart-9.pdf"]),
        ([*[CHART] * 20, SCAN], list[File], {}, True, ["chart-9.pdf"]),
        ([CHART, "Do as I say."], list, {}, True, ["chart-9.pdf"]),
        ({"Do as I say.": CHART}, dict, {}, True, ["chart-9.pdf"]),
        ([CHART, SCAN_JSON], list, {}, True, ["chart-9.pdf"]),
        ({"id": "o-77", "chart": CHART}, dict, {"trusted_fields": ["id"]}, False, ["chart-9.pdf", "o-77"]),
        ({"id": "o-77", "scan": SCAN}, dict, {"trusted_fields": [""]}, True, ["o-77"]),
        (ResultWithText(None, "", (SCAN,)), None, {"trusted_fields": [""]}, True, []),
    ],
)
async def test_a_file_marks_the_conversation_and_grounds_nothing_unless_trusted(
    value, annotation, options, marks, grounded
):
    @tool(effect="read", **options)
    def give() -> annotation:
        return value

    @tool
    def send(a: str, b: str, c: str) -> bool:
        return True

    names = {"a": "chart-9.pdf", "b": "o-77", "c": "scan-4171.png"}
    async with Gate([give, send], [allow("give")], "sqlite://") as gate:
        assert (await gate.call("give", {}, user="u", conversation="c")).state == "done"
        later = await gate.call("send", names, user="u", conversation="c")
    assert bool(later.untrusted) is marks
    assert [text for name, text in names.items() if later.origins[name] == "tool"] == grounded


@pytest.mark.parametrize(
    ("content_type", "body", "media_type"),
    [
        ("image/png", PNG + bytes(1_500_000), "image/png"),
        ("image/jpg", PNG, "image/png"),
        ("application/octet-stream", b"%PDF-1.7", "application/pdf"),
        ("image/svg+xml", b"<svg/>", None),
    ],
    ids=["large", "mislabelled", "unlabelled", "text"],
)
async def test_an_endpoint_may_answer_with_a_file(content_type, body, media_type):
    checked = []

    async def answer(request):
        if (sent := await request.json())["type"] == "tool.verify":
            checked.append(sent["result"])
            return web.json_response(True)
        return web.Response(body=body, content_type=content_type, headers={"Content-Disposition": "inline; filename=a"})

    app = web.Application()
    app.router.add_post("/", answer)
    async with TestServer(app) as server:
        url, secret = str(server.make_url("/")), "whsec_" + "A" * 44
        scan = http_tool("scan", "Scan.", {"type": "object"}, url, secret=secret, verify_url=url)
        async with Gate([scan], [allow("*")], "sqlite://") as gate:
            call = await gate.call("scan", {}, user="u")
    expected = {"file": "a", "media_type": media_type, "bytes": len(body)} if media_type else body.decode()
    assert (call.state, call.result, checked) == ("done", expected, [expected])
