"""Each wall, as root and as a plain user. Every load is small, and ends by itself if a wall fails."""

import errno
import os
import platform
import secrets
import socket

import pytest
from sandbox.app import SECRET, App, processes_with, wait_until


@pytest.fixture
def sleeper():
    """A command that can be found among the host's processes."""
    return f"sleep 25.{secrets.randbelow(10**12)}"


def test_a_failing_command_is_a_result(app):
    result = app.run("pwd; echo 안녕; echo oops > /dev/stderr; exit 3")
    assert result == {"exit_code": 3, "stdout": "/workspace\n안녕\n", "stderr": "oops\n"}
    assert app.run("cat")["exit_code"] == 0
    assert app.run("--version")["exit_code"] == 127
    assert app.run("kill -9 $$")["exit_code"] == 137
    assert app.run(r"printf 'a\0\377'")["stdout"] == r"a\x00\xff"
    assert app.run("yes | head -n 1") == {"exit_code": 0, "stdout": "y\n", "stderr": ""}


def test_no_network(app):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        result = app.run(f"echo hello > /dev/tcp/127.0.0.1/{server.getsockname()[1]}")
        assert "refused" in result["stderr"]
        with pytest.raises(BlockingIOError):
            server.accept()
    assert app.run("tail -n +3 /proc/net/dev | cut -d: -f1")["stdout"].split() == ["lo"]


def test_clean_environment(app):
    names = app.run("env | cut -d= -f1")["stdout"].split()
    assert set(names) <= {"PATH", "HOME", "LANG", "TERM", "PWD", "OLDPWD", "SHLVL", "_"}
    seen = app.run("cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline")["stdout"]
    assert "PATH=" in seen and SECRET not in seen and "app.py" not in seen
    assert app.run("ls /proc/$$/fd; :")["stdout"].split() == ["0", "1", "2"]


def test_the_system_is_read_only(app):
    for path in ("/", "/usr", "/usr/bin", "/etc", "/dev"):
        assert "Read-only file system" in app.run(f"mkdir {path}/callgate-test")["stderr"], path


def test_no_home_and_no_other_files(app, outside):
    paths = f"/home /root {os.path.expanduser('~')} /etc/passwd /var /run /sys {outside}/secret.txt {__file__}"
    assert (
        app.run(f"for p in {paths}; do test -e $p && echo $p; done; ls -A /usr/src ~ | grep -v :")["stdout"].split()
        == []
    )


def test_no_privileges(app, folder):
    status = app.run("touch made; cat /proc/self/status")["stdout"]
    assert "CapEff:\t0000000000000000" in status and "NoNewPrivs:\t1" in status
    assert (folder / "made").stat().st_uid != 0
    assert "unshare failed" in app.run("unshare --user true")["stderr"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the numbers are x86-64's")
def test_calls_that_pass_namespaces_are_refused(app):
    # keyctl, memfd_create, shmget and io_uring_setup, with arguments that could do nothing anyway.
    script = 'for (250, 319, 29, 425) { syscall($_, 0, 0, 0); print $! + 0, " " }'
    assert app.run(f"perl -e '{script}'")["stdout"].split() == [str(errno.ENOSYS)] * 4
    assert "not supported" in app.run("fallocate -l 1M file")["stderr"]


def test_time(app, sleeper):
    result = app.run(f"trap '' TERM; echo begun; setsid {sleeper} & {sleeper}", seconds=0.5)
    assert result["stdout"] == "begun\n"
    assert result["stopped"] == "It timed out after 0.5 seconds."
    assert result["exit_code"] != 0
    assert not processes_with(sleeper)


def test_closing_its_output_does_not_stop_the_clock(app, sleeper):
    assert "timed out" in app.run(f"exec >&- 2>&-; {sleeper}", seconds=0.2)["stopped"]


def test_reading_its_own_output_does_not_stop_the_clock(app):
    command = "exec 3</proc/1/fd/1; timeout 10 cat <&3 >/dev/null & for i in $(seq 5000); do echo; done; wait"
    assert "timed out" in app.run(command, seconds=0.3)["stopped"]


def test_background_processes_end_with_the_command(app, sleeper):
    result = app.run(f"(setsid nohup {sleeper} &) ; {sleeper} & echo done")
    assert (result["exit_code"], result["stdout"]) == (0, "done\n")
    assert "stopped" not in result
    assert not processes_with(sleeper)


def test_cancelling_kills_the_tree(app, folder, sleeper):
    command = f"setsid {sleeper} & touch begun; {sleeper}; touch ended"
    assert app.run(command, cancel_when=str(folder / "begun")) == "cancelled"
    assert not processes_with(sleeper)
    assert not (folder / "ended").exists()


def test_the_tree_dies_with_the_application(app, folder, sleeper):
    doomed = App(app.uid)
    doomed.root = app.root
    try:
        doomed.send("run_command", {"command": f"setsid {sleeper} & touch begun; {sleeper}"})
        wait_until((folder / "begun").exists)
        assert processes_with(sleeper)
    finally:
        doomed.close()
    wait_until(lambda: not processes_with(sleeper))


def hold(megabytes, then=""):
    return f"""perl -e '$n = {megabytes} << 20; $x = "a"; $x x= $n; print "held\\n"; {then}'"""


def test_memory_of_one_process(app):
    assert app.run(hold(10), memory_mb=48)["stdout"] == "held\n"
    result = app.run(f"ulimit -d unlimited; {hold(100)}", memory_mb=48)
    assert result["stdout"] == "" and "Out of memory" in result["stderr"]


def test_memory_of_all_processes_and_temporary_files(app):
    result = app.run(f"for i in 1 2 3 4; do {hold(20, 'sleep 10')} & done; wait", memory_mb=48)
    assert "48 MB of memory" in result["stopped"]
    files = "head -c 30M /dev/zero | tee /tmp/a > /dev/shm/b; sleep 10"
    assert "48 MB of memory" in app.run(files, memory_mb=48)["stopped"]


def test_processes(app):
    script = "$n = 1; for (1..40) { $p = fork; last unless defined $p; $p or sleep 10, exit; $n++ } print $n"
    assert app.run(f"ulimit -u 1000; exec perl -e '{script}'", processes=8)["stdout"] == "8"


def test_commands_do_not_use_up_each_others_processes(app, folder):
    other = App(app.uid)
    other.root = app.root
    try:
        other.send("run_command", {"command": "for i in $(seq 12); do sleep 20 & done; touch begun; wait"})
        wait_until((folder / "begun").exists)
        assert app.run("echo one | cat | cat", processes=4, seconds=5)["stdout"] == "one\n"
    finally:
        other.close()


def test_output(app):
    result = app.run("seq 20000; seq 20000 >&2", output_bytes=100)
    for text in (result["stdout"], result["stderr"]):
        assert text.startswith("1\n2\n") and text.endswith("\n20000\n")
        assert "[108,794 bytes left out]" in text and len(text) < 130
    assert "too much output" in app.run("yes | head -c 40M; sleep 10", output_bytes=100)["stopped"]


@pytest.mark.parametrize("place", ["/tmp", "/dev/shm"])
def test_temporary_space(app, place):
    result = app.run(f"for i in 1 2 3; do head -c 1M /dev/zero > {place}/$i; done", disk_mb=2)
    assert "No space left" in result["stderr"]
    assert app.run(f"ls {place}", disk_mb=2)["stdout"] == ""


def test_one_file_on_disk(app, folder):
    assert app.run("head -c 5M /dev/zero > big", disk_mb=2)["exit_code"] != 0
    assert (folder / "big").stat().st_size == 2 << 20


def test_a_full_workspace_can_only_shrink(app, folder):
    fill = "mkdir d; exec 3>d/a 4>d/b; chmod 0 d; head -c 1500K /dev/zero >&3"
    result = app.run(f"{fill}; head -c 1500K /dev/zero >&4; sleep 10", disk_mb=2)
    assert "2 MB of disk" in result["stopped"]
    assert "2 MB" in app.write("more", "text", disk_mb=2)["error"]
    assert "full" in app.run("chmod 700 d; echo text >> d/a", disk_mb=2)["note"]
    assert (folder / "d/a").stat().st_size == 1500 << 10
    assert app.run("rm -r d", disk_mb=2)["exit_code"] == 0
    assert app.run("echo text > more", disk_mb=2) == {"exit_code": 0, "stdout": "", "stderr": ""}


def test_deleted_files_count_while_they_are_open(app):
    command = "exec 3>a 4>b; rm a b; for fd in 3 4; do head -c 1500K /dev/zero >&$fd; done; sleep 10"
    assert "2 MB of disk" in app.run(command, disk_mb=2)["stopped"]


def test_short_lived_processes_and_files_do_not_upset_the_count(app):
    result = app.run("for i in $(seq 60); do mkdir -p a/b; touch a/b/c; rm -r a; done")
    assert result == {"exit_code": 0, "stdout": "", "stderr": ""}


def test_empty_files_and_deep_folders_count(app):
    assert "disk" in app.run("touch $(seq 400); sleep 10", disk_mb=1)["stopped"]
    deep = f"mkdir -p {'d/' * 70}; sleep 10"
    assert "too deep" in app.run(deep, conversation="c2")["stopped"]
    assert app.run("rm -r d", conversation="c2")["exit_code"] == 0


def test_no_descriptor_is_left_open(app):
    app.run("true")
    before = len(os.listdir(f"/proc/{app.process.pid}/fd"))
    app.run("true"), app.run("sleep 10", seconds=0.05), app.write("a/b", "c"), app.read("a"), app.read("x/y")
    assert len(os.listdir(f"/proc/{app.process.pid}/fd")) == before
