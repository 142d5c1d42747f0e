"""For an export to verl, undo the tuned settings that only pay off together with a feature that verl lacks.

Within a pass, the search trades memory between the micro-batch and the other knobs. Where verl has only one
side of such a trade, the other side goes back to the job's value, unless that is not known to fit.
"""

import math
from collections.abc import Iterator

from trainer.config.keys import MODEL
from trainer.config.roles import phases, roles
from trainer.config.schema import Config
from trainer.config.verl.differences import micro_batch_tokens, why_left_out
from trainer.config.verl.export import assignments
from trainer.specs.phases import BATCHING_KEYS, PHASE_ROLE, UPDATES, Phase
from tuner.estimate.memory.micro_batch import fullest
from tuner.space.declaration import LESS, MORE, Knob
from tuner.space.knobs import KEYS, KNOBS

_ACTIVATION_SAVINGS = ("checkpointing", "activation_offload")


def undo_coupled(job: Config, tuned: Config, *, job_fits: bool) -> tuple[Config, list[str]]:
    """The tuned config without the trades that verl cannot make, and a note on each."""
    notes = []
    for phase in phases(tuned):
        if phase in (Phase.OLD_LOG_PROB, Phase.REF, *UPDATES):  # the passes whose batching verl reads
            tuned, first = _undo_savings(job, tuned, phase, job_fits)
            tuned, second = _undo_growth(job, tuned, phase)
            notes += [*first, *second]
    return tuned, notes


def _undo_savings(job: Config, tuned: Config, phase: str, job_fits: bool) -> tuple[Config, list[str]]:
    """Take back what the pass gave up to make room for a knob that verl cannot use."""
    larger = {knob.key: tuned.value(knob.key) for knob in _moved(job, tuned, phase, MORE)}
    lost = {key: value for key, value in larger.items() if why_left_out(tuned, key)}
    saving = [knob.key for knob in _moved(job, tuned, phase, LESS) if knob.kind in _ACTIVATION_SAVINGS]
    if not lost or not (saving or micro_batch_tokens(tuned, phase) < micro_batch_tokens(job, phase)):
        return tuned, []
    keys = [*_changed_batching(job, tuned, phase), *saving]
    trade = f"{_values(tuned, keys)} made room for {assignments(lost)}, which verl cannot use"
    if not job_fits:
        return tuned, [f"Kept: {trade}, but the job's own settings did not fit."]
    if exported := {key: value for key, value in larger.items() if key not in lost}:
        return tuned, [f"Kept: {trade}, but also for {assignments(exported)}."]
    restored = tuned.with_values({key: job.value(key) for key in keys})
    return restored, [f"Undone: {trade}. Back to the job's {_values(job, keys)}."]


def _undo_growth(job: Config, tuned: Config, phase: str) -> tuple[Config, list[str]]:
    """Take back a larger micro-batch that fitted with a saving that verl lacks."""
    savings = " and ".join(_savings_that_verl_lacks(tuned, phase))
    if not savings or micro_batch_tokens(tuned, phase) <= micro_batch_tokens(job, phase):
        return tuned, []
    keys, limit = _changed_batching(job, tuned, phase), BATCHING_KEYS[phase][1]
    values = {key: job.value(key) for key in keys}
    if limit in values:  # it must still hold one sequence if the search has lowered the Ulysses size
        ulysses = roles(tuned)[PHASE_ROLE[phase]].ulysses
        values[limit] = max(values[limit], math.ceil(tuned.max_sequence_length / ulysses))
    trade = f"{_values(tuned, keys)} fitted with {savings}, which verl lacks"
    return tuned.with_values(values), [f"Undone: {trade}. Back to {assignments(values)}."]


def _changed_batching(job: Config, tuned: Config, phase: str) -> list[str]:
    return [key for key in BATCHING_KEYS[phase] if job.value(key) != tuned.value(key)]


def _moved(job: Config, tuned: Config, phase: str, direction: int) -> Iterator[Knob]:
    """The knobs, other than batching, that tuning made take ``MORE`` or ``LESS`` memory in this pass."""
    for key, knob in KNOBS.items():
        if knob.memory is None or key in BATCHING_KEYS[phase] or (knob.phases and phase not in knob.phases):
            continue
        if knob.memory.while_idle and phase in UPDATES and knob.role == PHASE_ROLE[phase]:
            continue  # a model's weights and optimizer state are on the GPU for its update in any case
        before, after = (job.world_size if c.value(key) == -1 else c.value(key) for c in (job, tuned))
        moved = (after - before) * knob.memory.direction * direction > 0
        if moved and (knob.kind != "share" or tuned.value(KEYS[phase, "checkpointing"])):
            yield knob


def _savings_that_verl_lacks(config: Config, phase: str) -> Iterator[str]:
    """What keeps this pass's memory lower here than the same batching needs in verl."""
    role = roles(config)[PHASE_ROLE[phase]]
    if role.head_chunk and not role.model.use_fused_kernels:
        yield f"a head that computes its logits in chunks under {MODEL}.use_fused_kernels=False"
    if phase in UPDATES and not role.fsdp.backward_prefetch:
        yield f"{KEYS[phase, 'backward_prefetch']}=False"
    sharing = f"{'critic.model' if role.name == 'critic' else MODEL}.share_prompts"
    if _fullest_tokens(config.with_values({sharing: False}), phase) > _fullest_tokens(config, phase):
        yield f"{sharing}=True"


def _fullest_tokens(config: Config, phase: str) -> int:
    return max(batch.tokens for batch in fullest(config, phase, roles(config)[PHASE_ROLE[phase]]))


def _values(config: Config, keys: list[str]) -> str:
    return assignments({key: config.value(key) for key in keys})
