"""This trainer's actor update and log-prob pass, for the model that the argument names."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

from trainer.runtime.process import prepare_process

prepare_process()

import numpy as np  # noqa: E402
import torch  # noqa: E402

from benchmarks.speed import work  # noqa: E402
from trainer.config.load import load_job  # noqa: E402
from trainer.config.rehearsal import Lengths, Rehearsal  # noqa: E402
from trainer.config.schema import Config  # noqa: E402
from trainer.runtime.inputs import Inputs  # noqa: E402
from trainer.runtime.rank import Rank  # noqa: E402
from trainer.runtime.sources import step_sources  # noqa: E402
from trainer.runtime.startup import join  # noqa: E402
from trainer.step import Step  # noqa: E402
from trainer.telemetry.events import Events  # noqa: E402
from trainer.telemetry.flops import forward_flops  # noqa: E402
from tuner.trials.measure import made_up_batch  # noqa: E402

A = "actor_rollout_ref."
JOBS = Path(__file__).parents[1] / "jobs"


def setting(tokens: int, fraction: float | None) -> dict[str, Any]:
    """A token limit, and the fraction of layers that are recomputed whole, or None for no recomputing."""
    return {
        A + "actor.ppo_max_token_len_per_gpu": tokens,
        A + "rollout.log_prob_max_token_len_per_gpu": tokens,
        A + "model.enable_gradient_checkpointing": fraction is not None,
        A + "model.gradient_checkpointing_share": fraction or 0.0,
    }


EXAMPLE = setting(24000, 1.0)
OFFLOADED = EXAMPLE | {A + "model.enable_activation_offload": True}
FAST = {
    "qwen2-7b": {
        "12,288 tokens, no recompute": setting(12288, None),
        "16,384 tokens, cheap recompute": setting(16384, 0.0),
    },
    "qwen2.5-1.5b": {
        "16,384 tokens, no recompute": setting(16384, None),
        "24,576 tokens, cheap recompute": setting(24576, 0.0),
    },
}


def prepared(rank: Rank, config: Config, lengths: Lengths) -> Step:
    """A step whose responses, advantages and earlier log-probs are random."""
    rank.configure(config)
    rank.rehearsal = rank.rehearsal.model_copy(update={"lengths": lengths})
    torch.cuda.empty_cache()
    step = Step(rank, 1, *step_sources(rank, 1))
    step.batch = made_up_batch(step)
    step.batch.columns["advantages"] = torch.randn_like(step.batch.mask)
    return step


def update(step: Step) -> None:
    step.batch.columns.pop("old_log_probs", None)
    step.update_actor()


def matmul_rate(step: Step, repeats: int) -> float:
    """FLOP/s on the MLP's own matrices, sustained for about a second, as the update's power draw is."""
    shape = step.rank.roles["actor"].source.shape
    x = torch.randn(12288, shape.hidden, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(shape.intermediate, shape.hidden, device="cuda", dtype=torch.bfloat16) * 0.02
    flops = 4 * len(x) * weight.numel()
    rounds = int(5e14 / flops)

    def multiply() -> None:
        for _ in range(rounds):
            x @ weight.T @ weight

    return flops * rounds / float(np.median(work.timed(multiply, repeats)["seconds"]))


def profile(step: Step) -> list[tuple[str, float]]:
    """The seconds of each kernel in one update, the longest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        update(step)
    kernels = [(event.key, event.self_device_time_total / 1e6) for event in profiler.key_averages()]
    return sorted((kernel for kernel in kernels if kernel[1]), key=lambda kernel: -kernel[1])


def shared_prompts(rank: Rank, repeats: int) -> None:
    """One mini-batch of grpo-7b, at that job's own settings."""
    job = load_job(
        JOBS / "grpo-7b.yaml", ["data.train_batch_size=32", "actor.use_kl_loss=False", "rollout.name=hf"]
    )
    for shared in (True, False):
        config = job.config.with_values({A + "model.share_prompts": shared})
        lengths = Lengths.typical(config)
        step = prepared(rank, config, lengths)
        held = sum(len(row.prompt) + len(row.response) for row in step.batch.rows)
        work.report(f"shared prompts {shared}", tokens=held, **work.timed(partial(update, step), repeats))


def main(model: str) -> None:
    repeats, ranks = work.wait_for_turn(), work.MODELS[model]
    count = work.SEQUENCES * ranks
    overrides = [f"data.train_batch_size={count}", f"actor.ppo_mini_batch_size={count}", "rollout.name=hf"]
    overrides += ["algorithm.adv_estimator=grpo", "algorithm.use_kl_in_reward=False", "rollout.n=1"]
    base = load_job(None, overrides, model=model, gpus=ranks, device="cuda").config
    rehearsal = Rehearsal(random_weights=True, emulate=True)
    rank = Rank(base, rehearsal, Inputs.open(base, rehearsal), join(base, emulate=True), Events())
    lengths = Lengths(prompts=(work.PROMPT,) * count, responses=(work.RESPONSE,) * count)
    work.report_versions(f"{model} tuner", "liger-kernel", "torch", "transformers")

    for name, values in {
        "example": EXAMPLE,
        "example, activations offloaded": OFFLOADED,
        **FAST[model],
    }.items():
        step = prepared(rank, base.with_values(values), lengths)
        if name == "example":
            work.report(f"{model} tuner log-prob", **work.timed(step.old_log_prob, repeats))
        work.report(f"{model} tuner update {name}", **work.timed(partial(update, step), repeats))
    flops = 3 * forward_flops(
        rank.roles["actor"].source.shape, [work.PROMPT + work.RESPONSE] * work.SEQUENCES
    )
    work.report(f"{model} kernels", setting=name, kernels=profile(step))
    torch.cuda.empty_cache()
    work.report(f"{model} matmul", rate=matmul_rate(step, 2), update_flops=flops)
    if model == "qwen2-7b":
        shared_prompts(rank, repeats)


if __name__ == "__main__":
    main(sys.argv[1])
