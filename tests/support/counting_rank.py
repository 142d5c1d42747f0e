"""An emulated rank that runs a step of each job, and writes down its counts: ``JOBS.json OUT.json``.

A job of one rank only generates.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.config.schema import Config
from trainer.runtime.inputs import Inputs
from trainer.runtime.passes import Pass
from trainer.runtime.process import run_rank
from trainer.runtime.rank import Rank
from trainer.runtime.sources import step_sources
from trainer.runtime.startup import join
from trainer.step import Step


class CallCounter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.calls += 1
        return function(*arguments, **(options or {}))


def counts_of_generation(rank, step):
    """The engine's steps, the tokens that they computed, and its preemptions."""
    counts = Counter()
    if scheduler := getattr(rank.engine, "_scheduler", None):
        target, name = scheduler, "schedule"
    else:
        target, name = rank.engine, "_advance"
    real = getattr(target, name)

    def counted(*arguments, **options):
        result = real(*arguments, **options)
        plans = (result, *getattr(result, "following", ())) if scheduler else ()
        sizes = [plan.total_num_scheduled_tokens for plan in plans] or [arguments[0].numel()]
        counts.update(steps=sum(map(bool, sizes)), tokens=sum(sizes))
        return result

    with mock.patch.object(target, name, counted):
        activity = step.run_phase("gen").engine
    return counts | Counter(preemptions=activity.preemptions, cache_tokens=activity.cache_tokens or 0)


def counts_of_phase(step, phase):
    with (
        mock.patch.object(Pass, "_forward", autospec=True, side_effect=Pass._forward) as forward,
        FlopCounterMode(display=False) as counter,
        CallCounter() as dispatched,
    ):
        traffic = step.run_phase(phase).communication.traffic
    sent = Counter()
    for each in traffic:
        sent[each.collective.kind] += each.sent_bytes
    return {
        "flop": counter.get_total_flops(),
        "micro_batches": forward.call_count,
        "calls": dispatched.calls,
        "sent": +sent,
    }


def main(events):
    found, rank = {}, None
    for name, fields in json.loads(Path(sys.argv[1]).read_text()).items():
        config = Config.model_validate(fields)
        rehearsal = Rehearsal(emulate=True, lengths=Lengths.typical(config))
        rank = rank or Rank(
            config, rehearsal, Inputs.open(config, rehearsal), join(config, emulate=True), events
        )
        rank.configure(config)
        step = Step(rank, 1, *step_sources(rank, 1))
        step.skips_responses = False
        found[name] = {"update_weights": counts_of_phase(step, "update_weights")}
        found[name]["gen"] = counts_of_generation(rank, step)
        for phase in ("old_log_prob", "reward", "adv", "update_actor") if config.world_size > 1 else ():
            found[name][phase] = counts_of_phase(step, phase)
    Path(sys.argv[2]).write_text(json.dumps(found))
    return 0


if __name__ == "__main__":
    run_rank(main)
