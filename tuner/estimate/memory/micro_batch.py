"""The fullest micro-batches that a config allows."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial

from trainer.config.roles import Batching, RoleConfig, batching
from trainer.config.schema import Config
from trainer.specs.phases import UPDATES, Phase


@dataclass(frozen=True)
class MicroBatch:
    """The sizes of one rank's micro-batch. Under Ulysses its tokens are slices of its group's sequences."""

    tokens: int
    keys: int  # more than the tokens where responses share a prompt, whose keys each one copies
    outputs: int  # tokens that predict a response token: all that the last MLP and the head see
    longest: int
    more_follow: bool  # whether the pass can have other micro-batches, whose gradients are then present
    cells: int  # of one per-token column of this rank's batch
    rows: tuple[tuple[int, int], ...]  # the length of each one's prompt and response


def fullest(config: Config, phase: str, role: RoleConfig) -> list[MicroBatch]:
    """The micro-batches with the longest rows, the most response tokens and the most keys."""
    prompt, response = config.data.max_prompt_length, config.data.max_response_length
    if phase == Phase.REWARD:
        prompt, response = config.reward.reward_model.max_length or config.max_sequence_length, 1
    batch, ranks, n = config.data.train_batch_size, config.world_size, config.actor_rollout_ref.rollout.n
    prompts = role.learner.ppo_mini_batch_size if role.learner and phase in UPDATES else batch
    held = math.ceil(prompts / ranks) * n if prompts >= 2 * ranks else math.ceil(prompts * n / ranks)
    packed = role.model.use_remove_padding
    group = n if packed and role.model.share_prompts else 1
    cells = math.ceil(batch * n / ranks) * role.ulysses * response
    limit = batching(config, phase)
    fill = partial(_fill, limit, held, group, packed, cells)
    long = fill(prompt, response, short=False)
    found = [long]
    if limit.max_tokens:
        lengths = _mostly_response(limit.max_tokens, prompt, response, held, group, packed)
        answers = fill(*lengths, short=False)
        if answers.tokens > long.tokens or (answers.outputs > long.outputs and response > 1):
            found.append(answers)
    if (short := fill(prompt, response, short=group > 1)).keys > long.keys:
        found.append(short)
    return found


def _mostly_response(
    cap: int, prompt: int, response: int, held: int, group: int, packed: bool
) -> tuple[int, int]:
    """The prompt and response lengths that fill ``cap`` tokens with as many response tokens as can be.

    Only those go through the last MLP and the head, so short prompts can need more memory than long ones.
    """
    rows = min(held, math.ceil(cap / response))
    if not packed:  # padded rows are all as long as each other, and none can be cut to fit
        response = min(response, cap // rows)
    room = (cap - rows * (response - 1)) / math.ceil(rows / group)
    return max(1, min(prompt, math.ceil(room) if packed else math.floor(room))), response


@lru_cache(maxsize=4096)
def _fill(
    limit: Batching,
    held: int,
    group: int,
    packed: bool,
    cells: int,
    prompt: int,
    response: int,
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
