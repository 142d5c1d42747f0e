"""Explain why a search found no config, and what would help."""

import random
import re

from tuner.estimate.advice import cheapest_fix
from tuner.records import StudyRecord, TrialRecord
from tuner.report.failures import Verified, describe_failure, stage
from tuner.report.settings import as_overrides
from tuner.search.sampler import propose
from tuner.search.selection import Selection
from tuner.trials.protocol import BROKEN

#: Errors in a row that end the trials, whatever they say.
MAX_ERRORS = 3


def keeps_failing(trials: list[TrialRecord]) -> bool:
    """Whether every trial has failed with the same error, or the last several all had errors."""
    ended = [trial for trial in trials if trial.status != "interrupted"]
    if len(ended) >= MAX_ERRORS and all(trial.status in BROKEN for trial in ended[-MAX_ERRORS:]):
        return True
    causes = {re.sub(r"\d+", "", trial.cause) for trial in ended}
    return len(ended) > 1 and len(causes) == 1 and all(trial.status in BROKEN for trial in ended)


def late_errors(study: StudyRecord) -> bool:
    """Whether verification has met two errors, which points to the job and not to one config."""
    return sum(check.status in BROKEN for check in study.verifications) > 1


def blocking_error(study: StudyRecord) -> str | None:
    """Describe the last failure if it was a crash or a hang, and not a lack of memory."""
    records: list[TrialRecord | Verified] = [t for t in study.trials if t.status != "interrupted"]
    last = [*records, *study.checks, *(record for record in study.finals if record.status in BROKEN)][-1]
    if last.status not in BROKEN:
        return None
    return f"The search stopped on this {last.status} in {last.failed_phase}:\n  {last.cause}"


def nothing_fits(study: StudyRecord, selection: Selection) -> str:
    """Write the message for a study in which nothing fits: what came closest, and what would help."""
    models, usable = selection.models, selection.models.priors.usable_gib
    untried = propose(selection, random.Random(0))
    subject = "Nothing tried so far" if untried else "Nothing"
    knobs = selection.optimizer.best(selection.space.start)
    host, room = models.host_need_gib(knobs), f"{usable:.1f} GiB per rank"
    if host > models.host_limit_gib:
        room += f" and {models.host_limit_gib:.1f} GiB of host memory per node"
    lines = [f"{subject} fits in {room}, so there is no best.yaml."]
    verified: list[Verified] = [*study.checks, *study.finals]
    if last := next((record for record in reversed(verified) if record.status != "ok"), None):
        lines.append(f"Trial {last.trial} came closest. It failed in {stage(last)}: {_ended(study, last)}")
    elif ran := [trial for trial in study.trials if trial.status != "interrupted"]:
        trial = max(reversed(ran), key=lambda trial: len(trial.phases))
        lines.append(f"Trial {trial.number} came closest: {_ended(study, trial)}")
    fullest, need = max(models.needs(knobs).items(), key=lambda item: item[1])
    lines.append(f"The config that is closest to fitting needs an estimated {need:.1f} GiB in {fullest}.")
    if verl := models.priors.verl:
        most = max(verl.required_gib(models.priors.config(knobs), phase) for phase in selection.space.phases)
        lines.append(f"In verl it needs an estimated {most:.1f} GiB.")
    if host > models.host_limit_gib:
        lines.append(f"It needs {host:.1f} GiB of host memory.")
    if untried:
        lines.append("Configs that may fit are still untried: raise --trials or --budget to go on.")
    elif need > usable and (
        fix := cheapest_fix(models.priors.memory, models.priors.config(knobs), usable, models.host_limit_gib)
    ):
        lines.append(f"What would help, by estimate: {as_overrides(fix)}")
    else:
        lines.append(
            "What would help: more GPUs or more memory, less headroom, a wider space (long-context splits "
            "sequences over GPUs), or a lower data.max_prompt_length or data.max_response_length."
        )
    return "\n".join(lines)


def _ended(study: StudyRecord, record: TrialRecord | Verified) -> str:
    if isinstance(record, TrialRecord) and record.status == "ok":
        return f"it needs {record.need_gib or 0:.1f} GiB, which leaves too little free for the headroom."
    return describe_failure(study, record)
