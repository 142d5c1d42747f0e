"""Host time and memory of placing, batching and packing a batch, and of its advantages. Needs no GPU."""

import time
import tracemalloc

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.speed import work
from trainer.algorithms.advantages import gae, whiten
from trainer.batching.batch import Batch, Trajectory
from trainer.batching.micro_batches import MicroBatchPlanner
from trainer.batching.packing import pack
from trainer.batching.placement import place
from trainer.config.rehearsal import Lengths
from trainer.config.roles import Batching
from trainer.config.schema import Config

RANKS, PROMPTS = 8, 1024


def host_work(lengths: Lengths) -> None:
    """Do rank 0's host work for one pass over the batch."""
    prompts, responses = np.array(lengths.prompts), np.array(lengths.responses)
    ids = np.flatnonzero(place(prompts, responses, RANKS, balance_window=256, together=True) == 0)
    rows = [
        Trajectory(int(id), np.ones(prompts[id], np.int64), np.ones(responses[id], np.int64)) for id in ids
    ]
    batch = Batch(rows, 1, responses)
    for micro_batch in MicroBatchPlanner(batch, Batching(max_tokens=24000), 1, False, True).plan(
        range(len(rows))
    ):
        pack(batch, micro_batch, torch.device("cpu"))
    mask = batch.mask
    whiten(gae(torch.rand_like(mask), torch.rand_like(mask), mask, 1.0, 0.95)[0], mask, lambda sums: sums)


def peak_bytes(lengths: Lengths) -> int:
    """The peak of Python's and NumPy's memory, plus the peak of torch's."""
    tracemalloc.start()
    host_work(lengths)
    python = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        host_work(lengths)
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    return python + int(np.cumsum([event.self_cpu_memory_usage for event in events]).max())


def main() -> None:
    repeats = work.wait_for_turn()
    torch.set_num_threads(1)
    for times in (1, 10):
        sizes = {"data.train_batch_size": PROMPTS * times, "data.max_response_length": 1024}
        lengths, seconds = Lengths.typical(Config().with_values(sizes)), []
        for _ in range(1 + repeats):
            start = time.perf_counter()
            host_work(lengths)
            seconds.append(time.perf_counter() - start)
        work.report(f"host {times}", seconds=seconds[1:], bytes=peak_bytes(lengths))


if __name__ == "__main__":
    main()
