"""What a worker does for each kind of request, with the trainer's own step."""

import dataclasses
import math
from weakref import WeakSet

import torch

from trainer.batching.batch import Batch
from trainer.checkpoint.state import rehearse_save
from trainer.config.rehearsal import Lengths
from trainer.config.roles import output_columns, phases
from trainer.errors import RunError
from trainer.rewards.scoring import collect_scores
from trainer.rollout.engine import Engine
from trainer.rollout.generation import BatchRequest, Rollouts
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
    validation_rollouts,
)
from trainer.specs.phases import BATCHING_KEYS, ENGINE_PHASES, PHASE_ROLE, UPDATES, Phase
from trainer.step import Step
from trainer.telemetry.events import Events
from trainer.telemetry.meter import Cost
from trainer.validation import generate_for_validation, validate
from tuner.estimate.time.model import TimeModel
from tuner.estimate.time.rates import Rates, rates_of
from tuner.trials.engine_timer import EngineTimer
from tuner.trials.generation import GenerationTrials
from tuner.trials.partial_pass import PartialPass
from tuner.trials.projection import Projection, result_of
from tuner.trials.protocol import PhaseResult, TrialRequest
from tuner.trials.stress import stress

#: Tokens on each rank that a trial times in a pass: enough that timing noise is about 1%.
TIMED_TOKENS = {"cuda": 32768, "cpu": 2048}
#: How often a trial times a partial pass at most, if it keeps stalling.
MAX_TIMINGS = 3
#: Whether a process's first run of a phase is slow, as kernels specialise for shapes that are not round.
STARTS_COLD = {"cuda": True, "cpu": False}
#: Tokens of each response in an engine's warm-up, and at most in the validation of a worst-case check.
WARM_UP_TOKENS, VALIDATED_TOKENS = 4, 128


def made_up_batch(step: Step, request: BatchRequest | None = None) -> Batch:
    """The batch that the step's generation would give, with random responses. Its lengths must be forced."""
    assert isinstance(step.rollouts, SyntheticRollouts)
    return step.rollouts.made_up(request or step.request)


class TrialExecutor:
    """Serves a rank's requests, and remembers which of its models and phases are already warm."""

    def __init__(self, rank: Rank, events: Events) -> None:
        self._rank, self._events = rank, events
        self._warm_engines: WeakSet[Engine] = WeakSet()
        self._warm_roles: WeakSet[Role] = WeakSet()
        self._timed: set[str] = set()
        self._generation = GenerationTrials(rank)

    def serve(self, request: TrialRequest) -> None:
        """Run the method named after the request's kind, which sends its results as events."""
        rank = self._rank
        rank.rehearsal = request.rehearsal
        if request.kind == "check":
            rank.rehearsal = rank.rehearsal.model_copy(update={"lengths": Lengths.maximum(rank.config)})
        rank.meter.withhold(request.headroom_gib)
        getattr(self, f"_{request.kind}")(request)

    def _lengths(self, request: TrialRequest) -> None:
        """Generate and score one real batch, or as much as there is time for, and report its lengths."""
        step = self._step()
        if request.rollout_seconds:  # the engine is timed first
            self._warm_engine(step)
        step.run_phase(Phase.UPDATE_WEIGHTS)
        lengths, note = self._generation.real_lengths(step, self._rates(request), request.rollout_seconds)
        self._warm_engines.add(self._rank.engine)
        self._events.send("lengths", lengths=lengths.model_dump(), note=note)

    def _trial(self, request: TrialRequest) -> None:
        """Time a partial pass of each requested phase, and skip the others."""
        step, order = self._step(), phases(self._rank.config)
        wanted = set(request.phases or order)
        if wanted & set(ENGINE_PHASES):  # the engine cannot do one without the other
            wanted |= set(ENGINE_PHASES)
            self._warm_engine(step)
            self._warm_reward(step)
        world, (timer, projection) = self._rank.world, self._models(step, request)
        timed_tokens = TIMED_TOKENS[world.device.type] * world.size
        for phase in order:
            if phase not in wanted:
                self._skip(step, phase)
            elif phase == Phase.GEN:
                self._send(0, phase, self._generation.modelled(step, timer, projection, afresh=False))
            else:
                fraction = min(1.0, timed_tokens / (timer.lengths.tokens * self._epochs(phase)))
                untimed = PartialPass(world, fraction) if self._first_run(phase) else None
                warm_up = self._warm_up(step, phase, untimed)
                part, costs = self._time_part(step, phase, fraction, request.give_up_after.get(phase))
                self._send(0, phase, _scaled(projection, phase, part, costs[-1], warm_up, *costs[:-1]))

    def _time_part(
        self, step: Step, phase: str, fraction: float, give_up_after: float | None
    ) -> tuple[PartialPass, list[Cost]]:
        """Run a partial pass, and again if it may have stalled. Return the last, and the costs of all.

        Scaling to the whole batch would multiply a stall that happens once, such as a kernel's compilation.
        The signs of one are a flush of the allocator's cache, and the first timing that is given up.
        """
        world, role = self._rank.world, self._role(phase)
        was_offloaded = bool(role and role.weights.offloaded)
        costs: list[Cost] = []
        give_ups = 0
        while True:
            part = PartialPass(world, fraction, give_up_after)
            costs.append(step.run_phase(phase, part))
            give_ups += part.gave_up
            stalled = costs[-1].retries > 0 or (part.gave_up and give_ups == 1)
            if not role or len(costs) == MAX_TIMINGS or not world.any(stalled and part.fraction_run < 1):
                return part, costs
            self._put_weights_back(role, offloaded=was_offloaded)

    def _steps(self, request: TrialRequest) -> None:
        """Warm up, and then time whole steps, or the requested part of each."""
        step = self._step()
        self._warm_engine(step)
        self._warm_reward(step)
        self._run_cold_phases(step)
        for phase in reversed(phases(self._rank.config)):  # an update warms its model's forward pass too
            if (role := self._role(phase)) and role not in self._warm_roles:
                self._warm_up(step, phase)
        for role in self._rank.roles.values():
            role.offload(keep_weights=role.config.name == "actor")
        timer, projection = self._models(step, request)
        for index in range(request.steps):
            step, seconds = self._step(), 0.0
            for phase in phases(self._rank.config):
                if phase != Phase.GEN:
                    part = PartialPass(self._rank.world, request.part) if request.part < 1 else None
                    result = _scaled(projection, phase, part, step.run_phase(phase, part))
                elif request.part < 1:
                    result = self._generation.modelled(step, timer, projection, afresh=True)
                else:
                    result = self._generation.whole(step, timer, projection)
                self._send(index, phase, result)
                seconds += result.seconds
            self._events.send("step", seconds=seconds)

    def _check(self, request: TrialRequest) -> None:
        """Run the worst case. A pass peaks in its fullest micro-batch, so two micro-batches suffice."""
        rank, step, order = self._rank, self._step(), phases(self._rank.config)
        # Training comes first, on made-up responses, so that the engine wakes after an update.
        for phase in order[:2]:
            self._skip(step, phase)
        timer, projection = self._models(step, request)
        for phase in (*order[2:], order[0]):
            warm_up = self._warm_up(step, phase)
            part = PartialPass(rank.world, 0.0)
            self._send(0, phase, _scaled(projection, phase, part, step.run_phase(phase, part), warm_up))
        self._send(0, Phase.GEN, self._generation.fullest(step, timer))
        if prompts := rank.inputs.prompts.val[: rank.config.data.train_batch_size]:
            with rank.meter.phase(Phase.TESTING) as cost:
                self._fill_engine_as_validation_does()
                validate(rank, 0, prompts, self._brief_rollouts() if timer.limits.paged else None)
            self._send(0, Phase.TESTING, result_of(cost))
        with rank.meter.phase(Phase.SAVE_CHECKPOINT) as cost:
            rehearse_save(rank)
        self._send(0, Phase.SAVE_CHECKPOINT, result_of(cost))
        self._warm_engines.add(self._rank.engine)

    def _fill_engine_as_validation_does(self) -> None:
        """Sample a few tokens for as many sequences as a whole validation runs at once.

        The check validates one batch of prompts, briefly, and the sampler's memory grows with the sequences.
        """
        rank, data, rollout = self._rank, self._rank.config.data, self._rank.config.actor_rollout_ref.rollout
        n, engines = rollout.val_kwargs.n, rank.world.size // rank.engine.ranks
        prompts = rank.inputs.prompts.val[: math.ceil(rollout.max_num_seqs * engines / n)]
        if not is_greedy(rollout.val_kwargs):
            lengths = Lengths(
                prompts=(min(2, data.max_prompt_length),) * len(prompts),  # short, so that all start at once
                responses=(min(WARM_UP_TOKENS, data.max_response_length),) * (len(prompts) * n),
            )
            generate_for_validation(rank, 0, prompts, synthetic_rollouts(rank, lengths))

    def _brief_rollouts(self) -> Rollouts:
        """Validation's rollouts, cut short. A paged engine needs no more memory for longer responses."""
        config = self._rank.config
        limit = min(VALIDATED_TOKENS, config.data.max_response_length)
        brief = config.with_values({"data.max_response_length": limit})
        return dataclasses.replace(validation_rollouts(self._rank), config=brief)

    def _step(self) -> Step:
        """A step with the first batch of prompts, past any critic warm-up, that skips no response."""
        step = Step(self._rank, 1, *step_sources(self._rank, 1))
        step.number = max(1, self._rank.config.trainer.critic_warmup)
        step.skips_responses = False
        return step

    def _rates(self, request: TrialRequest) -> Rates:
        world, device = self._rank.world, self._rank.world.device
        name = world.from_first(lambda: torch.cuda.get_device_name(device) if device.type == "cuda" else None)
        return rates_of(device.type, name, request.links)

    def _models(self, step: Step, request: TrialRequest) -> tuple[EngineTimer, Projection]:
        """What turns the measurements of a step into those of the whole job."""
        rank, rates = self._rank, self._rates(request)
        lengths = forced_lengths(rank, step.prompts)
        assert lengths is not None, "every request but the first rollout forces its lengths"
        shapes = {name: source.shape for name, source in rank.inputs.sources.items()}
        model = TimeModel(shapes, lengths, rates, gpu_gib=0.0)  # the engine itself knows its cache
        timer = EngineTimer(rank, lengths, rates)
        # The replays are kept. Between the phases, they would give the reward function a head start.
        timer.replayer.generation(rank.config, timer.limits, timer.work.speed())
        return timer, Projection(rank.config, model, emulated=rank.world.emulated)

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
        if self._rank.engine in self._warm_engines:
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
        self._warm_engines.add(self._rank.engine)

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
        self._put_weights_back(role, offloaded=was_offloaded)
        self._warm_roles.add(role)
        return cost

    def _put_weights_back(self, role: Role, *, offloaded: bool) -> None:
        """After a run that does not count, leave the weights where the timed run would have found them."""
        if offloaded:
            role.weights.offload()
        else:
            role.weights.wait()
        self._rank.world.synchronize()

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

    def _send(self, index: int, phase: str, result: PhaseResult) -> None:
        self._events.send("phase", step=index, name=phase, result=result.model_dump(mode="json"))


def _scaled(
    projection: Projection, phase: str, part: PartialPass | None, cost: Cost, *earlier: Cost | None
) -> PhaseResult:
    """A phase's time at the whole batch, and its memory, including that of what ran ``earlier`` for it."""
    result = result_of(cost, *earlier)
    projection.of_phase(result, phase, cost.communication, part)
    return result
