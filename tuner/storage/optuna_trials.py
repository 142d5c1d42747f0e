"""The form in which an Optuna study holds a trial's results, in ``study.db`` and for the samplers."""

from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from tuner.records import StudyRecord, TrialRecord, highest
from tuner.space.parameters import Parameters

#: Running out of memory is a result: a complete trial that violates a constraint.
STATES = dict.fromkeys(("ok", "oom", "host_oom"), TrialState.COMPLETE) | {"pruned": TrialState.PRUNED}
#: A failure's violation, where all that is known is that the requirement is above the limit.
_LEAST_VIOLATION_GIB = 0.01


def frozen(trial: TrialRecord, study: StudyRecord, parameters: Parameters) -> FrozenTrial:
    """A stored trial in Optuna's form."""
    state = STATES.get(trial.status, TrialState.FAIL)
    return optuna.trial.create_trial(
        state=state,
        value=None if state == TrialState.FAIL else trial.throughput or 0.0,
        params=parameters.of(trial.knobs),
        distributions=parameters.distributions,
        constraints=constraints(trial, study),
        user_attrs=attributes(trial, study),
    )


def attributes(trial: TrialRecord, study: StudyRecord) -> dict[str, Any]:
    """The trial's whole record and its checks, with each phase's time and memory also under a flat name."""
    fields = trial.model_dump(mode="json", exclude={"number"}) | {"memory_kind": study.hardware.memory_kind}
    outcome = {"status", "cause", "failed_phase"}
    fields["checks"] = [c.model_dump(include=outcome) for c in study.verifications if c.trial == trial.number]
    for name, phase in trial.phases.items():
        fields |= {f"seconds/{name}": phase.seconds, f"need_gib/{name}": phase.need_gib}
    return fields


def constraints(trial: TrialRecord, study: StudyRecord) -> dict[str, float]:
    """Required minus available GiB, on a GPU and on a node's host, and 1 under ``fits`` after any failure."""
    checks = [check for check in study.verifications if check.trial == trial.number]
    statuses = {trial.status, *(check.status for check in checks)}
    usable, host = study.hardware.usable_gib, study.target_host_gib
    need = trial.need_gib or highest(trial.predicted_gib.values())
    if trial.number == 0 and usable and trial.need_gib and trial.need_gib > usable:
        statuses.add("oom")  # it ran with no headroom withheld
    found = {"fits": float(not statuses <= {"ok", "pruned"})}
    for name, status, gib, limit in (
        ("gpu_memory_gib", "oom", need, usable),
        ("host_memory_gib", "host_oom", highest(p.node_host_gib for p in trial.phases.values()), host),
    ):
        excess = gib - limit if gib and limit else 0.0
        found[name] = max(excess, _LEAST_VIOLATION_GIB) if status in statuses else min(excess, 0.0)
    return found
