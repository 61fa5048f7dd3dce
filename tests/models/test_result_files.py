import json

import pytest

from callgate.models import ModelError
from callgate.models.wire import Request, WireResult
from callgate.testing import ScriptedModel, call

PNG, PDF = "data:image/png;base64,AAAA", "data:application/pdf;base64,AAAA"
PARTS = {
    "responses": [
        {"type": "input_image", "image_url": PNG},
        {"type": "input_file", "filename": "a.pdf", "file_data": PDF},
    ],
    "chat": [
        {"type": "image_url", "image_url": {"url": PNG}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF}},
    ],
    "anthropic": [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}},
    ],
}
REFERENCES = [
    {"type": "callgate_file", "name": "a.png", "media_type": "image/png"},
    {"type": "callgate_file", "name": None, "media_type": "application/pdf"},
]


async def answer_with(api, files):
    model = ScriptedModel([call("look"), call("look")], "Seen.", api=api)

    async def ask(items):
        return await model.request(Request(None, b"", [json.dumps(items)[1:-1].encode()]))

    items = model.codec.user("Look.")
    items += model.codec.history_items(await ask(items), ["a", "b"])
    results = model.codec.results([WireResult("a", "one", False, files), WireResult("b", "two", False)])
    return await ask(items + results), json.dumps(model.requests[-1])


@pytest.mark.parametrize("api", PARTS)
async def test_a_results_files_reach_the_model(api):
    reply, sent = await answer_with(api, PARTS[api])
    assert reply.text == "Seen."
    assert all(json.dumps(part) in sent for part in PARTS[api])
    assert ("not from the user" in sent) == (api == "chat")


@pytest.mark.parametrize("api", PARTS)
async def test_the_stand_in_refuses_other_parts_and_broken_data(api):
    foreign = [image for other, (image, _) in PARTS.items() if other != api]
    broken = [
        json.loads(json.dumps(part).replace(old, new))
        for part in PARTS[api]
        for old, new in [("AAAA", "A!"), ("/p", "/x")]
    ]
    for part in [*foreign, *broken, *REFERENCES]:
        with pytest.raises(ModelError, match="HTTP 400"):
            await answer_with(api, [part])


@pytest.mark.parametrize("api", PARTS)
def test_the_text_of_a_result_names_its_files(api):
    codec = ScriptedModel(api=api).codec
    text = codec.text(codec.results([WireResult("a", "one", False, REFERENCES)]))
    assert text.startswith("one\n")
    assert text.endswith("[file: a.png]\n[file: application/pdf]")
