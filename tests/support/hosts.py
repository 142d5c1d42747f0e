"""Two hosts in namespaces of their own, joined by a cable and with no route out.

As on Debian and Ubuntu, each one's name resolves to 127.0.1.1 on itself.
"""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.programs import program

NAMES, ADDRESSES = ("gpu07", "gpu08"), ("10.77.0.1", "10.77.0.2")
INTERFACE = "cable"
_ROOT = os.geteuid() == 0  # any other user becomes root in a user namespace


@dataclass(frozen=True)
class Host:
    """The namespaces of the process with this id."""

    pid: int

    def enter(self):
        """Move the calling process, which must have one thread, onto this host."""
        folder, libc = Path.cwd(), ctypes.CDLL(None, use_errno=True)
        for kind in ("user", "net", "uts", "mnt")[_ROOT:]:
            with Path(f"/proc/{self.pid}/ns/{kind}").open() as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
        os.chdir(folder)

    def run(self, script):
        subprocess.run(["sh", "-ec", script], preexec_fn=self.enter, check=True)


def by_hand(index, port=29500):
    """The variables that start a node."""
    return {"NODE_RANK": str(index), "MASTER_ADDR": NAMES[0], "MASTER_PORT": str(port)}


@contextmanager
def two_hosts(folder):
    ip = program("ip")
    with ExitStack() as holders:
        first = holders.enter_context(_host([] if _ROOT else ["--user", "--map-root-user"]))
        hosts = first, holders.enter_context(_host([], preexec_fn=first.enter))
        try:
            first.run(f"{ip} link add {INTERFACE} type veth peer name {INTERFACE} netns {hosts[1].pid}")
        except subprocess.SubprocessError as error:  # a sandbox may allow namespaces, but no cable
            _give_up(error)
        (lookups := folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        for index, host in enumerate(hosts):
            host.run(f"mount --bind {lookups} /etc/nsswitch.conf")  # there is no name server to ask
            names = folder / f"hosts{index}"
            names.write_text(
                f"127.0.0.1 localhost\n127.0.1.1 {NAMES[index]}\n{ADDRESSES[1 - index]} {NAMES[1 - index]}\n"
            )
            host.run(
                f"hostname {NAMES[index]}; mount --bind {names} /etc/hosts; {ip} link set lo up; "
                f"{ip} address add {ADDRESSES[index]}/24 dev {INTERFACE}; {ip} link set {INTERFACE} up"
            )
        yield hosts


@contextmanager
def _host(options, preexec_fn=None):
    """The host lasts until its first process reads the end of its input."""
    command = [program("unshare"), *options, "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, preexec_fn=preexec_fn, text=True, **pipes) as holder:
        if not holder.stdout.readline():
            _give_up(holder.stderr.read())
        try:
            yield Host(holder.pid)
        finally:
            holder.kill()


def _give_up(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"two hosts cannot be made: {reason}")
