"""The fullest micro-batches that a config allows."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial

from trainer.config.roles import UPDATES, Batching, RoleConfig, batching
from trainer.config.schema import Config


@dataclass(frozen=True)
class MicroBatch:
    """On one rank. Under Ulysses a rank has as many tokens, though they are slices of its peers' rows."""

    tokens: int
    keys: int  # more than the tokens where responses share a prompt, whose keys each one copies
    outputs: int  # tokens that predict a response token: all that the last MLP and the head see
    longest: int
    more_follow: bool  # whether the pass can have other micro-batches, whose gradients are then present
    cells: int  # of one per-token column of this rank's batch
    rows: tuple[tuple[int, int], ...]  # the length of each one's prompt and response


def fullest(config: Config, phase: str, role: RoleConfig) -> list[MicroBatch]:
    """The one with the longest rows; and where prompts are shared, also the one with the most keys."""
    prompt, response = config.data.max_prompt_length, config.data.max_response_length
    if phase == "reward":
        prompt, response = config.reward.reward_model.max_length or config.max_sequence_length, 1
    batch, ranks, n = config.data.train_batch_size, config.world_size, config.actor_rollout_ref.rollout.n
    prompts = role.learner.ppo_mini_batch_size if role.learner and phase in UPDATES else batch
    held = math.ceil(prompts / ranks) * n if prompts >= 2 * ranks else math.ceil(prompts * n / ranks)
    packed = role.model.use_remove_padding
    group = n if packed and role.model.share_prompts else 1
    cells = math.ceil(batch * n / ranks) * role.ulysses * response
    fill = partial(_fill, batching(config, phase), prompt, response, held, group, packed, cells)
    long, short = fill(short=False), fill(short=group > 1)
    return [long, short] if short.keys > long.keys else [long]


@lru_cache(maxsize=4096)
def _fill(
    limit: Batching,
    prompt: int,
    response: int,
    held: int,
    group: int,
    packed: bool,
    cells: int,
    *,
    short: bool,
) -> MicroBatch:
    """Take up to ``held`` rows, each ``group`` of which shares a prompt. Packing cuts the last to fit."""
    cap = limit.max_tokens or held * (prompt + response)
    rows: list[tuple[int, int]] = []
    tokens = keys = outputs = 0
    while len(rows) < min(held, limit.size or held) and tokens < cap:
        if rows and not packed and cap - tokens < prompt + response - 1:
            break
        joins = len(rows) % group > 0
        new_prompt = 0 if joins else min(prompt, cap - tokens)
        predicted = min(response, cap - tokens - new_prompt + 1)
        if short:  # each row copies its prompt's keys, so the most are in as many short rows as fit
            prompts_to_come = math.ceil(held / group) - math.ceil(len(rows) / group)
            spare = (cap - tokens - prompts_to_come * prompt) / (held - len(rows))
            predicted = min(predicted, 1 + max(1, math.ceil(spare)))
        tokens += new_prompt + predicted - 1
        # A shared prompt is a segment of its own, and again the start of each response's keys.
        keys += new_prompt + predicted - 1 + (prompt if group > 1 else 0)
        outputs += predicted
        rows.append((prompt if joins else new_prompt, predicted))
    more_follow = len(rows) < held or tokens >= cap
    longest = max(map(sum, rows)) if short else prompt + response
    return MicroBatch(tokens, keys, outputs, longest, more_follow, cells, tuple(rows))
