"""One step of training: generate, score, estimate advantages, and update the models."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from trainer.algorithms.advantages import EstimatorInputs
from trainer.algorithms.correction import correction_columns, rollout_log_ratio
from trainer.algorithms.kl import kl_estimate
from trainer.algorithms.lookup import function_of
from trainer.algorithms.objectives import Objective, actor_terms, critic_terms, old_log_probs
from trainer.algorithms.schedule import lr_factor
from trainer.batching.batch import Batch
from trainer.batching.micro_batches import WholePass
from trainer.batching.placement import mini_batches
from trainer.config.roles import (
    batching,
    estimator_spec,
    input_columns,
    may_skip_responses,
    output_columns,
    phases,
    previews_mini_batches,
    reward_keys,
    roles,
    round_size,
)
from trainer.data.prompts import StepPrompts
from trainer.errors import RunError
from trainer.rewards.scoring import Extras, Scorer, Scores, mean_by_name
from trainer.rollout.generation import BatchRequest, Rollouts
from trainer.rollout.settings import temperature_of
from trainer.runtime.dynamic_sampling import DynamicSampler, extra_values
from trainer.runtime.passes import Pass
from trainer.runtime.rank import Rank
from trainer.runtime.residency import resident
from trainer.runtime.updates import preview_columns, update
from trainer.specs.phases import PHASE_ROLE, Phase
from trainer.telemetry.meter import Cost


class Step:
    """Step ``number`` of a run, counted from 1. All its randomness comes from that number and the seeds.

    Each phase is the method of the same name. Phases hand their results on as columns of ``batch``.
    """

    batch: Batch
    scores: Tensor  # of this rank's rows
    extras: Extras
    greedy: Batch | None = None  # a greedy response to each prompt, if the estimator needs one
    greedy_scores: Tensor | None = None  # for each response of the whole batch
    rounds = 1  # of generation
    #: Whether the actor's update leaves out responses that cannot change its gradient.
    skips_responses = True

    def __init__(
        self, rank: Rank, number: int, source: StepPrompts, rollouts: Rollouts, scorer: Scorer
    ) -> None:
        self.rank, self.number, self.config = rank, number, rank.config
        self.source, self.rollouts, self.scorer = source, rollouts, scorer
        self.prompts = source.first_batch()
        # Ranks must have even work in every mini-batch, so they are balanced within the smallest.
        window = min(role.learner.ppo_mini_batch_size for role in roles(self.config).values() if role.learner)
        self.request = BatchRequest(
            self.prompts, self.config.actor_rollout_ref.rollout, f"step {number}", window
        )
        self.skipped: list[int] = []  # the ids of the responses that the actor's update left out
        self.metrics: dict[str, float] = {}
        self.costs: dict[str, Cost] = {}
        self._micro_batches = WholePass()
        self._early_scores: Scores | None = None  # dynamic sampling scores as it generates

    @property
    def untrained_prompts(self) -> int:
        """How many prompts the step drew beyond those of its batch."""
        return self.rounds * round_size(self.config) - len(self.prompts)

    @property
    def greedy_request(self) -> BatchRequest | None:
        if "greedy_rollout" not in estimator_spec(self.config).needs:
            return None
        sampling = self.request.sampling.model_copy(update={"do_sample": False, "n": 1})
        return replace(
            self.request, prompts=self.prompts, sampling=sampling, balance_window=len(self.prompts)
        )

    def run(self) -> None:
        for phase in phases(self.config):
            self.run_phase(phase)

    def run_phase(self, phase: str, micro_batches: WholePass | None = None) -> Cost:
        """Run one phase with its model on the GPU, and return its time and memory."""
        self._micro_batches, meter = micro_batches or WholePass(), self.rank.meter
        with meter.phase(phase) as self.costs[phase], resident(phase, self.config, self.rank.roles, meter):
            getattr(self, phase)()
        return self.costs[phase]

    def update_weights(self) -> None:
        self.rank.engine.load(self.rank.actor_weights())

    def gen(self) -> None:
        self.rank.engine.recorder.restart()
        if self.config.algorithm.filter_groups.enable:
            filled = DynamicSampler(self.request, self.rollouts, self.scorer).fill(self.source)
            self.prompts, self.batch, self._early_scores, self.rounds, metrics = filled
            self.metrics |= metrics
        else:
            self.batch = self.rollouts.generate(self.request)
        if request := self.greedy_request:
            self.greedy = self.rollouts.generate(request)
        self.costs[Phase.GEN].engine = self.rank.engine.recorder.take()
        self.rank.meter.read()
        self.rank.engine.sleep()
        if self._early_scores is None:
            self.scorer.start(self.prompts, self.batch)

    def old_log_prob(self) -> None:
        names = output_columns(self.config, Phase.OLD_LOG_PROB)
        outputs = self._pass(Phase.OLD_LOG_PROB, self.batch).infer(sum_pi_squared="sum_pi_squared" in names)
        self.batch.columns.update(zip(names, outputs, strict=True))

    def ref(self) -> None:
        self.batch.columns["ref_log_probs"], _ = self._pass(Phase.REF, self.batch).infer()

    def values(self) -> None:
        (self.batch.columns["values"],) = self._pass(Phase.VALUES, self.batch).infer()

    def reward(self) -> None:
        scores = self._early_scores or self._finish_scoring(self.batch)
        self.scores, self.extras = scores.values, scores.extras
        means = mean_by_name(self.extras.values())
        self.metrics |= {f"reward_extra/{name}/mean": mean for name, mean in means.items()}
        if self.greedy:
            self.scorer.start(self.prompts, self.greedy)
            own = self._finish_scoring(self.greedy).values
            by_prompt = self.rank.world.assemble(self.greedy.ids, own, len(self.prompts))
            self.greedy_scores = by_prompt.double().repeat_interleave(self.batch.n)
            self.metrics["critic/greedy_score/mean"] = by_prompt.mean().item()

    def adv(self) -> None:
        """Put each score on its response's last token, take the KL penalty off, and estimate advantages."""
        batch, algorithm, world = self.batch, self.config.algorithm, self.rank.world
        columns, mask, count = batch.columns, batch.mask, len(batch.response_lengths)
        columns["rewards"] = torch.zeros_like(mask).scatter_(
            1, batch.lengths[:, None] - 1, self.scores[:, None]
        )
        if algorithm.use_kl_in_reward:
            columns["rewards"] -= self._kl_penalty(mask)
        if (correction := algorithm.rollout_correction).enabled and not correction.bypass_mode:
            log_ratio = rollout_log_ratio(columns["old_log_probs"], columns["rollout_log_probs"])
            columns.update(correction_columns(correction, log_ratio, mask, world.sum))
        inputs = EstimatorInputs(
            algorithm,
            columns,
            columns.get("response_mask", mask),
            torch.from_numpy(batch.ids),
            torch.arange(count) // batch.n,
            sum_over_ranks=world.sum,
            gather=lambda own: world.assemble(batch.ids, own, count),
            greedy_scores=self.greedy_scores,
            reward_values={name: self.reward_values(name) for name in reward_keys(self.config)},
        )
        estimated = function_of(estimator_spec(self.config))(inputs)
        columns.update({name: column.to(mask.dtype) * inputs.mask for name, column in estimated.items()})

    def update_critic(self) -> None:
        self._update(Phase.UPDATE_CRITIC, self._pass(Phase.UPDATE_CRITIC, self.batch))

    def update_actor(self) -> None:
        if self.number < self.config.trainer.critic_warmup:
            return
        work, columns = self._pass(Phase.UPDATE_ACTOR, self.batch), self.batch.columns
        if self.skips_responses and may_skip_responses(self.config):
            self._choose_skipped()
        if self.skipped and "old_log_probs" not in columns:
            work.infer(self.skipped)  # the metrics cover every response
        self._update(Phase.UPDATE_ACTOR, work)
        if "old_log_probs" not in columns:
            columns["old_log_probs"], columns["entropy"] = work.outputs()

    def objective(self, phase: str) -> Objective:
        """What an update phase minimises."""
        if phase == Phase.UPDATE_CRITIC:
            return partial(critic_terms, self.config.critic)
        return partial(actor_terms, self.config)

    def reward_values(self, name: str) -> Tensor:
        """A value of the reward function's that the estimator reads, for each response of the batch."""
        key = str(estimator_spec(self.config).reward_keys)
        return torch.tensor(
            extra_values(self.extras, name, key, self.prompts, self.batch.n), dtype=torch.float64
        )

    def _finish_scoring(self, batch: Batch) -> Scores:
        return self.scorer.finish(self.prompts, batch, lambda rows: self._pass(Phase.REWARD, rows).infer()[0])

    def _choose_skipped(self) -> None:
        """Skip the responses whose advantages are all zero."""
        batch, lengths = self.batch, self.batch.response_lengths
        idle = (batch.columns["advantages"] == 0).all(dim=1).long()
        self.skipped = self.rank.world.assemble(batch.ids, idle, len(lengths)).nonzero().flatten().tolist()
        self.metrics["actor/skipped_response_fraction"] = len(self.skipped) / len(lengths)
        self.metrics["actor/skipped_token_fraction"] = float(lengths[self.skipped].sum() / lengths.sum())

    def _kl_penalty(self, mask: Tensor) -> Tensor:
        """The KL to the reference model that each token's reward loses. It also steers the coefficient."""
        batch, controller, ref = self.batch, self.rank.kl, self.batch.columns["ref_log_probs"]
        old = old_log_probs(self.config, ref, batch.columns)
        kl, coefficient = kl_estimate(old, ref, self.config.algorithm.kl_penalty) * mask, controller.value
        sequences = len(batch.response_lengths)
        mean = self.rank.world.sum((kl.sum(dim=1) / batch.lengths).double().sum()).item() / sequences
        controller.update(mean, sequences)
        self.metrics |= {"actor/reward_kl_penalty": mean, "actor/reward_kl_penalty_coeff": coefficient}
        return coefficient * kl

    def _pass(self, phase: str, batch: Batch) -> Pass:
        role = self.rank.roles[PHASE_ROLE[phase]]
        temperature = temperature_of(self.config.actor_rollout_ref.rollout)
        columns = input_columns(self.config, phase)
        return Pass(role, batch, batching(self.config, phase), temperature, self._micro_batches, columns)

    def _update(self, phase: str, work: Pass) -> None:
        """Run the optimizer steps of the actor or the critic, and record their metrics."""
        role, config = work.role, self.config
        name, learner, optim = role.config.name, role.config.learner, role.config.optim
        assert learner is not None and optim is not None
        lr = optim.lr * lr_factor(optim, role.rounds, self.rank.total_steps)
        groups = mini_batches(learner, len(self.prompts), self.batch.n, self.number)
        scale = learner.loss_scale_factor or config.data.max_response_length
        skipped, preview = self.skipped if name == "actor" else [], None
        if name == "actor" and previews_mini_batches(config):
            preview = partial(preview_columns, config, self.batch, self.rank.world, self.number)
        metrics = update(work, groups, self.objective(phase), lr, scale, skipped=skipped, preview=preview)
        self.metrics |= {f"{name}/{key}": value for key, value in (metrics | {"lr": lr}).items()}
        if role.skipped >= config.trainer.max_skipped_updates:
            raise RunError(
                f"The {name}'s gradient was not finite in {role.skipped} updates in a row "
                "(trainer.max_skipped_updates). Lower the learning rate, or look at the scale of the rewards."
            )
