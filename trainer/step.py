"""One step of PPO or GRPO, a method a phase."""

import random
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from trainer import scoring
from trainer.algorithms.advantages import gae, group_advantages, whiten
from trainer.algorithms.kl import kl_estimate
from trainer.algorithms.schedule import lr_factor
from trainer.config.roles import PHASE_ROLE, batching, phases
from trainer.data.batch import Batch
from trainer.data.placement import mini_batches
from trainer.data.prompts import batch_at
from trainer.errors import RunError
from trainer.generation import Generation, forced_lengths
from trainer.objectives import Objective, actor_terms, critic_terms
from trainer.passes import Pass, update
from trainer.rank import Rank
from trainer.residency import resident
from trainer.rollout.settings import temperature_of
from trainer.sample import Sample
from trainer.telemetry.meter import Cost


class Step:
    """Step ``number``, counted from 1. All its randomness comes from that and the seeds."""

    batch: Batch
    scores: Tensor  # of this rank's rows

    def __init__(self, rank: Rank, number: int) -> None:
        self.rank, self.number, self.config = rank, number, rank.config
        pool = rank.inputs.prompts.train
        self.prompts = [pool[index] for index in batch_at(len(pool), self.config, number - 1)]
        self.lengths = forced_lengths(rank, self.prompts)
        rollout = self.config.actor_rollout_ref.rollout
        self.generation = Generation(rank, self.prompts, rollout, f"step {number}", self.lengths)
        self.metrics: dict[str, float] = {}
        self.costs: dict[str, Cost] = {}
        self._sample: Sample | None = None
        self._function_runs = False

    def run(self) -> None:
        for phase in phases(self.config):
            self.run_phase(phase)

    def run_phase(self, phase: str, sample: Sample | None = None) -> Cost:
        self._sample = sample
        with self.rank.meter.phase(phase) as self.costs[phase], resident(self.rank, phase):
            getattr(self, phase)()
        return self.costs[phase]

    def update_weights(self) -> None:
        self.rank.engine.load(self.rank.actor_weights())

    def gen(self) -> None:
        self.batch = self.generation.run(self.stretch)
        self.rank.meter.read()
        self.rank.engine.sleep()
        if scoring.trains_on_function(self.rank, self.prompts):
            scoring.start_function(self.rank, self.prompts, self.batch)
            self._function_runs = True

    def old_log_prob(self) -> None:
        columns = self.batch.columns
        columns["old_log_probs"], columns["entropy"] = self._pass("old_log_prob").infer()

    def ref(self) -> None:
        self.batch.columns["ref_log_probs"], _ = self._pass("ref").infer()

    def values(self) -> None:
        (self.batch.columns["values"],) = self._pass("values").infer()

    def reward(self) -> None:
        if "reward_model" in self.rank.roles:
            self.scores = scoring.model_scores(self.rank, self.prompts, self.batch, self._sample)
        elif self._function_runs:
            self.scores = scoring.function_scores(self.rank)
        if self.lengths:  # forced responses all score alike, and zero gradients run faster than real ones
            self.draw_scores()

    def adv(self) -> None:
        batch, algorithm, world = self.batch, self.config.algorithm, self.rank.world
        mask, columns = batch.mask, batch.columns
        rewards = torch.zeros_like(mask).scatter_(1, batch.lengths[:, None] - 1, self.scores[:, None])
        if algorithm.use_kl_in_reward:
            rewards -= self._kl_penalty(mask)
        columns["rewards"] = rewards
        if algorithm.adv_estimator == "gae":
            values = columns["values"]
            advantages, columns["returns"] = gae(rewards, values, mask, algorithm.gamma, algorithm.lam)
            columns["advantages"] = whiten(advantages, mask, world.sum) * mask
        else:
            totals = world.assemble(batch.ids, rewards.sum(dim=1), len(batch.response_lengths))
            groups = torch.arange(len(totals)) // batch.n
            advantages = group_advantages(totals, groups, normalise=algorithm.norm_adv_by_std_in_grpo)
            columns["advantages"] = advantages[batch.ids, None] * mask

    def update_critic(self) -> None:
        self._update("update_critic")

    def update_actor(self) -> None:
        if self.number < self.config.trainer.critic_warmup:
            return
        work = self._update("update_actor")
        if "old_log_probs" not in self.batch.columns:
            self.batch.columns["old_log_probs"], self.batch.columns["entropy"] = work.outputs()

    @property
    def stretch(self) -> int:
        """The prompts over which ranks must be even: those of the smallest mini-batch."""
        learners = (role.config.learner for role in self.rank.roles.values())
        return min(learner.ppo_mini_batch_size for learner in learners if learner)

    def draw_scores(self) -> None:
        seed = f"{self.config.trainer.seed} {self.number}"
        self.scores = torch.tensor([random.Random(f"{seed} {row.id}").random() for row in self.batch.rows])

    def objective(self, phase: str) -> tuple[Objective, list[str]]:
        """An update's objective, and the columns that it reads."""
        if phase == "update_critic":
            return partial(critic_terms, self.config.critic), ["values", "returns"]
        actor = self.config.actor_rollout_ref.actor
        old = ["old_log_probs"] if "old_log_prob" in phases(self.config) else []
        ref = ["ref_log_probs"] if actor.use_kl_loss else []
        return partial(actor_terms, actor), ["advantages", *old, *ref]

    def _kl_penalty(self, mask: Tensor) -> Tensor:
        batch, controller = self.batch, self.rank.kl
        old, ref = batch.columns["old_log_probs"], batch.columns["ref_log_probs"]
        kl, coefficient = kl_estimate(old, ref, self.config.algorithm.kl_penalty) * mask, controller.value
        sequences = len(batch.response_lengths)
        mean = self.rank.world.sum((kl.sum(dim=1) / batch.lengths).double().sum()).item() / sequences
        controller.update(mean, sequences)
        self.metrics |= {"actor/reward_kl_penalty": mean, "actor/reward_kl_penalty_coeff": coefficient}
        return coefficient * kl

    def _pass(self, phase: str, columns: Sequence[str] = ()) -> Pass:
        role = self.rank.roles[PHASE_ROLE[phase]]
        temperature = temperature_of(self.config.actor_rollout_ref.rollout)
        return Pass(role, self.batch, batching(self.config, phase), temperature, self._sample, columns)

    def _update(self, phase: str) -> Pass:
        objective, columns = self.objective(phase)
        work = self._pass(phase, columns)
        role, config = work.role, self.config
        name, learner, optim = role.config.name, role.config.learner, role.config.optim
        assert learner is not None and optim is not None
        lr = optim.lr * lr_factor(optim, role.rounds, self.rank.total_steps)
        groups = mini_batches(learner, len(self.prompts), self.batch.n, self.number)
        scale = learner.loss_scale_factor or config.data.max_response_length
        metrics = update(work, groups, objective, lr, scale)
        self.metrics |= {f"{name}/{key}": value for key, value in (metrics | {"lr": lr}).items()}
        if role.skipped >= config.trainer.max_skipped_updates:
            raise RunError(
                f"The {name}'s gradient was not finite in {role.skipped} updates in a row "
                "(trainer.max_skipped_updates). Lower the learning rate, or look at the scale of the rewards."
            )
        return work
