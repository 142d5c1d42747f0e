"""A folder has one writer, also where the file system has no locks."""

import errno
import fcntl
import os
import signal

import psutil
import pytest

from tests.support.processes import Python
from trainer.errors import InputError
from trainer.system import files

#: Holds a folder without the kernel's lock, as a process on another host does.
OWNER = """
import fcntl, os, pathlib, socket, sys, time
from trainer.system import files
fcntl.flock = lambda *_: None
if sys.argv[2] == "elsewhere":
    socket.gethostname, os.getpid = lambda: "another-host", lambda: 2**22
files.LEASE_SECONDS = float(sys.argv[3])
with files.claim_folder(pathlib.Path(sys.argv[1]), "taken"):
    print("claimed", flush=True)
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def no_locks(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", flock)


def owner(tmp_path, host):
    return Python(["-c", OWNER, tmp_path / "run", host, files.LEASE_SECONDS], tmp_path / "log")


@pytest.mark.parametrize("host", ["here", "elsewhere"])
def test_a_living_owner_is_noticed(tmp_path, host):
    with owner(tmp_path, host) as process:
        process.until(lambda: "claimed" in process.output)
        if host == "here":  # even one that is suspended
            process.send_signal(signal.SIGSTOP)
        with pytest.raises(InputError, match="taken"):
            files.claim_folder(tmp_path / "run", "taken")


@pytest.mark.parametrize(("host", "lease"), [("here", 1e6), ("elsewhere", 1.0)])
def test_a_dead_owner_does_not_block(tmp_path, monkeypatch, host, lease):
    monkeypatch.setattr(files, "LEASE_SECONDS", lease)
    with owner(tmp_path, host) as process:
        process.until(lambda: "claimed" in process.output)
    with files.claim_folder(tmp_path / "run", "taken"):
        assert str(os.getpid()) in (tmp_path / "run" / files.LEASE_FILE).read_text()
    assert [file.name for file in (tmp_path / "run").iterdir()] == [".lock"]


def test_a_suspended_owner_that_was_replaced_stops_when_it_wakes(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LEASE_SECONDS", 1.0)
    with owner(tmp_path, "elsewhere") as process:
        process.until(lambda: "claimed" in process.output)
        process.send_signal(signal.SIGSTOP)
        process.until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        with files.claim_folder(tmp_path / "run", "taken"):
            process.send_signal(signal.SIGCONT)
            assert process.wait() == 1
    assert "another command has taken over" in process.output
