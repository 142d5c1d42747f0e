"""Requests for scripted ranks."""

import re

from tests.support.scripted_rank import script
from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from tuner.trials.protocol import TrialRequest


def job(everyone=(), *, ranks=2, device="cpu", values=None, **by_rank):
    layout = {"trainer.device": device, "trainer.n_gpus_per_node": ranks}
    return Config().with_values(layout | script(everyone, **by_rank) | (values or {}))


def request(*arguments, rehearsal=None, **options):
    return TrialRequest(kind="trial", config=job(*arguments, **options), rehearsal=rehearsal or Rehearsal())


def pids(log):
    return {int(pid) for pid in re.findall(r"pid (\d+)", log.read_text())}
