"""One rank of the search's workers: reads requests on stdin, and answers in events."""

import sys
from contextlib import suppress
from pkgutil import resolve_name

from trainer.runtime.process import run_rank
from trainer.specs.engines import ENGINES
from trainer.specs.phases import Phase
from trainer.telemetry.events import Events
from tuner.trials.protocol import TrialRequest


def main(events: Events) -> int:
    """Serve requests until stdin ends. The first one builds the rank, and later ones reconfigure it."""
    from trainer.runtime.inputs import Inputs
    from trainer.runtime.rank import Rank
    from trainer.runtime.startup import join
    from tuner.trials.measure import TrialExecutor

    # A spare worker does its slow imports before it is needed. A missing engine is reported with a request.
    with suppress(ImportError):
        for name in sys.argv[1:]:
            resolve_name(ENGINES[name].adapter).preload()
    rank: Rank | None = None
    for line in sys.stdin:
        request = TrialRequest.model_validate_json(line)
        events.heartbeat(Phase.START)
        config, rehearsal = request.config, request.rehearsal
        if rank is None:
            world = join(config, emulate=rehearsal.emulate)
            rank = Rank(config, rehearsal, Inputs.open(config, rehearsal), world, events)
            executor = TrialExecutor(rank, events)
        else:
            rank.meter.withhold(0.0)
            rank.configure(config)
        events.send("ready")
        executor.serve(request)
        events.send("done")
    return 0


if __name__ == "__main__":
    run_rank(main)
