"""An update's micro-batch loop neither waits for the GPU, nor compiles kernels for each token count."""

import json
import sys
import warnings
from collections import Counter
from pathlib import Path

import pytest

from tests.support.models import make_model, make_parquet
from tests.support.processes import Python
from trainer.runtime.sources import step_sources

pytestmark = pytest.mark.gpu


def steps(events):
    import torch

    from tests.gpu.test_same_gradient_in_bf16 import config_of
    from trainer.config.rehearsal import Rehearsal
    from trainer.runtime.inputs import Inputs
    from trainer.runtime.passes import Pass
    from trainer.runtime.rank import Rank
    from trainer.runtime.startup import join
    from trainer.step import Step

    folder, accumulate, counts, waits = Path(sys.argv[1]), Pass.accumulate, set(), set()

    def watched(work, plan, *arguments):
        counts.update(map(work.planner.tokens, plan))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            sums = accumulate(work, plan, *arguments)
            torch.cuda.set_sync_debug_mode("default")
        waits.update(f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message))
        return sums

    config, rehearsal = config_of(folder, "cheap recompute"), Rehearsal(random_weights=True)
    rank = Rank(config, rehearsal, Inputs.open(config, rehearsal), join(config), events)
    Step(rank, 1, *step_sources(rank, 1)).run()
    Pass.accumulate = watched
    for number in range(2, 8):
        Step(rank, number, *step_sources(rank, number)).run()
    (folder / "seen.json").write_text(json.dumps({"counts": len(counts), "waits": sorted(waits)}))
    return 0


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    from tests.gpu.test_same_gradient_in_bf16 import SIZES

    folder = tmp_path_factory.mktemp("loop")
    make_model(folder / "qwen2", **SIZES)
    make_parquet(folder / "train.parquet", 12)
    (folder / "reward.py").write_text("def compute_score(**_):\n    return 0\n")
    command = ["-m", "tests.gpu.test_micro_batch_loop", folder]
    with Python(command, folder / "log", TRITON_CACHE_DIR=str(folder / "triton")) as rank:
        assert rank.wait() == 0, rank.output[-4000:]
    kernels = Counter(file.stem for file in (folder / "triton").rglob("*.cubin"))
    return json.loads((folder / "seen.json").read_text()) | {"kernels": kernels}


def test_nothing_waits_for_the_gpu(seen):
    assert seen["waits"] == []


def test_token_counts_share_their_kernels(seen):
    """Triton keeps a variant for size 1, for multiples of 16 and for the rest; rotary has two directions."""
    print(seen)
    assert seen["counts"] >= 10
    assert 1 <= max(seen["kernels"].values()) <= 6


if __name__ == "__main__":
    from trainer.runtime.process import run_rank

    run_rank(steps)
