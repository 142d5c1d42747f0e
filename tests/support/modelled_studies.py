"""Made-up studies of any job, whose figures come from the models of time and memory. None was measured."""

import shlex

from tests.support import report_studies as made
from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths
from trainer.pretrained.checks import checked_shapes
from trainer.specs.formats import stored_shape
from tuner import records
from tuner.estimate.memory.model import MemoryModel
from tuner.estimate.time.model import TimeModel
from tuner.estimate.time.rates import rates_of
from tuner.space.definition import load_definition
from tuner.space.ranges import Ranges
from tuner.space.space import Space
from tuner.trials.protocol import PhaseResult

GPU_NAME = "NVIDIA H100 80GB HBM3"
#: How many times longer than at peak rates the made-up passes take.
SLOWER = 1.5
GRPO = "algorithm.adv_estimator=grpo rollout.n=8 data.train_batch_size=128 actor.ppo_mini_batch_size=32"


def study_of(overrides="", tuned=None, *, gpus=8, gpu_gib=79.0, space="default", responses=None):
    """A finished, emulated study of Qwen2-7B, and its lengths. Its second trial has the ``tuned`` knobs."""
    job = load_job(None, shlex.split(overrides), model="qwen2-7b", gpus=gpus).config
    shapes, lengths, study = checked_shapes(job), Lengths.typical(job), made.finished()
    lengths = lengths.model_copy(update={"responses": responses or lengths.responses})
    resolved = Space(load_definition(space), Ranges(job, shapes, emulated=True))
    study.job, study.source, study.method.tokens = job, records.JobSource(), lengths.tokens
    study.command = f"tuner search --model qwen2-7b --gpus {gpus} --emulate {overrides}".strip()
    study.hardware.name, study.hardware.card_gib, study.hardware.headroom_gib = (
        GPU_NAME,
        gpu_gib,
        gpu_gib / 20,
    )
    study.inputs.shapes = {role: stored_shape(shape) for role, shape in shapes.items()}
    phases = {key: list(resolved.phases_of(key)) for key in resolved.values}
    study.space = records.SpaceRecord(name=space, values=resolved.values, phases=phases)
    models = TimeModel(shapes, lengths, rates_of("cuda", GPU_NAME), gpu_gib), MemoryModel(shapes, gpu_gib)
    study.trials = [
        _trial(n, job, resolved.own | knobs, *models) for n, knobs in enumerate([{}, tuned or {}])
    ]
    yours, best = study.trials[0], study.trials[bool(tuned)]
    study.checks = [records.CheckRecord(trial=best.number, status="ok", phases=best.phases)]
    study.finals = [
        records.ConfirmationRecord(
            trial=t.number, repeats=[records.Repeat(seconds=t.step_seconds, phases={})] * 3
        )
        for t in study.trials
    ]
    study.result = records.Result(
        verdict="faster" if tuned else "keep",
        knobs=best.knobs,
        changed=tuned or {},
        best=made.measured(best),
        baseline=made.measured(yours),
        gain=best.throughput / yours.throughput,
        spread=0.012,
        predicted_step_seconds=best.step_seconds,
        predicted_peak_gib={},
    )
    study.search = records.SearchRecord(sampler="phase", stopped="converged")
    return study, lengths


def _trial(number, job, knobs, time, memory):
    config, phases = job.with_values(knobs), {}
    needs = memory.phases(config)
    for name, phase in time.phases(config).items():
        projected = phase.communication.model_copy(update={"basis": "projected"})
        phases[name] = PhaseResult(
            seconds=phase.seconds * (1 if name == "gen" else SLOWER) + 0.004,
            offload_seconds=phase.parts["offload"],
            need_gib=needs[name].need_gib,
            peak_gib=needs[name].need_gib + 1,
            host_gib=memory.host_gib(config) / job.world_size,
            communication=projected if job.world_size > 1 else None,
            generation=time.generation(config) if name == "gen" else None,
        )
    seconds = sum(phase.seconds for phase in phases.values())
    highest = {
        name: max(getattr(p, name) for p in phases.values()) for name in ("need_gib", "peak_gib", "host_gib")
    }
    throughput = time.lengths.tokens / seconds / job.world_size
    return records.TrialRecord(
        number=number,
        knobs=knobs,
        status="ok",
        phases=phases,
        step_seconds=seconds,
        throughput=throughput,
        **highest,
    )


def detailed():
    """A study with data for every section: long responses, too small a cache, and a search cut short."""
    tuned = {made.ENGINE: 0.6, made.SHARE: 0.5}
    overrides = (
        f"{GRPO} actor.use_kl_loss=true data.max_response_length=8192 rollout.gpu_memory_utilization=0.28"
    )
    study, lengths = study_of(overrides, tuned)
    rollout, actor = "actor_rollout_ref.rollout", "actor_rollout_ref.actor"
    untried = [
        {"key": made.TOKENS, "reason": "no_room", "value": 65536, "saved_seconds": 0.4, "need_gib": 88.0},
        {
            "key": f"{rollout}.tensor_model_parallel_size",
            "reason": "stopped",
            "value": 2,
            "saved_seconds": 9.0,
        },
        {"key": f"{rollout}.decode_burst", "reason": "small_gain", "value": 32, "saved_seconds": 0.2},
        {"key": f"{rollout}.enforce_eager", "reason": "no_gain"},
        {"key": f"{actor}.fsdp_config.param_offload", "reason": "no_gain"},
        {"key": f"{actor}.ppo_micro_batch_size_per_gpu", "reason": "inactive"},
        {"key": made.CRITIC, "reason": "not_applicable", "detail": "the job has no critic"},
    ]
    importances = {made.ENGINE: 0.71, made.SHARE: 0.286, made.LOG_PROB: 0.004}
    study.search = records.SearchRecord(
        sampler="phase", stopped="budget", importances=importances, untried=untried
    )
    study.method.lengths = "rollout"
    return study, lengths
