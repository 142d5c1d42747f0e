"""What a worker does for each kind of request, with the trainer's own step."""

import dataclasses
import time
from weakref import WeakSet

import torch

from trainer import scoring
from trainer.checkpoint.state import rehearse_save
from trainer.config.rehearsal import Lengths
from trainer.config.roles import BATCHING_KEYS, PHASE_ROLE, phases
from trainer.errors import RunError
from trainer.generation import Generation
from trainer.rank import Rank
from trainer.residency import resident
from trainer.role import Role
from trainer.sample import Sample
from trainer.step import Step
from trainer.telemetry.events import Events
from trainer.telemetry.meter import Cost
from trainer.validation import validate
from tuner.trials.protocol import PhaseResult, Request
from tuner.trials.stress import stress

#: Tokens on each rank that a trial times in a pass: enough that timing noise is about 1%.
SAMPLE_TOKENS = {"cuda": 32768, "cpu": 2048}
#: Whether a process's first run of a phase is slow, as kernels specialise for shapes that are not round.
STARTS_COLD = {"cuda": True, "cpu": False}
WARM_UP_TOKENS = 4  # of each response
RESULTS = {"old_log_prob": "old_log_probs", "ref": "ref_log_probs", "values": "values"}
MEMORY = ("peak_gib", "need_gib", "allocated_gib", "reserved_gib", "retries", "host_gib")


class Bench:
    def __init__(self, rank: Rank, events: Events) -> None:
        self._rank, self._events = rank, events
        self._engine_is_warm = False
        self._warm_roles: WeakSet[Role] = WeakSet()
        self._timed: set[str] = set()

    def serve(self, request: Request) -> None:
        rank = self._rank
        rank.rehearsal = request.rehearsal
        if request.kind == "check":
            rank.rehearsal = rank.rehearsal.model_copy(update={"lengths": Lengths.maximum(rank.config)})
        rank.meter.withhold(request.headroom_gib)
        getattr(self, f"_{request.kind}")(request)

    def _lengths(self, _: Request) -> None:
        step = self._step()
        for phase in ("update_weights", "gen", "reward"):
            step.run_phase(phase)
        self._engine_is_warm = True
        prompts, responses = step.generation.prompt_lengths.tolist(), step.batch.response_lengths.tolist()
        self._events.send("lengths", lengths=Lengths(prompts=prompts, responses=responses).model_dump())

    def _trial(self, request: Request) -> None:
        step, order = self._step(), phases(self._rank.config)
        wanted = set(request.phases or order)
        if wanted & {"update_weights", "gen"}:  # the engine cannot do one without the other
            wanted |= {"update_weights", "gen"}
            self._warm_engine(step)
            self._warm_reward(step)
        world = self._rank.world
        sampled = SAMPLE_TOKENS[world.device.type] * world.size
        for phase in order:
            if phase not in wanted:
                self._pass_over(step, phase)
                continue
            share = min(1.0, sampled / (step.lengths.tokens * self._epochs(phase))) if step.lengths else 1.0
            warm_up = self._warm_up(step, phase, Sample(world, share) if self._first_run(phase) else None)
            sample = Sample(world, share, request.give_up_after.get(phase))
            self._report(0, phase, step.run_phase(phase, sample), sample, warm_up)

    def _steps(self, request: Request) -> None:
        step = self._step()
        self._warm_engine(step)
        self._warm_reward(step)
        self._run_cold_phases(step)
        for phase in reversed(phases(self._rank.config)):  # an update warms its model's forward pass too
            if (role := self._role(phase)) and role not in self._warm_roles:
                self._warm_up(step, phase)
        for role in self._rank.roles.values():
            role.park(keep_weights=role.config.name == "actor")
        for index in range(request.steps):
            start = time.perf_counter()
            step = self._step()
            for phase in phases(self._rank.config):
                self._report(index, phase, step.run_phase(phase))
            self._events.send("step", seconds=time.perf_counter() - start)

    def _check(self, _: Request) -> None:
        """A pass's memory peaks in its fullest micro-batch, so two of each stand for all of them."""
        rank, step, order = self._rank, self._step(), phases(self._rank.config)
        # Training comes first, on made-up responses, so that the engine wakes after an update.
        for phase in order[:2]:
            self._pass_over(step, phase)
        for phase in (*order[2:], *order[:2]):
            warm_up, sample = self._warm_up(step, phase), Sample(rank.world, 0.0)
            self._report(0, phase, step.run_phase(phase, sample), sample, warm_up)
        if prompts := rank.inputs.prompts.val[: rank.config.data.train_batch_size]:
            with rank.meter.phase("testing") as cost:
                validate(rank, 0, prompts)
            self._report(0, "testing", cost)
        with rank.meter.phase("save_checkpoint") as cost:
            rehearse_save(rank)
        self._report(0, "save_checkpoint", cost)
        self._engine_is_warm = True

    def _step(self) -> Step:
        """The first step's prompts every time, and past any critic warm-up."""
        step = Step(self._rank, 1)
        step.number = max(1, self._rank.config.trainer.critic_warmup)
        return step

    def _epochs(self, phase: str) -> int:
        role = self._rank.roles.get(PHASE_ROLE[phase]) if phase.startswith("update_") else None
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
        order = phases(self._rank.config)
        cold = {phase: role for phase in order if (role := self._role(phase)) and self._first_run(phase)}
        for phase in order if cold else ():
            if phase in cold:
                step.run_phase(phase, Sample(self._rank.world, 0.0))
                self._warm_roles.add(cold[phase])
            else:
                self._pass_over(step, phase)

    def _warm_engine(self, step: Step) -> None:
        """The first requests compile the sampler's kernels."""
        if self._engine_is_warm:
            return
        rank, config = self._rank, self._rank.config
        step.run_phase("update_weights")
        short = min(WARM_UP_TOKENS, config.data.max_response_length)
        lengths = Lengths(
            prompts=tuple(step.generation.prompt_lengths.tolist()), responses=(short,) * step.generation.count
        )
        with rank.meter.phase("gen"):
            Generation(rank, step.prompts, config.actor_rollout_ref.rollout, "warm-up", lengths).run(
                step.stretch
            )
            rank.engine.sleep()
        self._engine_is_warm = True

    def _warm_reward(self, step: Step) -> None:
        """A run starts the function's process and its imports once. An earlier request may have ended it."""
        rank = self._rank
        if not scoring.trains_on_function(rank, step.prompts):
            return
        try:
            rank.scorer.submit(step.prompts[:1], ["0"])
            scoring.function_scores(rank)
        except RunError:  # it need not take a made-up response
            rank.scorer.load(rank.meter.beat)

    def _warm_up(self, step: Step, phase: str, untimed: Sample | None = None) -> Cost | None:
        """Run the phase on the ``untimed`` sample, if there is one, and then its fullest micro-batch."""
        if untimed and phase == "adv":
            step.run_phase(phase)
        rank, role = self._rank, self._role(phase)
        if role is None:
            return None
        was_parked = role.weights.parked
        if untimed:
            step.run_phase(phase, untimed)
        if rank.meter.card:  # so that NVML's peak is this phase's own
            torch.cuda.empty_cache()
        with rank.meter.phase(phase) as cost, resident(rank, phase):
            stress(step, phase)
        # Leave the weights where the timed run would have found them.
        if was_parked:
            role.weights.park()
        else:
            role.weights.wait()
        rank.world.synchronize()
        self._warm_roles.add(role)
        return cost

    def _pass_over(self, step: Step, phase: str) -> None:
        """Leave what a phase would have left: its moves, and values in place of its results."""
        self._events.beat(phase)
        with resident(self._rank, phase):
            if phase == "gen":
                step.batch = step.generation.made_up(step.stretch)
            elif phase == "reward":
                step.draw_scores()
            elif phase == "adv":
                step.adv()
            elif phase in RESULTS:
                step.batch.columns[RESULTS[phase]] = torch.zeros_like(step.batch.mask)
        self._rank.world.synchronize()

    def _report(
        self, index: int, phase: str, cost: Cost, sample: Sample | None = None, warm_up: Cost | None = None
    ) -> None:
        result = PhaseResult(**dataclasses.asdict(cost))
        if sample:
            result.seconds = sample.whole(cost.seconds - cost.offload_seconds) + cost.offload_seconds
            result.wait_seconds = min(result.seconds, cost.wait_seconds / sample.share)
            result.share, result.gave_up = sample.share, sample.gave_up
        for name in MEMORY if warm_up else ():
            known = [value for each in (cost, warm_up) if (value := getattr(each, name)) is not None]
            setattr(result, name, max(known, default=None))
        self._events.send("phase", step=index, name=phase, result=result.model_dump())
