import os

import pytest
from sandbox.app import App, wait_until


def test_commands_and_file_tools_share_the_workspace(app):
    assert app.write("src/인사.sh", "echo 안녕\r\n") == 13
    assert app.read("/workspace/src/인사.sh") == {"text": "echo 안녕\r\n", "size": 13}
    assert app.run("chmod +x src/*; echo >> src/인사.sh; touch src/new; ln -s src link")["stderr"] == ""
    app.write("./src/인사.sh", "echo again")
    assert app.run("src/인사.sh")["stdout"] == "again\n"
    assert app.call("list_files", {}) == {
        "entries": [{"name": "link", "type": "link"}, {"name": "src", "type": "folder"}]
    }
    assert app.call("list_files", {"path": "src"})["entries"][0] == {"name": "new", "type": "file", "size": 0}


def test_each_tenant_and_conversation_has_its_own(app, outside):
    owners = [(None, "c"), ("a", "c"), ("a", "C"), ("a/b", "c"), ("a", "b/c"), ("..", ".."), (None, "../..")]
    for number, (tenant, conversation) in enumerate(owners):
        app.write(f"file{number}", "text", tenant=tenant, conversation=conversation)
    for number, (tenant, conversation) in enumerate(owners):
        assert app.run("ls", tenant=tenant, conversation=conversation)["stdout"] == f"file{number}\n"
    assert sorted(os.listdir(outside)) == ["secret.txt", "workspaces"]
    assert {path.stat().st_mode & 0o777 for path in app.root.iterdir()} == {0o700}


def test_no_path_leaves_the_workspace(app, outside):
    app.run(f"mkdir a; ln -s {outside} out; ln -s ../../.. up; ln -s {outside}/secret.txt file")
    app.run(f"ln -s {outside}/new dangling; ln -s loop loop")
    folders = ["../../..", "a/../../../..", "/workspace/../../..", str(outside), f"/{outside}", "out", "up"]
    files = [f"{folder}/secret.txt" for folder in folders] + ["file", "dangling", "loop", "out/new/file"]
    for path in files:
        assert "error" in app.read(path), path
        assert "error" in app.write(path, "changed"), path
    for path in folders:
        assert "error" in app.call("list_files", {"path": path}), path
    assert (outside / "secret.txt").read_text() == "the host's secret"
    assert sorted(os.listdir(outside)) == ["secret.txt", "workspaces"]


def test_a_link_swapped_in_by_a_running_command(app, outside, folder):
    app.write("real/secret.txt", "inside")
    swap = (
        f'symlink "{outside}", "link"; open F, ">begun"; until (-e "stop") {{'
        ' for $n ("real", "link") { rename $n, "d"; select undef, undef, undef, 0.0001; rename "d", $n } }'
    )
    other = App(app.uid)
    other.root = app.root
    try:
        other.send("run_command", {"command": f"perl -e '{swap}'"})
        wait_until((folder / "begun").exists)
        answers = [app.read("d/secret.txt") for _ in range(300)]
        for _ in range(50):
            app.write("d/secret.txt", "changed")
        app.write("stop", "")
        assert other.receive()["exit_code"] == 0
    finally:
        other.close()
    assert {answer["text"] for answer in answers if "text" in answer} == {"inside"}
    assert any("link" in answer.get("error", "") for answer in answers)
    assert (outside / "secret.txt").read_text() == "the host's secret"


def test_a_fifo_does_not_hang(app):
    app.run("mkfifo pipe")
    assert "not a regular file" in app.read("pipe")["error"]
    assert "not a regular file" in app.write("pipe", "text")["error"]
    assert "error" in app.read("pipe/file")
    assert "error" in app.call("list_files", {"path": "pipe"})


def test_a_long_file_comes_in_whole_characters(app):
    text = "a가😀é" * 20
    app.write("long", "\ufeff" + text)
    parts, offset = [], 0
    while offset is not None:
        part = app.call("read_file", {"path": "long", "offset": offset}, output_bytes=17)
        parts.append(part["text"])
        offset = part.get("next_offset")
    assert "".join(parts) == text and len(parts) > 10
    assert app.call("read_file", {"path": "long", "offset": 10**30})["text"] == ""


@pytest.mark.parametrize("path", ["", "new/", "folder", "file/new/new", "new/" + "x" * 300, "new/" * 70 + "x"])
def test_a_refused_write_changes_nothing(app, folder, path):
    app.run("mkdir folder; echo old > file")
    error = app.write(path, "text")["error"]
    assert str(app.root) not in error
    assert sorted(entry.name for entry in folder.rglob("*")) == ["file", "folder"]


def test_odd_files_are_explained(app):
    app.run(r"printf 'a\0' > binary; touch $'bad\xff'; mkdir many; cd many; touch $(seq 510)")
    assert "binary" in app.read("binary")["error"]
    assert "No such file" in app.read("missing")["error"]
    assert "is a folder" in app.read("many")["error"]
    assert app.call("list_files", {})["entries"][0]["name"] == r"bad\xff"
    assert app.call("list_files", {"path": "many"})["left_out"] == 10


def test_a_file_that_is_not_utf8_is_refused_and_not_garbled(app):
    app.run(r"printf 'M\374ller' > latin; printf 'M\303\274ller' > good; printf 'M\303' > cut")
    assert all("not UTF-8" in app.read(name)["error"] for name in ("latin", "cut"))
    assert app.read("good")["text"] == "Müller"
    assert "starts at byte 2" in app.call("read_file", {"path": "good", "offset": 2})["error"]
