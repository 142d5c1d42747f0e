"""From a batch to ranks, micro-batches and rows of tokens, on seeded random batches."""

import sys

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.batching.batch import Batch, Trajectory
from trainer.batching.micro_batches import MicroBatchPlanner
from trainer.batching.packing import pack
from trainer.batching.placement import mini_batches, place
from trainer.config.roles import Batching
from trainer.config.schema import Learner

CPU = torch.device("cpu")
LONGEST = 12  # prompt, and response
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def make_batch(prompts, n, seed):
    """No token occurs in two prompts or responses, and none is the padding's zero."""
    source, rows = np.random.default_rng(seed), []
    for index in range(prompts):
        first = 1 + index * (n + 1) * LONGEST
        prompt, *responses = (
            first + at * LONGEST + np.arange(length)
            for at, length in enumerate(source.integers(1, LONGEST + 1, n + 1))
        )
        rows += [Trajectory(index * n + at, prompt, response) for at, response in enumerate(responses)]
    return Batch(rows, n, np.array([len(row.response) for row in rows]))


def owners_of(batch, ranks, balance_window, together):
    prompts = np.array([len(row.prompt) for row in batch.rows[:: batch.n]])
    return place(prompts, batch.response_lengths, ranks, balance_window=balance_window, together=together)


batches = st.builds(make_batch, st.integers(1, 12), st.integers(1, 5), st.integers(0, 1000))
caps = st.builds(Batching, max_tokens=st.integers(2 * LONGEST, 8 * LONGEST))
sizes = st.builds(Batching, size=st.integers(1, 5))
#: Ulysses size, padded, shared prompts
layouts = st.sampled_from(
    [(1, True, True), (1, False, False), (1, False, True), (2, False, True), (4, False, False)]
)


@seeded
@given(batches, st.integers(1, 8), st.integers(1, 12))
def test_ranks_are_even_after_every_balance_window(batch, ranks, balance_window):
    owners = owners_of(batch, ranks, balance_window, together=False)
    tokens = np.array([len(row.prompt) + len(row.response) for row in batch.rows])
    for end in range(
        balance_window * batch.n, len(tokens) + balance_window * batch.n, balance_window * batch.n
    ):
        loads = np.bincount(owners[:end], tokens[:end], minlength=ranks)
        assert len(loads) == ranks and np.ptp(loads) <= tokens.max()


@seeded
@given(batches, st.integers(1, 4), st.integers(0, 4))
def test_responses_stay_with_their_prompt_when_there_are_prompts_enough(batch, ranks, spare):
    owners = owners_of(batch, ranks, 2 * ranks + spare, together=True)
    assert not np.ptp(owners.reshape(-1, batch.n), axis=1).any()


@seeded
@given(st.integers(1, 20), st.integers(1, 4), st.integers(1, 20), st.booleans())
def test_each_epoch_takes_every_sequence_once_and_splits_no_group(prompts, n, size, shuffle):
    found = mini_batches(Learner(ppo_mini_batch_size=size, ppo_epochs=2, shuffle=shuffle), prompts, n, 1)
    for epoch in (found[: len(found) // 2], found[len(found) // 2 :]):
        assert sorted(np.concatenate(epoch)) == list(range(prompts * n))
        assert {len(ids) for ids in epoch[:-1]} <= {size * n}
        assert all(len(set(ids // n)) * n == len(ids) for ids in epoch)


@seeded
@given(batches, st.integers(1, 6), caps | sizes, layouts)
def test_every_rank_reaches_the_largest_count_and_keeps_to_the_limit(batch, ranks, limit, layout):
    planner, (parts, padded, _) = MicroBatchPlanner(batch, limit, *layout), layout
    owners = owners_of(batch, ranks, 4, together=True)
    shares = [np.flatnonzero(owners == rank).tolist() for rank in range(ranks)]  # some may be empty
    count = max(len(planner.plan(rows)) for rows in shares)
    for rows in shares:
        plan = planner.plan(rows, count)
        assert len(plan) == count
        assert sorted(row for micro_batch in plan for unit in micro_batch for row in unit) == rows
        for micro_batch in plan:
            if limit.size:
                assert sum(map(len, micro_batch)) <= limit.size * parts
            else:
                packed = pack(batch, micro_batch, CPU, padded=padded, parts=parts)
                assert 0 < len(packed.tokens) <= limit.max_tokens


@seeded
@given(batches, caps | sizes, layouts)
def test_each_response_token_is_predicted_once_from_the_token_before_it(batch, limit, layout):
    (parts, padded, _), found = layout, []
    for micro_batch in MicroBatchPlanner(batch, limit, *layout).plan(range(len(batch.rows)), at_least=3):
        for part in range(parts):
            packed = pack(batch, micro_batch, CPU, padded=padded, part=part, parts=parts)
            inputs = packed.tokens[packed.predictors], packed.positions[packed.predictors]
            found += torch.stack((packed.cells, *inputs, packed.labels), dim=1).tolist()
    expected = [
        [row.id * batch.width + at, [row.prompt[-1], *row.response][at], len(row.prompt) + at - 1, token]
        for row in batch.rows
        for at, token in enumerate(row.response)
    ]
    filler = len(batch.rows) * batch.width
    assert sorted(each for each in found if each[0] != filler) == expected


def lines_run(prompts):
    """The work of batching, counted in lines of Python, which no busy machine changes."""
    batch, count = make_batch(prompts, 4, 0), 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        rows = np.flatnonzero(owners_of(batch, 2, prompts, together=True) == 0).tolist()
        for micro_batch in MicroBatchPlanner(batch, Batching(max_tokens=20 * LONGEST), 1, False, True).plan(
            rows
        ):
            pack(batch, micro_batch, CPU)
    finally:
        sys.settrace(before)
    return count


def test_ten_times_the_batch_is_at_most_twelve_times_the_work():
    assert lines_run(2000) <= 12 * lines_run(200)
