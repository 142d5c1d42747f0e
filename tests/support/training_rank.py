"""A rank that trains several whole runs in turn, which saves a start of the processes for each.

``python -m tests.support.training_rank JOBS.json FOLDER``: the file maps names to the configs of their runs.
A run that stops with an error leaves its message in ``FOLDER/<name>.error``. One whose name has "random" in
it is a rehearsal with random weights.
"""

import json
import sys
from contextlib import closing
from pathlib import Path

from trainer import loop
from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.errors import RunError
from trainer.runtime.process import run_rank
from trainer.runtime.startup import join


def main(events):
    jobs, world = json.loads(Path(sys.argv[1]).read_text()), None
    for name, runs in jobs.items():
        for config in map(Config.model_validate, runs):
            world = world or join(config)
            loop.join = lambda *_, joined=world, **__: joined
            try:
                with closing(loop.Run(config, Rehearsal(random_weights="random" in name), events)) as run:
                    run.train()
            except RunError as error:
                (Path(sys.argv[2]) / f"{name}.error").write_text(str(error))
            world.barrier()
    return 0


if __name__ == "__main__":
    run_rank(main)
