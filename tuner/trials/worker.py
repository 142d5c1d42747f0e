"""One rank of the search's workers: reads requests on stdin, and answers in events."""

import sys

from trainer.process import run_rank
from trainer.telemetry.events import Events
from tuner.trials.protocol import Request


def main(events: Events) -> int:
    from trainer.inputs import Inputs
    from trainer.parallel.startup import join
    from trainer.rank import Rank
    from tuner.trials.measure import Bench

    if "--preload-vllm" in sys.argv:  # a spare worker does its slow imports before it is needed
        from trainer.rollout.vllm import preload

        preload()
    rank: Rank | None = None
    for line in sys.stdin:
        request = Request.model_validate_json(line)
        events.beat("start")
        config, rehearsal = request.config, request.rehearsal
        if rank is None:
            world = join(config, emulate=rehearsal.emulate)
            rank = Rank(config, rehearsal, Inputs.open(config, rehearsal), world, events)
            bench = Bench(rank, events)
        else:
            rank.meter.withhold(0.0)
            rank.configure(config)
        events.send("ready")
        bench.serve(request)
        events.send("done")
    return 0


if __name__ == "__main__":
    run_rank(main)
