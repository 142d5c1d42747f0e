"""How each config failed, at whichever stage, and why in the study's own terms."""

import textwrap

from trainer.specs.engines import ENGINES
from tuner.records import CheckRecord, ConfirmationRecord, StudyRecord, TrialRecord
from tuner.report.words import number
from tuner.trials.protocol import BROKEN

OUT_OF_MEMORY = ("oom", "host_oom")
FAILED = (*OUT_OF_MEMORY, *BROKEN)
#: The words of torch and vLLM for a full GPU. Their figures count the memory that the study withheld.
_FULL_GPU = ("out of memory", *(text for engine in ENGINES.values() for text in engine.not_free_messages))
#: A line of the terminal quotes at most this many characters of a cause.
_QUOTED_CHARACTERS = 300

Verified = CheckRecord | ConfirmationRecord


def late_failures(study: StudyRecord) -> dict[int, Verified]:
    """By trial, the failure of each config that passed its trial and then failed in verification."""
    records: list[Verified] = [*study.finals, *study.checks]
    emitted = study.result.best.trial if study.result else None
    return {r.trial: r for r in records if r.status in FAILED and r.trial != emitted}


def stage(record: Verified) -> str:
    """The name of the part of verification that a record comes from."""
    return "the worst-case check" if isinstance(record, CheckRecord) else "the confirmation runs"


def with_final_outcomes(study: StudyRecord) -> StudyRecord:
    """A copy in which each trial has its config's last outcome, with the cause in the study's terms."""
    late = late_failures(study)

    def final(trial: TrialRecord) -> TrialRecord:
        last = late.get(trial.number, trial)
        outcome = {"status": last.status, "failed_phase": last.failed_phase, "cause": explain(study, last)}
        return trial.model_copy(update=outcome)

    return study.model_copy(update={"trials": [final(trial) for trial in study.trials]})


def explain(study: StudyRecord, record: TrialRecord | Verified) -> str:
    """A record's cause. A library's account of a full GPU is replaced by the limit that the study set."""
    gpu = study.hardware.card_gib
    if record.status != "oom" or gpu is None or not any(sign in record.cause.lower() for sign in _FULL_GPU):
        return record.cause
    if isinstance(record, CheckRecord):
        headroom = record.headroom_gib
    else:  # the user's own trial and the confirmation runs get the whole GPU
        headroom = study.hardware.headroom_gib if isinstance(record, TrialRecord) and record.number else 0.0
    if not headroom:
        return f"It needs more than the limit of {number(gpu, 'GiB')}."
    return (
        f"It needs more than {number(gpu - headroom, 'GiB')}: "
        f"the limit of {number(gpu)}, less {number(headroom)} of headroom."
    )


def describe_failure(study: StudyRecord, record: TrialRecord | Verified) -> str:
    """How and where a record failed and why, on one line."""
    place = f" in {record.failed_phase}" if record.failed_phase else ""
    cause = textwrap.shorten(explain(study, record), _QUOTED_CHARACTERS, placeholder=" ...")
    return f"{record.status}{place}. {cause.removesuffix('.')}." if cause else f"{record.status}{place}."
