"""One start of the trainer's ranks, followed to its end."""

import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

from trainer.config.load import dump_config
from trainer.config.rehearsal import REHEARSAL_VARIABLE, Rehearsal
from trainer.config.schema import Config
from trainer.stopping import StopRequests
from tuner.trials.cards import CardMonitor
from tuner.trials.ranks import Layout, RankGroup
from tuner.trials.watch import Failure, Watch


@dataclass
class Ending:
    failure: Failure | None = None
    stopped_after: int | None = None  # the step after which the ranks left, as they were asked to
    killed: bool = False  # on request, with no time to save
    saved: bool = False  # a checkpoint was completed


def attempt(
    config: Config, rehearsal: Rehearsal, command: Sequence[str], stops: StopRequests, cards: CardMonitor
) -> Ending:
    with closing(RankGroup(Layout.of(config, rehearsal))) as group:
        job, settings = group.scratch / "job.yaml", group.scratch / "rehearsal.json"
        job.write_text(dump_config(config), encoding="utf-8")
        settings.write_text(rehearsal.model_dump_json())
        group.start([*command, str(job)], {REHEARSAL_VARIABLE: str(settings)} if rehearsal.active else {})
        return _follow(group, Watch(group, config, say, until="exit"), stops, cards)


def say(text: str) -> None:
    with suppress(OSError):  # a closed or full stderr must not end a long run
        sys.stderr.write(text)
        sys.stderr.flush()


def _follow(group: RankGroup, watch: Watch, stops: StopRequests, cards: CardMonitor) -> Ending:
    ending, passed_on, saving = Ending(), False, False
    while not (watch.done or watch.failure):
        for event in watch.poll():
            if event["event"] == "card":
                cards.place(event["rank"], event["uuid"], event["withheld_gib"])
            elif event["event"] == "stopped":
                ending.stopped_after, ending.saved = event["step"], event["saved"]
            elif event["event"] == "beat" and event["rank"] == 0:
                ending.saved |= saving and event["phase"] != "save_checkpoint"
                saving = event["phase"] == "save_checkpoint"
        if stops.at_once or (stops.asked and watch.starting):
            ending.killed = True
            return ending
        if stops.asked and not passed_on:
            say("Stopping at the end of this step. Ctrl-C again stops at once.\n")
            group.ask_to_stop()
            passed_on = True
    ending.failure = watch.failure
    return ending
