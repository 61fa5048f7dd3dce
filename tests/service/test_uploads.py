"""Files in a run's message. The model is scripted."""

import json
import socket
from base64 import b64encode, encodebytes

import pytest
from service.rig import client, new_key, problem, signed

from callgate import Agent, ConfigError
from callgate.service import create_app
from callgate.testing import ScriptedModel, call

PNG, PDF = b"\x89PNG\r\n\x1a\n" + bytes(range(256)), b"%PDF-1.7\n%%EOF"
JSON = {"Content-Type": "application/json"}


def upload(data=PNG, media_type="image/png", **more):
    return {"type": "file", "media_type": media_type, "data": b64encode(data).decode(), **more}


@pytest.fixture
def model():
    return ScriptedModel(lambda asked: "Done." if asked.results else call("create_ticket", severity="low"), repeat=True)


@pytest.fixture
def site(desk, model):
    return desk.serve(Agent(model, desk.gate), max_body=1000, max_upload=10_000)


def test_files_reach_the_model_and_mark_the_conversation_unless_the_application_made_them(site, model):
    wrapped = upload(name="screen.png") | {"data": encodebytes(PNG).decode()}
    message = ["What is this?", wrapped, upload(PDF, "application/pdf")]
    run = site.start(message, conversation="c1").json()
    assert run["status"] == "waiting" and run["waiting"][0]["untrusted"]
    sent = json.dumps(model.requests[0])
    assert "What is this?" in sent and b64encode(PNG).decode() in sent and b64encode(PDF).decode() in sent
    first = site.app.get("/v1/conversations/c1", params={"user": "u1"}).json()["messages"][0]
    assert first["text"] == "What is this?\n[file: screen.png]\n[file: application/pdf]"
    assert site.start(message, files_trusted=True).json()["status"] == "done"


def test_a_retry_needs_the_same_files_and_the_same_trust(site):
    retry = {"Idempotency-Key": "k1"}
    assert len({site.start([upload()], headers=retry).json()["id"] for _ in range(2)}) == 1
    assert "another request" in problem(site.start([upload(PNG + b"!")], headers=retry), 422)
    assert "another request" in problem(site.start([upload()], headers=retry, files_trusted=True), 422)


def test_a_bad_file_is_refused_with_its_place_and_cause(site, model):
    for part, cause in [
        (upload(trusted=True), '"files_trusted": true beside the message'),
        (upload(media_type="image/svg+xml"), "must be one of image/png"),
        (upload(media_type="image/jpeg"), "its content is image/png"),
        (upload(b"<html>Not found</html>"), "its content is no PNG"),
        (upload(b""), "data: String should have at least 1 character"),
        (upload() | {"data": " "}, "must have from 1 to"),
        (upload() | {"data": "iVBOR_-?"}, "standard base64"),
        (upload() | {"data": "iVBORé=="}, "standard base64"),
        (upload() | {"data": "data:image/png;base64,iVBORw0KGgo="}, "that follows its comma"),
        (upload() | {"data": [137, 80]}, "data: Input should be a valid string"),
        (upload(name="x" * 256), "name: String should have at most 255"),
        (upload(filename="a.png"), "filename: Extra inputs"),
        ({"data": "iVBORw0KGgo="}, "media_type: Field required"),
    ]:
        detail = problem(site.start(["Look.", part]), 422)
        assert detail.startswith("message[1]") and cause in detail, detail
    problem(site.start([{"type": "callgate_file", "sha256": "0" * 64}]), 422)
    assert "21 files, and the limit is 20" in problem(site.start([{"data": ""}] * 21), 422)
    assert problem(site.start([1, 2]), 422).startswith("message: Input should be text, or a list of")
    assert not model.requests


def test_files_have_a_limit_of_their_own_and_make_room_for_nothing_else(site):
    half = upload(PNG.ljust(5000))
    assert site.start([half, half]).status_code == 200
    assert "10,000 bytes together" in problem(site.start([half, upload(PNG.ljust(5001))]), 413)
    for message in ("x" * 1000, ["x" * 1000, half], [[]] * 1000, [upload(PNG.ljust(20_000))]):
        assert "10,000 bytes of files, and 1,000 bytes besides" in problem(site.start(message), 413)
    said = {"text": "x" * 1000, "user": "u1"}
    assert "larger than 1,000 bytes" in problem(site.app.post("/v1/said", json=said), 413)
    assert "10,000 bytes of files" in problem(site.app.post("/v1/runs", content=iter([b" " * 9000] * 2)), 413)


def test_a_large_body_is_refused_by_its_headers_alone(site):
    def status(length, secret):
        host, _, port = site.url.removeprefix("http://").partition(":")
        head = f"POST /v1/runs HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {secret}\r\nContent-Length: {length}"
        with socket.create_connection((host, int(port)), timeout=20) as connection:
            connection.sendall(f"{head}\r\n\r\n".encode())
            return int(connection.recv(100).split()[1])

    assert status(5000, "wrong") == 401
    assert status(5000, new_key(site.gate, "ann", "audit")[1]) == 403
    assert status(10**9, new_key(site.gate, "shop")[1]) == 413
    problem(client(site.url).post("/v1/runs", content=iter([b" " * 900] * 2)), 401)


def test_a_signed_request_may_carry_files(site):
    key, secret = new_key(site.gate, "shop", signing=True)
    body = json.dumps({"message": [upload(PNG.ljust(5000))], "user": "u1"}).encode()
    for used, status in ((secret, 200), ("wrong", 401)):
        headers = signed(key, used, "POST", "/v1/runs", body)
        assert client(site.url).post("/v1/runs", content=body, headers=headers).status_code == status


def test_the_limit_can_only_be_lowered_and_the_document_describes_a_file(desk):
    with pytest.raises(ConfigError, match="max_upload must be a whole number from 0 to 20,000,000"):
        create_app(desk.agent, max_upload=10**9)
    described = create_app(desk.agent).openapi()["components"]["schemas"]
    assert set(described["FileIn"]["properties"]) == set(upload(name="a"))
