"""Settings that exist only for measuring. They are never part of a job."""

import math
import random
from typing import Self

from pydantic import PositiveFloat, PositiveInt

from trainer.config.roles import round_size
from trainer.config.schema import Config
from trainer.config.section import Section

#: The variable in which a launcher hands a ``Rehearsal``'s JSON file to ``python -m trainer``.
REHEARSAL_VARIABLE = "TRAINER_REHEARSAL"
#: The fraction of groups that dynamic sampling is taken to keep, where no real rollout says.
ASSUMED_KEPT_GROUPS = 0.5


class LogNormal(Section):
    """A distribution of lengths."""

    median: PositiveFloat
    sigma: float = 0.6

    def draw(self, count: int, cap: int, seed: str) -> tuple[int, ...]:
        source = random.Random(seed)
        drawn = (source.lognormvariate(math.log(self.median), self.sigma) for _ in range(count))
        return tuple(min(cap, max(1, round(length))) for length in drawn)


class Lengths(Section):
    """The token counts of one whole batch: one for each prompt, and ``rollout.n`` responses to each."""

    prompts: tuple[PositiveInt, ...]
    responses: tuple[PositiveInt, ...]
    #: The rounds of generation in a step under dynamic sampling. They take these lengths over and over.
    rounds: PositiveInt = 1

    @classmethod
    def maximum(cls, config: Config) -> Self:
        data, n = config.data, config.actor_rollout_ref.rollout.n
        return cls(
            prompts=(data.max_prompt_length,) * data.train_batch_size,
            responses=(data.max_response_length,) * (data.train_batch_size * n),
        )

    @classmethod
    def typical(
        cls, config: Config, prompts: tuple[int, ...] | None = None, responses: LogNormal | None = None
    ) -> Self:
        """Seeded log-normal lengths, with medians 200 of 512 and 350 of 1,024, scaled to the job's limits."""
        data, seed = config.data, config.trainer.seed
        count = data.train_batch_size
        if prompts is None:
            spread = LogNormal(median=data.max_prompt_length * 200 / 512)
            prompts = spread.draw(count, data.max_prompt_length, f"prompts {seed}")
        spread = responses or LogNormal(median=data.max_response_length * 350 / 1024)
        count *= config.actor_rollout_ref.rollout.n
        return cls(
            prompts=prompts,
            responses=spread.draw(count, data.max_response_length, f"responses {seed}"),
            rounds=_typical_rounds(config),
        )

    def rounds_in(self, config: Config) -> int:
        """The rounds of a step of this job, which are never too few to fill its batch."""
        fewest = math.ceil(config.data.train_batch_size / round_size(config))
        return max(self.rounds, fewest) if config.algorithm.filter_groups.enable else 1

    @property
    def tokens(self) -> int:
        """Prompt plus response tokens, as throughput counts them."""
        return sum(self.prompts) * (len(self.responses) // len(self.prompts)) + sum(self.responses)


def _typical_rounds(config: Config) -> int:
    groups = config.algorithm.filter_groups
    if not groups.enable:
        return 1
    rounds = math.ceil(config.data.train_batch_size / (ASSUMED_KEPT_GROUPS * round_size(config)))
    return min(rounds, groups.max_num_gen_batches) if groups.max_num_gen_batches > 0 else rounds


class Rehearsal(Section):
    """What stands in for the real weights, ranks, GPU and lengths while a job is measured."""

    random_weights: bool = False
    emulate: bool = False  # be rank 0 of the job's ranks, alone
    gpu_memory_gib: PositiveFloat | None = None  # the target GPU; on CPU, a cap on a rank's resident size
    lengths: Lengths | None = None

    @property
    def active(self) -> bool:
        return self != Rehearsal()

    @property
    def trains_for_real(self) -> bool:
        """Whether the trained model is worth keeping. A memory limit alone does not change what is learnt."""
        return not (self.random_weights or self.emulate or self.lengths)
