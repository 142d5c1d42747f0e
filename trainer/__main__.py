"""``python -m trainer [FILE.yaml] [key=value ...]``, alone or under torchrun."""

import logging
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Any, TextIO, cast

from trainer.checkpoint.resuming import how_to_resume, what_resumes
from trainer.config.load import load_job
from trainer.config.rehearsal import REHEARSAL_VARIABLE, Rehearsal
from trainer.config.schema import Config
from trainer.config.secrets import redact
from trainer.config.sources import split_arguments
from trainer.errors import RunStopped
from trainer.pretrained.downloads import download_models
from trainer.runtime.process import run_rank
from trainer.telemetry.events import Events

log = logging.getLogger("trainer")


class _MaskedStream:
    """Masks the job's secrets in what is written, since a library's error may quote one."""

    def __init__(self, stream: TextIO, config: Config) -> None:
        self._stream, self._config = stream, config

    def write(self, text: str) -> int:
        return self._stream.write(redact(text, self._config))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def main(events: Events) -> int:
    """Load the job and train it as one rank. Returns the exit status."""
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__.replace("``", ""))
        return 0
    import torch

    from trainer.loop import Run

    ranks = os.environ.get("LOCAL_WORLD_SIZE", "1")
    gpus = torch.cuda.device_count()
    job = load_job(*split_arguments(sys.argv[1:]), visible_gpus=int(ranks) if gpus else 0)
    del sys.argv[1:]  # wandb would record the command line, with any secret in it
    if not events.supervised:  # a supervisor masks the ranks' output itself
        sys.stderr = cast(TextIO, _MaskedStream(sys.stderr, job.config))
        for note in job.notes:
            log.info(note)
    file = os.environ.get(REHEARSAL_VARIABLE)
    rehearsal = Rehearsal.model_validate_json(Path(file).read_text()) if file else Rehearsal()
    download_models(job.config, rehearsal)  # before the ranks join, so that no collective waits for it
    with closing(Run(job.config, rehearsal, events)) as run:
        try:
            if run.train():
                return 0
        except Exception:
            if run.saver.latest and not events.supervised:
                log.info("%s", how_to_resume(job.config, run.saver.latest, run.saver.has_saved))
            raise
    events.send("stopped", step=run.done, saved=run.saver.enabled)
    if not events.supervised:
        again = f" {what_resumes(job.config, has_saved=True)} resumes." if run.saver.enabled else ""
        log.info("Stopped after step %d.%s", run.done, again)
    return RunStopped.exit_status if run.saver.enabled else 1


if __name__ == "__main__":
    run_rank(main)
