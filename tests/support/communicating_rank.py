"""A rank that runs a step of each job at fixed lengths, and writes down its costs and what torch sent.

``python -m tests.support.communicating_rank JOBS.json FOLDER``. Started alone, it emulates the job's ranks.
"""

import json
import os
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.config.schema import Config
from trainer.metrics import step_metrics
from trainer.runtime.inputs import Inputs
from trainer.runtime.process import run_rank
from trainer.runtime.rank import Rank
from trainer.runtime.sources import step_sources
from trainer.runtime.startup import join
from trainer.step import Step

#: torch's functions, some under two names, with the place of the argument that is the whole tensor.
FUNCTIONS = {
    "all_gather": (("all_gather_single", "all_gather_into_tensor"), 0, None),
    "reduce_scatter": (("reduce_scatter_single", "reduce_scatter_tensor"), 1, "input"),
    "all_reduce": (("all_reduce",), 0, None),
    "all_to_all": (("all_to_all_single",), 0, None),
}


def spy(world, sent):
    """Add the bytes of each collective between devices to ``sent``, by its kind and the size of its group."""

    def watched(kind, function, place, keyword):
        def call(*arguments, group, **options):
            if group is not world.host_group and group.size() > 1:
                whole = options[keyword] if keyword in options else arguments[place]
                sent[kind, group.size()] += whole.nbytes
            return function(*arguments, group=group, **options)

        return call

    for kind, (names, place, keyword) in FUNCTIONS.items():
        name = next(name for name in names if hasattr(dist, name))
        setattr(dist, name, watched(kind, getattr(dist, name), place, keyword))


def watch_waits(log, waits):
    """Count the times that the compute stream waits for another, by whether the log knew it to be paused."""
    pause, pauses = log.pause, []

    @contextmanager
    def paused():
        pauses.append(True)
        with pause():
            yield
        pauses.pop()

    log.pause, compute = paused, torch.cpu.current_stream()
    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()  # FSDP2 would skip the wait for None
    compute.wait_event = compute.wait_stream = lambda _: waits.update([bool(pauses)])


def run_step(rank, sent):
    step, by_torch = Step(rank, 1, *step_sources(rank, 1)), {}
    for phase in ("update_weights", "gen", "old_log_prob", "reward", "adv", "update_actor"):
        sent.clear()
        step.run_phase(phase)
        by_torch[phase] = dict(sent)
    return {
        "costs": step.costs,
        "by_torch": by_torch,
        "metrics": step_metrics(step, 1.0),
        "log_probs": step.batch.columns["old_log_probs"],
    }


def main(events):
    emulate, sent, records = os.environ["WORLD_SIZE"] == "1", Counter(), {}
    jobs = {
        name: Config.model_validate(each)
        for name, [each] in json.loads(Path(sys.argv[1]).read_text()).items()
    }
    first = next(iter(jobs.values()))
    rehearsal = Rehearsal(emulate=emulate, lengths=Lengths.maximum(first))
    world = join(first, emulate=emulate)
    spy(world, sent)
    watch_waits(world.collectives, waits := Counter())
    rank = Rank(first, rehearsal, Inputs.open(first, rehearsal), world, events)
    for name, config in jobs.items():
        rank.configure(config)
        waits.clear()
        records[name] = run_step(rank, sent) | {"waits": dict(waits)}
    rank.close()
    if world.rank == 0:
        torch.save(records, Path(sys.argv[2]) / "records.pt")
    world.barrier()
    return 0


if __name__ == "__main__":
    run_rank(main)
