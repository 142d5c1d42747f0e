"""What a worker does for each kind of request, with the trainer's own step."""

import dataclasses
import math
import time
from weakref import WeakSet

import torch

from trainer.batching.batch import Batch
from trainer.checkpoint.state import rehearse_save
from trainer.config.rehearsal import Lengths
from trainer.config.roles import output_columns, phases
from trainer.errors import RunError
from trainer.rewards.scoring import collect_scores
from trainer.rollout.generation import BatchRequest
from trainer.rollout.settings import is_greedy
from trainer.rollout.synthetic import SyntheticRollouts
from trainer.runtime.rank import Rank
from trainer.runtime.residency import resident
from trainer.runtime.role import Role
from trainer.runtime.sources import (
    forced_lengths,
    function_scorer,
    model_scorer,
    random_scorer,
    step_sources,
    synthetic_rollouts,
)
from trainer.specs.phases import BATCHING_KEYS, ENGINE_PHASES, PHASE_ROLE, UPDATES, Phase
from trainer.step import Step
from trainer.telemetry.events import Events
from trainer.telemetry.meter import Cost
from trainer.validation import generate_for_validation, validate
from tuner.trials.partial_pass import PartialPass
from tuner.trials.protocol import PhaseResult, TrialRequest
from tuner.trials.stress import stress

#: Tokens on each rank that a trial times in a pass: enough that timing noise is about 1%.
TIMED_TOKENS = {"cuda": 32768, "cpu": 2048}
#: Whether a process's first run of a phase is slow, as kernels specialise for shapes that are not round.
STARTS_COLD = {"cuda": True, "cpu": False}
WARM_UP_TOKENS = 4  # of each response
MEMORY = ("peak_gib", "need_gib", "allocated_gib", "reserved_gib", "retries", "host_gib")


def made_up_batch(step: Step, request: BatchRequest | None = None) -> Batch:
    """The batch that the step's generation would give, with random responses. Its lengths must be forced."""
    assert isinstance(step.rollouts, SyntheticRollouts)
    return step.rollouts.made_up(request or step.request)


class TrialExecutor:
    """Serves a rank's requests, and remembers which of its models and phases are already warm."""

    def __init__(self, rank: Rank, events: Events) -> None:
        self._rank, self._events = rank, events
        self._engine_is_warm = False
        self._warm_roles: WeakSet[Role] = WeakSet()
        self._timed: set[str] = set()

    def serve(self, request: TrialRequest) -> None:
        """Run the method named after the request's kind, which sends its results as events."""
        rank = self._rank
        rank.rehearsal = request.rehearsal
        if request.kind == "check":
            rank.rehearsal = rank.rehearsal.model_copy(update={"lengths": Lengths.maximum(rank.config)})
        rank.meter.withhold(request.headroom_gib)
        getattr(self, f"_{request.kind}")(request)

    def _lengths(self, _: TrialRequest) -> None:
        """Generate and score one real batch, and report its lengths."""
        step = self._step()
        for phase in (*ENGINE_PHASES, Phase.REWARD):
            step.run_phase(phase)
        self._engine_is_warm = True
        prompts, responses = (
            step.rollouts.prompt_lengths(step.prompts).tolist(),
            step.batch.response_lengths.tolist(),
        )
        lengths = Lengths(prompts=prompts, responses=responses, rounds=step.rounds)
        self._events.send("lengths", lengths=lengths.model_dump())

    def _trial(self, request: TrialRequest) -> None:
        """Time a partial pass of each requested phase, and skip the others."""
        step, order = self._step(), phases(self._rank.config)
        wanted = set(request.phases or order)
        if wanted & set(ENGINE_PHASES):  # the engine cannot do one without the other
            wanted |= set(ENGINE_PHASES)
            self._warm_engine(step)
            self._warm_reward(step)
        world = self._rank.world
        timed_tokens, lengths = (
            TIMED_TOKENS[world.device.type] * world.size,
            forced_lengths(self._rank, step.prompts),
        )
        for phase in order:
            if phase not in wanted:
                self._skip(step, phase)
                continue
            fraction = min(1.0, timed_tokens / (lengths.tokens * self._epochs(phase))) if lengths else 1.0
            warm_up = self._warm_up(
                step, phase, PartialPass(world, fraction) if self._first_run(phase) else None
            )
            part = PartialPass(world, fraction, request.give_up_after.get(phase))
            self._report(0, phase, step.run_phase(phase, part), part, warm_up)

    def _steps(self, request: TrialRequest) -> None:
        """Warm up, and then time whole steps."""
        step = self._step()
        self._warm_engine(step)
        self._warm_reward(step)
        self._run_cold_phases(step)
        for phase in reversed(phases(self._rank.config)):  # an update warms its model's forward pass too
            if (role := self._role(phase)) and role not in self._warm_roles:
                self._warm_up(step, phase)
        for role in self._rank.roles.values():
            role.offload(keep_weights=role.config.name == "actor")
        for index in range(request.steps):
            start = time.perf_counter()
            step = self._step()
            for phase in phases(self._rank.config):
                self._report(index, phase, step.run_phase(phase))
            self._events.send("step", seconds=time.perf_counter() - start)

    def _check(self, _: TrialRequest) -> None:
        """Run the worst case. A pass peaks in its fullest micro-batch, so two micro-batches suffice."""
        rank, step, order = self._rank, self._step(), phases(self._rank.config)
        # Training comes first, on made-up responses, so that the engine wakes after an update.
        for phase in order[:2]:
            self._skip(step, phase)
        for phase in (*order[2:], *order[:2]):
            warm_up, part = self._warm_up(step, phase), PartialPass(rank.world, 0.0)
            self._report(0, phase, step.run_phase(phase, part), part, warm_up)
        if prompts := rank.inputs.prompts.val[: rank.config.data.train_batch_size]:
            with rank.meter.phase(Phase.TESTING) as cost:
                self._fill_engine_as_validation_does()
                validate(rank, 0, prompts)
            self._report(0, Phase.TESTING, cost)
        with rank.meter.phase(Phase.SAVE_CHECKPOINT) as cost:
            rehearse_save(rank)
        self._report(0, Phase.SAVE_CHECKPOINT, cost)
        self._engine_is_warm = True

    def _fill_engine_as_validation_does(self) -> None:
        """Sample a few tokens for as many sequences as a whole validation runs at once.

        The check validates only one batch of prompts, and the sampler's memory grows with the sequences.
        """
        rank, data, rollout = self._rank, self._rank.config.data, self._rank.config.actor_rollout_ref.rollout
        n, engines = rollout.val_kwargs.n, rank.world.size // rank.engine.ranks
        prompts = rank.inputs.prompts.val[: math.ceil(rollout.max_num_seqs * engines / n)]
        if len(prompts) > data.train_batch_size and not is_greedy(rollout.val_kwargs):
            lengths = Lengths(
                prompts=(min(2, data.max_prompt_length),) * len(prompts),  # short, so that all start at once
                responses=(min(WARM_UP_TOKENS, data.max_response_length),) * (len(prompts) * n),
            )
            generate_for_validation(rank, 0, prompts, synthetic_rollouts(rank, lengths))

    def _step(self) -> Step:
        """A step with the first batch of prompts, past any critic warm-up, that skips no response."""
        step = Step(self._rank, 1, *step_sources(self._rank, 1))
        step.number = max(1, self._rank.config.trainer.critic_warmup)
        step.skips_responses = False
        return step

    def _epochs(self, phase: str) -> int:
        role = self._rank.roles.get(PHASE_ROLE[phase]) if phase in UPDATES else None
        return role.config.learner.ppo_epochs if role and role.config.learner else 1

    def _role(self, phase: str) -> Role | None:
        """The model that the phase runs over the batch, if it runs one."""
        return self._rank.roles.get(PHASE_ROLE[phase]) if phase in BATCHING_KEYS else None

    def _first_run(self, phase: str) -> bool:
        """Whether the phase is about to run slowly, for being new to this process."""
        cold = STARTS_COLD[self._rank.world.device.type] and phase not in self._timed
        self._timed.add(phase)
        return cold

    def _run_cold_phases(self, step: Step) -> None:
        """Run a little of each model's phase that is new to this process, untimed."""
        order = phases(self._rank.config)
        cold = {phase: role for phase in order if (role := self._role(phase)) and self._first_run(phase)}
        for phase in order if cold else ():
            if phase in cold:
                step.run_phase(phase, PartialPass(self._rank.world, 0.0))
                self._warm_roles.add(cold[phase])
            else:
                self._skip(step, phase)

    def _warm_engine(self, step: Step) -> None:
        """Generate a few tokens, because the first requests compile the sampler's kernels."""
        if self._engine_is_warm:
            return
        rank, config = self._rank, self._rank.config
        step.run_phase(Phase.UPDATE_WEIGHTS)
        short = min(WARM_UP_TOKENS, config.data.max_response_length)
        lengths = Lengths(
            prompts=tuple(step.rollouts.prompt_lengths(step.prompts).tolist()),
            responses=(short,) * step.request.count,
        )
        with rank.meter.phase(Phase.GEN):
            synthetic_rollouts(rank, lengths).generate(dataclasses.replace(step.request, key="warm-up"))
            rank.engine.sleep()
        self._engine_is_warm = True

    def _warm_reward(self, step: Step) -> None:
        """Start the reward function's process, which a real run pays for only once."""
        rank = self._rank
        if model_scorer(rank) or not function_scorer(rank, step.prompts):
            return
        try:
            rank.reward_process.submit(step.prompts[:1], ["0"])
            collect_scores(rank.reward_process, [0], rank.world, rank.meter.heartbeat)
        except RunError:  # it need not take a made-up response
            rank.reward_process.load(rank.meter.heartbeat)

    def _warm_up(self, step: Step, phase: str, untimed: PartialPass | None = None) -> Cost | None:
        """Run the phase on the ``untimed`` micro-batches, if given, and then on its fullest ones."""
        if untimed and phase == Phase.ADV:
            step.run_phase(phase)
        rank, role = self._rank, self._role(phase)
        if role is None:
            return None
        was_offloaded = role.weights.offloaded
        if untimed:
            step.run_phase(phase, untimed)
        if rank.meter.gpu:  # so that NVML's peak is this phase's own
            torch.cuda.empty_cache()
        with rank.meter.phase(phase) as cost, resident(phase, rank.config, rank.roles, rank.meter):
            stress(step, phase)
        # Leave the weights where the timed run would have found them.
        if was_offloaded:
            role.weights.offload()
        else:
            role.weights.wait()
        rank.world.synchronize()
        self._warm_roles.add(role)
        return cost

    def _skip(self, step: Step, phase: str) -> None:
        """Do a phase's offloading without its work, and fill its outputs with placeholders."""
        self._events.heartbeat(phase)
        with resident(phase, self._rank.config, self._rank.roles, self._rank.meter):
            if phase == Phase.GEN:
                step.batch = made_up_batch(step)
                step.greedy = made_up_batch(step, step.greedy_request) if step.greedy_request else None
            elif phase == Phase.REWARD:
                real, step.scorer = step.scorer, random_scorer(step.config)
                step.reward()
                step.scorer = real
            elif phase == Phase.ADV:
                step.adv()
            else:
                for name in output_columns(step.config, phase):
                    step.batch.columns[name] = torch.zeros_like(step.batch.mask)
                if phase == Phase.OLD_LOG_PROB:  # or rollout correction would reject every token
                    step.batch.columns["old_log_probs"] = step.batch.columns["rollout_log_probs"].nan_to_num()
        self._rank.world.synchronize()

    def _report(
        self, index: int, phase: str, cost: Cost, part: PartialPass | None = None, warm_up: Cost | None = None
    ) -> None:
        """Send a phase's time, scaled to the whole batch, and its memory, including the warm-up's."""
        result = PhaseResult(**vars(cost) | {"communication": None})
        if part:
            result.seconds = (
                part.projected_seconds(cost.seconds - cost.offload_seconds) + cost.offload_seconds
            )
            result.wait_seconds = min(result.seconds, cost.wait_seconds / part.fraction_run)
            result.share, result.gave_up = part.fraction_run, part.gave_up
        for name in MEMORY if warm_up else ():
            known = [value for each in (cost, warm_up) if (value := getattr(each, name)) is not None]
            setattr(result, name, max(known, default=None))
        self._events.send("phase", step=index, name=phase, result=result.model_dump())
