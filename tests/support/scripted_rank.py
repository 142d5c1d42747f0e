"""A rank that speaks the supervisor's protocol without torch, and misbehaves on cue.

Its script is the job's ``trainer.experiment_name``: JSON that maps a rank, or "*", to a list of
``[action, *arguments]``. With a job file it acts as the trainer, and otherwise as a worker.
"""

import ctypes
import json
import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from functools import reduce
from operator import getitem
from pathlib import Path

from trainer.telemetry.events import Events

COMMAND = [sys.executable, "-P", __file__]


def script(everyone=(), **ranks):
    """``script(rank1=[...], everyone=[...])`` as config values."""
    plan = {"*": everyone} | {name.removeprefix("rank"): actions for name, actions in ranks.items()}
    return {"trainer.experiment_name": json.dumps(plan)}


class Rank:
    def __init__(self):
        self.events, self.rank, self.kept = Events(), os.environ["RANK"], []

    def perform(self, config):
        self.config = config
        plan = json.loads(config["trainer"]["experiment_name"])
        print(f"pid {os.getpid()}")
        for action, *arguments in plan.get(self.rank, plan["*"]):
            getattr(self, action)(*arguments)

    def send(self, event, fields):
        self.events.send(event, **fields)

    def heartbeat(self, phase):
        self.events.heartbeat(phase)

    def phase(self, name, result, step=0):
        self.events.heartbeat(name)
        self.events.send("phase", step=step, name=name, result=result)

    def say(self, text):
        print(text, file=sys.stderr)

    def environment(self):
        print(json.dumps(dict(os.environ)))

    def sleep(self, seconds):
        time.sleep(seconds)

    def crawl(self, seconds, how):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            if how != "spin":
                self.events.heartbeat() if how == "heartbeat" else print("loading")
                time.sleep(0.05)

    def fail(self, kind, message):
        self.events.send("failure", kind=kind, phase=self.events.phase, message=message)
        sys.exit(1)

    def value(self, key):
        return reduce(getitem, key.split("."), self.config)

    def when(self, key, value, actions):
        for action, *arguments in actions if self.value(key) == value else ():
            getattr(self, action)(*arguments)

    def oom_above(self, key, most):
        value = self.value(key)
        print(f"{key}={value} resume_mode={self.config['trainer']['resume_mode']}")
        if value > most:
            self.fail("oom", "CUDA out of memory")

    def exit(self, code):
        os._exit(code)

    def kill(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def crash(self):
        ctypes.CDLL(None).prctl(4, 0)  # no core file
        ctypes.string_at(0)

    def allocate(self, megabytes):
        for _ in range(megabytes // 10):
            self.kept.append(b"x" * 10 * 2**20)
            time.sleep(0.005)

    def suspend_job(self, seconds):
        """As a scheduler does: the launcher stands still, and so does this rank."""
        os.kill(os.getppid(), signal.SIGSTOP)
        time.sleep(seconds)
        os.kill(os.getppid(), signal.SIGCONT)

    def touch(self, path):
        Path(path).touch()

    def wait_for(self, path):
        while not Path(path).exists():
            time.sleep(0.01)

    def meet(self):
        """Call the address at which real ranks would find their store."""
        socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))).close()

    def litter(self, folder):
        """A detached child, a segment of shared memory and a temporary file, all named in a note."""
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        descriptor, segment = tempfile.mkstemp(dir="/dev/shm")
        os.ftruncate(descriptor, 4096)
        self.kept.append(mmap.mmap(descriptor, 4096))
        note = {"pids": [os.getpid(), child.pid], "files": [segment, tempfile.mkstemp()[1]]}
        draft = Path(folder, f"{self.rank}.draft")
        draft.write_text(json.dumps(note))
        draft.rename(draft.with_suffix(".litter"))

    def train_until_stopped(self, save_seconds):
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        self.events.heartbeat("gen")
        print("training")
        while not asked:
            time.sleep(0.01)
        self.events.heartbeat("save_checkpoint")
        time.sleep(save_seconds)
        print("checkpoint written")
        self.events.send("stopped", step=1, saved=True)
        sys.exit(1)


def main():
    rank = Rank()
    if len(sys.argv) > 1:
        import yaml

        rank.perform(yaml.safe_load(Path(sys.argv[1]).read_text()))
        return
    for line in sys.stdin:
        rank.events.phase = "start"
        rank.perform(json.loads(line)["config"])
        rank.events.send("done")


if __name__ == "__main__":
    main()
