"""One node of a job, on the real launcher: ``python -m tests.support.scripted_node train|search FILE``.

FILE is JSON with the job's ``config``, and optionally the ranks' ``command``, a ``patch`` of the launcher's
constants and the knobs of each of a search's ``requests``. Node 0 prints each request's outcome.
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

from tests.support.scripted_rank import COMMAND
from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from tuner.launch.cluster import join_nodes
from tuner.run.supervisor import train
from tuner.trials.pool import WorkerPool
from tuner.trials.protocol import TrialRequest


def search(config, requests):
    with join_nodes("search", config, Rehearsal()) as cluster, WorkerPool(COMMAND, cluster) as pool:
        if cluster.place.index:
            pool.launcher.follow(config, Rehearsal())
            return
        for knobs in requests:
            request = TrialRequest(kind="trial", config=config.with_values(knobs), rehearsal=Rehearsal())
            print(pool.run(request, Path("trials.log")).model_dump_json(), flush=True)


def main(kind, file):
    plan = json.loads(Path(file).read_text())
    config = Config.model_validate(plan["config"])
    for name, value in plan.get("patch", {}).items():
        patch(f"tuner.launch.{name}", value).start()
    try:
        if kind == "train":
            train(config, Rehearsal(), plan.get("command", COMMAND))
        else:
            search(config, plan["requests"])
    except (InputError, RunError) as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main(*sys.argv[1:])
