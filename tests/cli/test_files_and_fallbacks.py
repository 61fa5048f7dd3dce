"""`--file`, and `--model` given twice. The provider is a stand-in."""

import json
from base64 import b64encode

from callgate.testing import call, http_error

PNG = b"\x89PNG\r\n\x1a\n and so on"
MODELS = ("--model", "chat:first", "--model", "anthropic:second")


def test_run_sends_files_and_show_names_them(cli, provider, folder):
    (folder / "Screen.PNG").write_bytes(PNG)
    provider.add("A screen.")
    run = cli("run", "app.py", "What is this?", "--file", "Screen.PNG", "--json").json
    assert run["status"] == "done" and b64encode(PNG).decode() in json.dumps(provider.requests[0])
    assert "What is this? [file: Screen.PNG]" in cli("show", run["id"]).out


def test_a_file_that_cannot_be_sent_is_named_and_starts_nothing(cli, folder):
    (folder / "empty.png").touch()
    (folder / "shots.png").mkdir()
    causes = {"gone.png": "No such file", "shots.png": "a directory", "app.py": "is no PNG", "empty.png": "from 1"}
    for name, cause in causes.items():
        said = cli("run", "app.py", "Look", "--file", name)
        assert said.code == 2 and f"--file {name}: " in said.err and cause in said.err
    assert not list(folder.glob("*.db"))


def test_a_second_model_takes_over_and_stays_in_the_command_to_resume(cli, provider):
    down = http_error(503, headers={"retry-after-ms": "1"})
    provider.add(*[lambda asked: call("refund", order=7) if asked.body["model"] == "second" else down] * 9)
    said = cli("run", "app.py", "Refund it", "--run-id", "r1", *MODELS)
    assert said.code == 3 and f"callgate resume app.py r1 {' '.join(MODELS)}" in said.out
    assert [reply["model"] for reply in cli("show", "r1", "--json").json["replies"]] == ["second"]
