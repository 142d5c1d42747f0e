"""Measure a rank's private memory with a hundred times the rows. Exits 1 if it grows by over 0.3 GiB.

    python -m benchmarks.data_scaling [--rows 18000] [--model MODEL]

Each size is loaded twice, in new processes: once to prepare the prompts, and once from the cache, as the
other ranks do. Each then reads ten training batches. Only the model's tokenizer is used. Linux only.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.data.prompts import batch_at, load_prompts
from trainer.units import GIB

FACTOR = 100
LIMIT_GIB = 0.3
STEPS = 10
GROUP_ROWS = 18_000
POLL_SECONDS = 0.05
QUESTION = (
    "Solve the following problem step by step, and end with #### and the answer.\n\nA shop sells {} boxes "
    "of pencils in the morning and {} in the afternoon. Each box holds {} pencils. How many pencils does "
    "the shop sell on that day?"
)


def write_rows(path: Path, count: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    source = random.Random(0)

    def row(index: int) -> dict[str, object]:
        morning, afternoon, size = (source.randrange(1, 1000) for _ in range(3))
        return {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": QUESTION.format(morning, afternoon, size)}],
            "reward_model": {"style": "rule", "ground_truth": str((morning + afternoon) * size)},
            "extra_info": {"index": index},
        }

    with pq.ParquetWriter(path, pa.Table.from_pylist([row(0)]).schema) as writer:
        for start in range(0, count, GROUP_ROWS):
            writer.write_table(pa.Table.from_pylist([*map(row, range(start, count)[:GROUP_ROWS])]))


def load_and_read(config: Config) -> None:
    train = load_prompts(config, Rehearsal()).train
    for step in range(STEPS):
        for index in batch_at(len(train), config, step):
            assert train[index].tokens


def measure(config: Config) -> tuple[float, float]:
    """A new process's peak private memory in GiB, and its processor time in seconds."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        work, peak = pool.submit(load_and_read, config), 0
        while not work.done():
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)  # all that is resident and backed by no file
            time.sleep(POLL_SECONDS)
        work.result()
        return peak / GIB, sum(process.cpu_times()[:2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=18_000, help="in the smaller data set")
    parser.add_argument("--model", default=Config().actor_rollout_ref.model.path)
    arguments = parser.parse_args()
    peaks: dict[str, list[float]] = {"prepares": [], "from the cache": []}
    print("| Rows | Process | Peak private memory, GiB | Processor time, s |\n|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault(
            "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
        )
        os.environ["XDG_CACHE_HOME"] = folder  # an empty cache of prompts, beside the usual one of models
        for rows in (arguments.rows, FACTOR * arguments.rows):
            write_rows(path := Path(folder, f"{rows}.parquet"), rows)
            values = {"data.train_files": [str(path)], "actor_rollout_ref.model.path": arguments.model}
            for name, found in peaks.items():
                peak, seconds = measure(Config().with_values(values))
                found.append(peak)
                print(f"| {rows:,} | {name} | {peak:.2f} | {seconds:.0f} |", flush=True)
    growth = max(large - small for small, large in peaks.values())
    print(f"\n{FACTOR} times the rows cost at most {growth:.2f} GiB more. The limit is {LIMIT_GIB} GiB.")
    return int(growth > LIMIT_GIB)


if __name__ == "__main__":
    sys.exit(main())
