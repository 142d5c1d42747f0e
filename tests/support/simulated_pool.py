"""Stands in for GPUs, which CI lacks: answers the search's requests from formulas, on a clock of its own."""

import math
import random
from pathlib import Path

from trainer.config.load import load_job
from trainer.config.rehearsal import Rehearsal
from trainer.config.roles import batching, phases, roles
from trainer.pretrained.model_config import load_shape
from trainer.rollout.settings import engine_settings, process_settings
from trainer.specs.families import Shape
from trainer.specs.phases import BATCHING_KEYS, PHASE_ROLE, UPDATES
from tuner.estimate.memory.model import MemoryModel
from tuner.records import Hardware
from tuner.search.driver import Search
from tuner.search.runner import TrialRunner
from tuner.search.trials import Goal
from tuner.space.definition import load_definition
from tuner.space.ranges import Ranges
from tuner.space.space import Space
from tuner.storage.describe import new_study
from tuner.storage.folder import open_folder
from tuner.trials.protocol import Outcome, PhaseResult

JOBS = Path(__file__).parents[2] / "benchmarks/jobs"
START_SECONDS, REBUILD_SECONDS, WARM_SECONDS = 25.0, 10.0, 0.002


def make_space(job="ppo-1.5b", *overrides, space="default", emulate=None):
    config = load_job(JOBS / f"{job}.yaml", overrides).config
    shapes = {name: load_shape(role.model) for name, role in roles(config).items()}
    emulated = config.world_size > 1 if emulate is None else emulate
    return Space(load_definition(str(space)), Ranges(config, shapes, emulated))


def stored_space(study):
    """The space of a stored study, with no need for its model's files."""
    shapes = {role: Shape("llama", **sizes) for role, sizes in study.inputs.shapes.items()}
    return Space(
        load_definition("default"), Ranges(study.job, shapes, study.method.emulated), study.space.values
    )


class SimulatedPool:
    """Its activations are ``hunger`` times the memory model's, and its times follow other formulas than
    the search's. ``fault(request)`` may answer in its place. ``slowdown(request)`` says how many times
    slower the machine is during a request."""

    def __init__(
        self, space, card_gib=79.0, hunger=1.05, noise=0.003, gen_noise=None, fault=None, slowdown=None
    ):
        self.shapes, self.card_gib, self.hunger = space.ranges.shapes, card_gib, hunger
        self.noise = dict.fromkeys(space.phases, noise) | {"gen": gen_noise or noise}
        self.fault = fault or (lambda request: None)
        self.slowdown = slowdown or (lambda request: 1.0)
        self.model, self.random = MemoryModel(self.shapes, card_gib), random.Random(0)
        self.now, self.starts, self.requests, self._warm = 0.0, 0, [], None

    def clock(self):
        return self.now

    def kinds(self):
        return [request.kind for request in self.requests]

    def run(self, request, log, *, fresh=False, on_phase=None):
        self.requests.append(request)
        if fresh or not self._warm or process_settings(self._warm) != process_settings(request.config):
            start = START_SECONDS
        else:
            start = REBUILD_SECONDS * (engine_settings(self._warm) != engine_settings(request.config))
        deadline = math.inf if request.time_limit is None else self.now + request.time_limit
        self.now, self.starts = self.now + start, self.starts + bool(start)
        outcome = self.fault(request) or self._serve(request)
        if self.now > deadline:
            self.now, outcome = deadline, Outcome(status="interrupted", cause="Out of time.")
        self._warm = request.config if outcome.status == "ok" else None
        return outcome.model_copy(update={"start_seconds": start or WARM_SECONDS})

    def needs(self, config):
        return {
            name: phase.need_gib + (self.hunger - 1) * phase.parts["activations"]
            for name, phase in self.model.phases(config).items()
        }

    def host_gib(self, config):
        return self.model.host_gib(config) + 2.0

    def step_seconds(self, config, lengths):
        return sum(sum(self._seconds(config, lengths, phase)) for phase in phases(config))

    def _serve(self, request):
        config, results = request.config, {}
        if self.model.engine_problem(config):
            cause = "ValueError: No available memory for the cache blocks."
            return Outcome(status="oom", cause=cause, failed_phase="start")
        needs, slowdown = self.needs(config), self.slowdown(request)
        for phase in request.phases or phases(config):
            if needs[phase] > self.card_gib - request.headroom_gib:
                cause = "OutOfMemoryError: CUDA out of memory."
                return Outcome(
                    status="oom", cause=cause, failed_phase=phase, steps=[results], peak_gib=self.card_gib
                )
            compute, moves = self._seconds(config, request.rehearsal.lengths, phase)
            seconds = slowdown * compute * self.random.gauss(1, self.noise[phase]) + moves
            results[phase] = PhaseResult(
                seconds=seconds,
                offload_seconds=moves,
                need_gib=needs[phase],
                peak_gib=needs[phase] + 1,
                node_host_gib=self.host_gib(config),
                gave_up=seconds > request.give_up_after.get(phase, math.inf),
            )
            self.now += seconds * request.part if request.kind == "steps" else min(seconds / 2, 4.0)
        total = sum(result.seconds for result in results.values())
        return Outcome(status="ok", steps=[results], step_seconds=[total] * (request.kind == "steps"))

    def _seconds(self, config, lengths, phase):
        """Of computing, and of moves to and from the host."""
        rollout, ranks = config.actor_rollout_ref.rollout, config.world_size
        if phase == "gen":
            split, mean = rollout.tensor_model_parallel_size, lengths.tokens / len(lengths.responses)
            at_once = min(rollout.max_num_seqs, self.model.kv_tokens(config) / mean / 0.7)
            waves = max(1.0, len(lengths.responses) * split / ranks / at_once)
            return 8.0 * waves**0.6 * split**0.05 * (2 if rollout.enforce_eager else 1), 0.0
        role = roles(config).get(PHASE_ROLE[phase]) if phase in BATCHING_KEYS else None
        if role is None:
            return 0.05, 0.0
        tokens, cut = lengths.tokens / ranks, batching(config, phase)
        size = cut.max_tokens or cut.size * lengths.tokens / len(lengths.responses) / role.ulysses
        parameters = self.shapes[role.name].parameters()
        seconds = 2 * parameters * tokens * (1 + 700 / min(size, tokens)) / 5e14
        if phase in UPDATES:
            recomputed = role.model.gradient_checkpointing_share * 0.27 + 0.03
            seconds *= 3 * (1 + recomputed * role.model.enable_gradient_checkpointing)
            seconds *= 1.8 if role.model.enable_activation_offload else 1
        if (shards := role.fsdp.fsdp_size if role.fsdp.fsdp_size > 0 else ranks) > 1:
            collectives = 1.0
            if phase in UPDATES:
                collectives += role.fsdp.reshard_after_forward * (1 if role.fsdp.backward_prefetch else 2)
                collectives += 0 if role.fsdp.use_no_sync_for_gradient_accumulation else 2
            seconds += max(1, tokens / size) * collectives * parameters * (1 - 1 / shards) / 2e12
        seconds *= role.ulysses**0.05
        seconds *= (2 if role.fsdp.offload_policy else 1) * (1 if role.model.use_remove_padding else 2)
        offloaded = 4 * role.fsdp.param_offload + 8 * role.fsdp.optimizer_offload * (phase in UPDATES)
        return seconds, 2 * offloaded * parameters / ranks / 40e9


def search(
    path, space, pool, trials=None, budget=math.inf, command="tuner search", sampler="phase", host_gib=None
):
    """What ``tuner search`` does between reading its arguments and writing the report."""
    rehearsal = Rehearsal(random_weights=True, emulate=space.ranges.emulated)
    hardware = Hardware(
        device="cuda",
        name="Simulated GPU",
        count=1 if rehearsal.emulate else space.job.world_size,
        memory_kind="nvml",
        card_gib=pool.card_gib,
        headroom_gib=space.definition.settings.headroom_gib(pool.card_gib),
        host_gib=1024.0,
        target_host_gib=host_gib,
    )
    began = pool.now
    new = new_study("simulated", command, space, rehearsal, hardware)
    with open_folder(path, new, space, lambda: pool.now - began) as folder:
        runner = TrialRunner(pool, path, rehearsal, pool.clock)
        Search(folder, runner, Goal(trials, began + budget, sampler=sampler)).run()
    return folder.study
