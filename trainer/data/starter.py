"""The starter task: small sums, which a small chat model gets right some of the time."""

import random

from trainer.config.roles import round_size
from trainer.config.schema import Config
from trainer.data.rows import SourceExample
from trainer.data.scorers import STARTER

MIN_TRAIN_ROWS = 1024
VAL_ROWS = {"cpu": 16, "cuda": 128}


def train_rows(config: Config, seed: int) -> list[SourceExample]:
    return _rows("training", max(MIN_TRAIN_ROWS, 4 * config.data.train_batch_size, round_size(config)), seed)


def val_rows(config: Config, seed: int) -> list[SourceExample]:
    return _rows("validation", VAL_ROWS[config.trainer.device], seed)


def _rows(split: str, count: int, seed: int) -> list[SourceExample]:
    source = random.Random(f"starter {split} {seed}")
    rows = []
    for index in range(count):
        a, b = source.randint(1, 9), source.randint(1, 9)  # with a zero, repeating the question would score
        messages = [{"role": "user", "content": f"What is {a} + {b}?"}]
        origin = f"the starter task's {split} set, row {index + 1}"
        extra_info = {"index": index}
        rows.append(SourceExample(messages, STARTER, str(a + b), extra_info, origin, extra_info))
    return rows
