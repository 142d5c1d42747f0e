"""What a confirmed gain saves over the user's whole run, beside what the search cost."""

import math

from tuner.records import StudyRecord
from tuner.report.comparison import Comparison
from tuner.report.words import count, number, time_span

#: For a run that is given in epochs, if its study has not counted the training rows.
_EXAMPLE_STEPS = 1000


def time_saved(study: StudyRecord, comparison: Comparison) -> tuple[str, str] | None:
    """The saving as a phrase, and the search's cost as sentences. None unless a gain is confirmed."""
    before, after = comparison.before, comparison.after
    if not (study.result and study.result.verdict == "faster" and before and after):
        return None
    job, per_step = study.job, before.step_seconds - after.step_seconds

    def spent(seconds: float, gpus: int) -> str:
        in_gpu_hours = f" ({number(seconds * gpus / 3600, 'GPU-hours')})"
        return time_span(seconds) + (in_gpu_hours if study.hardware.device == "cuda" else "")

    per_epoch = study.inputs.rows // job.data.train_batch_size
    steps = job.trainer.total_training_steps or job.trainer.total_epochs * per_epoch
    saved = spent(per_step * (steps or _EXAMPLE_STEPS), job.world_size)
    span = f"over your run of {count(steps, 'step')}" if steps else f"per {count(_EXAMPLE_STEPS, 'step')}"
    even = math.ceil(study.seconds * study.hardware.count / (per_step * job.world_size))
    cost = f"The search took {spent(study.seconds, study.hardware.count)}. "
    repays = f"{count(even, 'step')} to repay"
    if study.hardware.count != job.world_size:
        repays += " the GPU time" if study.hardware.device == "cuda" else " the ranks' time"
    else:
        repays += " that"
    cost += f"It takes {repays}{', which is more than your run has' if steps and even > steps else ''}."
    if not steps:
        cost += f" Your run has {count(job.trainer.total_epochs, 'epoch')}, so its steps depend on your data."
    return f"{saved} {span}", cost
