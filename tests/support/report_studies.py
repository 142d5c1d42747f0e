"""Made-up studies in every state, for testing what reads them. None of their figures was measured."""

import random

from trainer.config.schema import Config
from tuner import records
from tuner.trials.protocol import PhaseResult

TOKENS = "actor_rollout_ref.actor.ppo_max_token_len_per_gpu"
SHARE = "actor_rollout_ref.model.gradient_checkpointing_share"
ENGINE = "actor_rollout_ref.rollout.gpu_memory_utilization"
OFFLOAD = "actor_rollout_ref.actor.fsdp_config.optimizer_offload"
CRITIC = "critic.ppo_max_token_len_per_gpu"
LOG_PROB = "actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu"
VALUES = "critic.forward_max_token_len_per_gpu"
_LIMITS = [4096, 8192, 16384, 32768, 65536]
SPACE = records.SpaceRecord(
    name="default",
    values={
        **dict.fromkeys([TOKENS, CRITIC, LOG_PROB, VALUES], _LIMITS),
        SHARE: [0.0, 0.5, 1.0],
        ENGINE: [0.3, 0.5, 0.7, 0.8],
        OFFLOAD: [False, True],
    },
    phases={
        TOKENS: ["update_actor"],
        SHARE: ["update_actor"],
        ENGINE: ["gen"],
        OFFLOAD: ["gen", "update_actor"],
        CRITIC: ["update_critic"],
        LOG_PROB: ["old_log_prob"],
        VALUES: ["values"],
    },
)
YOURS = {TOKENS: 4096, SHARE: 1.0, ENGINE: 0.5, OFFLOAD: True, CRITIC: 8192, LOG_PROB: 8192, VALUES: 32768}
TUNED = YOURS | {TOKENS: 16384, SHARE: 0.5, ENGINE: 0.8, OFFLOAD: False, CRITIC: 32768}
GPU, HEADROOM = 79.0, 4.0


def phases_of(knobs):
    def overhead(key):
        return 1 + 1024 / knobs[key]

    moves, state = (1.5, 0) if knobs[OFFLOAD] else (0.0, 7)
    actor_gib = 27 + knobs[TOKENS] / 1024 * (3.4 - 2.6 * knobs[SHARE])
    costs = {
        "update_weights": (0.3, 26 + state),
        "gen": (8 + 4 / knobs[ENGINE], GPU * knobs[ENGINE] + state / 2 + 3),
        "old_log_prob": (2.4 * overhead(LOG_PROB), 13 + state + knobs[LOG_PROB] / 4096),
        "values": (2.1 * overhead(VALUES), 13 + state + knobs[VALUES] / 5000),
        "reward": (0.05, 11 + state),
        "adv": (0.02, 11 + state),
        "update_critic": (8 * overhead(CRITIC), 20 + state + knobs[CRITIC] / 1024),
        "update_actor": ((7 + 2 * knobs[SHARE]) * overhead(TOKENS) + moves, actor_gib),
    }
    return {
        name: PhaseResult(
            seconds=seconds,
            offload_seconds=moves * (name == "update_actor"),
            need_gib=gib,
            peak_gib=min(GPU - HEADROOM, gib * 1.12),
            host_gib=21 - state * 1.5 + len(name) / 5,
        )
        for name, (seconds, gib) in costs.items()
    }


def trial(number, knobs, usable=GPU - HEADROOM):
    phases = phases_of(knobs)
    predicted = {name: phase.need_gib for name, phase in phases.items()}
    common = {"number": number, "knobs": knobs, "seconds": 14.0 + number % 5, "predicted_gib": predicted}
    if failed := next((name for name, gib in predicted.items() if gib > usable), None):
        ended = dict(list(phases.items())[: list(phases).index(failed)])
        cause = "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.31 GiB. " + "The GPU is full. " * 4
        return records.TrialRecord(**common, status="oom", failed_phase=failed, cause=cause, phases=ended)
    seconds = sum(phase.seconds for phase in phases.values())
    return records.TrialRecord(
        **common,
        status="ok",
        phases=phases,
        step_seconds=seconds,
        throughput=170_000 / seconds,
        need_gib=max(predicted.values()),
        peak_gib=max(phase.peak_gib for phase in phases.values()),
        host_gib=max(phase.host_gib for phase in phases.values()),
    )


def measured(source):
    fields = source.model_dump(include={"step_seconds", "throughput", "phases", "peak_gib", "need_gib"})
    return records.Measured(trial=source.number, repeats=3, **fields)


def unfinished(usable=GPU - HEADROOM):
    source = random.Random(3)
    drawn = [{key: source.choice(values) for key, values in SPACE.values.items()} for _ in range(18)]
    return records.StudyRecord(
        name="made-up",
        state="interrupted",
        command="tuner search --model qwen2-7b --gpus 8 --emulate --weights random",
        seconds=612,
        versions={"python": "3.12", "torch": "2.11", "vllm": "0.26.0"},
        hardware=records.Hardware(
            device="cuda",
            name="Test GPU",
            count=1,
            memory_kind="nvml",
            card_gib=GPU,
            headroom_gib=HEADROOM,
            host_gib=1024,
        ),
        method=records.Method(random_weights=True, emulated=True, tokens=1_360_000),
        space=SPACE,
        job=Config().with_values(
            YOURS | {"trainer.n_gpus_per_node": 8, "actor_rollout_ref.model.path": "qwen2-7b"}
        ),
        inputs=records.Contents(shapes={}, data=""),
        trials=[trial(number, knobs, usable) for number, knobs in enumerate([YOURS, *drawn, TUNED])],
    )


def finished(verdict="faster"):
    study = unfinished()
    yours, tuned = study.trials[0], study.trials[-1]
    best = yours if verdict == "keep" else tuned
    worst = {
        name: phase.model_copy(update={"need_gib": phase.need_gib + 2}) for name, phase in best.phases.items()
    }
    study.checks = [
        records.CheckRecord(trial=best.number, status="ok", phases=worst, need_gib=best.need_gib + 2)
    ]
    study.finals = [
        records.ConfirmationRecord(
            trial=source.number,
            repeats=[
                records.Repeat(seconds=source.step_seconds + noise, phases={}) for noise in (-0.2, 0, 0.3)
            ],
        )
        for source in (yours, tuned)
    ]
    study.state = "finished"
    study.result = records.Result(
        verdict=verdict,
        knobs=best.knobs,
        changed={key: value for key, value in best.knobs.items() if value != YOURS[key]},
        best=measured(best),
        baseline=measured(yours),
        gain=1.004 if verdict == "keep" else tuned.throughput / yours.throughput,
        spread=0.012,
        predicted_step_seconds=best.step_seconds,
        predicted_peak_gib={},
        worst_case_need_gib=best.need_gib + 2,
    )
    if verdict == "no_baseline":
        study.trials[0] = trial(0, YOURS, usable=30)
        study.result = study.result.model_copy(update=dict.fromkeys(["baseline", "gain", "spread"]))
        study.finals.pop(0)
    return study


def nothing_fits():
    study = unfinished(usable=23)
    study.hardware.card_gib, study.hardware.headroom_gib = 24.0, 1.0
    study.state, study.message = "nothing_fits", "Nothing fits. The closest needs 31 GiB: use more GPUs."
    return study


def without_trials():
    return unfinished().model_copy(update={"trials": [], "state": "running"})


def without_memory():
    study = unfinished()
    study.hardware.card_gib = None
    for record in study.trials:
        record.predicted_gib = {}
        for holder in (record, *record.phases.values()):
            holder.need_gib = holder.peak_gib = holder.host_gib = None
    return study


STATES = {
    "faster": finished,
    "keep": lambda: finished("keep"),
    "no_baseline": lambda: finished("no_baseline"),
    "baseline_unsafe": lambda: finished("baseline_unsafe"),
    "unfinished": unfinished,
    "nothing_fits": nothing_fits,
    "without_trials": without_trials,
    "without_memory": without_memory,
}
