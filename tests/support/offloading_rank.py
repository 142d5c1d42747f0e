"""A rank that runs two real steps of each job, and records the copies to and from the host.

``python -m tests.support.offloading_rank JOBS.json FOLDER``, as ``recording_rank``.
"""

import json
import sys
from pathlib import Path
from unittest import mock

from trainer.config.rehearsal import Rehearsal
from trainer.config.roles import phases
from trainer.config.schema import Config
from trainer.runtime.inputs import Inputs
from trainer.runtime.offload import HostOffload
from trainer.runtime.process import run_rank
from trainer.runtime.rank import Rank
from trainer.runtime.role import Role
from trainer.runtime.sources import step_sources
from trainer.runtime.startup import join
from trainer.step import Step


def record(rank):
    """For each phase of the second step: its forward passes and its moves, in order."""
    names = {
        getattr(role, part): f"{name} {part}"
        for name, role in rank.roles.items()
        for part in ("weights", "state")
    }
    log = {}

    def noting(method, what, changed):
        def noted(self):
            before = changed(self)
            method(self)
            if changed(self) != before:
                log[phase].append(f"{names[self]} {what}")

        return mock.patch.object(HostOffload, method.__name__, noted)

    def forward(role, *arguments, real=Role.__call__):
        log[phase].append("forward")
        return real(role, *arguments)

    with (
        noting(HostOffload.write_back, "leaves", lambda each: each._host_is_current),
        noting(HostOffload.offload, "is freed", lambda each: each.offloaded),
        noting(HostOffload.fetch, "arrives", lambda each: each.offloaded),
        mock.patch.object(Role, "__call__", forward),
    ):
        for number in (1, 2):
            step = Step(rank, number, *step_sources(rank, number))
            for phase in phases(rank.config):
                log[phase] = []
                step.run_phase(phase)
    return log


def main(events):
    world = None
    for name, (fields,) in json.loads(Path(sys.argv[1]).read_text()).items():
        config = Config.model_validate(fields)
        world = world or join(config)
        rank = Rank(config, Rehearsal(), Inputs.open(config, Rehearsal()), world, events)
        (Path(sys.argv[2]) / f"{name}.json").write_text(json.dumps(record(rank)))
        rank.close()
    return 0


if __name__ == "__main__":
    run_rank(main)
