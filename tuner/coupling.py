"""Adjust the settings that depend on a feature that verl lacks, for a search or for an export.

Within a pass, the search trades memory between the micro-batch and the other knobs. In an export, what it
gave up for a knob that verl lacks goes back to the job's value. Then whatever would not fit is lowered.
"""

from collections.abc import Iterator
from dataclasses import replace

from trainer.config.roles import phases
from trainer.config.schema import Config
from trainer.config.verl.differences import micro_batch_tokens, why_left_out, without_fast_paths
from trainer.config.verl.export import assignments, refuse_beyond_verl
from trainer.errors import InputError
from trainer.specs.phases import BATCHING_KEYS, PHASE_ROLE, UPDATES, Phase
from tuner.estimate.advice import cheapest_fix
from tuner.estimate.memory.verl import VerlMemoryModel, with_all_passes
from tuner.records import Knobs
from tuner.space.declaration import LESS, MORE, Knob
from tuner.space.definition import Definition
from tuner.space.knobs import KEYS, KNOBS
from tuner.space.ranges import Ranges
from tuner.space.space import Space

_ACTIVATION_SAVINGS = ("checkpointing", "activation_offload")


def space_for_verl(definition: Definition, ranges: Ranges) -> Space:
    """The space of a search for verl, whose job is the user's without the fast paths that verl lacks."""
    refuse_beyond_verl(ranges.job)
    job, changes = without_fast_paths(ranges.job, ranges.shapes)
    space = Space(definition, replace(ranges, job=job))
    changed = assignments({key: value for _, values in changes for key, value in values.items()})
    space.notes.append(
        f"This study tunes for verl, so every trial works as verl would{f': {changed}' if changed else ''}. "
        "On GPUs, settings fit in the worst case only if the memory that verl is estimated to need fits too."
    )
    return space


def undo_coupled(job: Config, tuned: Config, *, job_fits: bool) -> tuple[Config, list[str]]:
    """The tuned config without the trades that verl cannot make, and a note on each."""
    notes = []
    for phase in phases(tuned):
        if phase in (Phase.OLD_LOG_PROB, Phase.REF, *UPDATES):  # the passes whose batching verl reads
            tuned, undone = _undo_savings(job, tuned, phase, job_fits)
            notes += undone
    return tuned, notes


def lower_to_fit(config: Config, model: VerlMemoryModel, usable_gib: float) -> tuple[Config, list[str]]:
    """The config with the cheapest savings that make it fit in verl, and a note that says what they are."""
    config_in_verl = with_all_passes(config)
    changes = cheapest_fix(model, config_in_verl, usable_gib)
    if changes == {}:
        return config, []
    needs = {name: phase.need_gib for name, phase in model.phases(config).items()}
    over = ", ".join(f"{gib:.1f} GiB in {name}" for name, gib in needs.items() if gib > usable_gib)
    cause = f"verl would need an estimated {over}, of {usable_gib:.1f} usable." if over else ""
    cause = " ".join(filter(None, (cause, model.engine_problem(config))))
    if changes is None:
        raise InputError(f"No setting makes this job fit in verl 0.9.1 on these GPUs. {cause}")
    steps = ", ".join(f"{key} from {config_in_verl.value(key)} to {value}" for key, value in changes.items())
    # The switches come along, since a limit or a size may be one that only verl's form of the job reads.
    batching = {
        key: config_in_verl.value(key)
        for keys in BATCHING_KEYS.values()
        if changes.keys() & keys
        for key in keys
    }
    return config.with_values(batching | changes), [f"Changed to fit: {steps}. Otherwise {cause}"]


def _undo_savings(job: Config, tuned: Config, phase: str, job_fits: bool) -> tuple[Config, list[str]]:
    """Take back what the pass gave up to make room for a knob that verl cannot use."""
    larger = {knob.key: tuned.value(knob.key) for knob in _moved(job, tuned, phase, MORE)}
    lost = {key: value for key, value in larger.items() if why_left_out(tuned, key)}
    saving = [knob.key for knob in _moved(job, tuned, phase, LESS) if knob.kind in _ACTIVATION_SAVINGS]
    if not lost or not (saving or micro_batch_tokens(tuned, phase) < micro_batch_tokens(job, phase)):
        return tuned, []
    earlier = _earlier_batching(job, tuned, phase) | {key: job.value(key) for key in saving}
    given_up = {key: tuned.value(key) for key in earlier}
    trade = f"{assignments(given_up)} made room for {assignments(lost)}, which verl cannot use"
    if not job_fits:
        return tuned, [f"Kept: {trade}, but the job's own settings did not fit."]
    if exported := {key: value for key, value in larger.items() if key not in lost}:
        return tuned, [f"Kept: {trade}, but also for {assignments(exported)}."]
    return tuned.with_values(earlier), [f"Undone: {trade}. Back to the job's level: {assignments(earlier)}."]


def _earlier_batching(job: Config, tuned: Config, phase: str) -> Knobs:
    """The values that give the pass's micro-batch as many tokens as the job's had."""
    dynamic, limit, _ = BATCHING_KEYS[phase]
    earlier = {key: job.value(key) for key in BATCHING_KEYS[phase]}
    if tuned.value(dynamic):  # batching by tokens saves time and not memory, so it was no part of the trade
        earlier = {limit: micro_batch_tokens(job, phase)}
    return {key: value for key, value in earlier.items() if value != tuned.value(key)}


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
