"""Running tests/support/recording_rank.py, and comparing the gradients that it records."""

import json
from contextlib import ExitStack

import torch

from tests.support.processes import Python
from trainer.batching.placement import mini_batches

TOLERANCE = 1e-5


def run_ranks(module, jobs, out, ranks):
    """Run the module as so many ranks, on lists of configs by name. Returns the end of what they printed."""
    out.mkdir()
    dumped = {name: [config.model_dump() for config in configs] for name, configs in jobs.items()}
    (out / "jobs.json").write_text(json.dumps(dumped))
    command = ["-m", module, out / "jobs.json", out]
    shared = {"WORLD_SIZE": str(ranks), "TRAINER_STORE": str(out / "store"), "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(Python(command, out / f"{rank}.log", RANK=str(rank), **shared))
            for rank in range(ranks)
        ]
        for process in processes:
            process.wait()
    return "\n".join(process.output[-3000:] for process in processes)


def rows_of(config, learner, number):
    """Each mini-batch's rows. Shuffled ones come from a function that is told of no rank and no knob."""
    prompts, n = config.data.train_batch_size, config.actor_rollout_ref.rollout.n
    if learner.shuffle:
        return [torch.from_numpy(rows) for rows in mini_batches(learner, prompts, n, number)]
    return torch.arange(prompts * n).split(learner.ppo_mini_batch_size * n)


def assert_same(found, expected, where):
    """Tensor by tensor. One whose gradient all but cancels is held to a hundredth of the whole's size."""
    assert found.keys() == expected.keys()
    floor = torch.nn.utils.get_total_norm(expected.values()) / 100
    assert floor > 0
    for name, gradient in expected.items():
        error = (found[name] - gradient).norm() / max(gradient.norm(), floor)
        assert error < TOLERANCE, f"{where}, {name}"
