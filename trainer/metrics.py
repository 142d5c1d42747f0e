"""A finished step's figures over all ranks, under verl's names."""

from collections.abc import Mapping

import torch

from trainer.algorithms.correction_metrics import PolicyGap
from trainer.algorithms.summaries import summarise
from trainer.config.roles import reward_keys
from trainer.specs.phases import PHASE_ROLE, UPDATES, Phase
from trainer.step import Step
from trainer.telemetry.flops import mfu
from trainer.units import GIB


def step_metrics(step: Step, seconds: float) -> dict[str, float]:
    """Compute the metrics of a finished step over all ranks. Every rank must call it."""
    metrics = {"training/global_step": step.number, "training/epoch": step.source.epoch} | step.metrics
    metrics |= _batch(step) | _reward_values(step) | _rollout_correction(step)
    metrics |= _lengths(step) | _speed(step, seconds) | _memory(step)
    return metrics | _communication(step) | _engine(step)


def _batch(step: Step) -> dict[str, float]:
    """Means and extremes of the batch's scores, advantages and values, and of the engine's log-prob gap."""
    columns, inside = step.batch.columns, step.batch.mask.bool()
    kept = columns["response_mask"].bool() if "response_mask" in columns else inside
    series = {"critic/score": step.scores, "critic/rewards": columns["rewards"].sum(dim=1)}
    series |= {
        f"critic/{name}": columns[name][kept]
        for name in ("advantages", "returns", "values")
        if name in columns
    }
    if "old_log_probs" in columns:
        known = inside & ~columns["rollout_log_probs"].isnan()
        trained, sampled = columns["old_log_probs"][known], columns["rollout_log_probs"][known]
        series |= {
            "entropy": columns["entropy"][inside],
            "training/rollout_probs_diff": (trained.exp() - sampled.exp()).abs(),
            "training/rollout_log_probs_diff": (trained - sampled).abs(),
        }
    metrics: dict[str, float] = {}
    for name, found in summarise(series, step.rank.world.sum, step.rank.world.max).items():
        if name == "entropy":
            metrics["actor/entropy"] = found.mean
        elif name.startswith("critic/"):
            metrics |= {f"{name}/mean": found.mean, f"{name}/max": found.max, f"{name}/min": found.min}
        else:
            metrics |= {f"{name}_mean": found.mean, f"{name}_max": found.max}
    return metrics


def _reward_values(step: Step) -> dict[str, float]:
    """The spread of each of the reward function's values that the estimator reads."""
    metrics: dict[str, float] = {}
    for name in reward_keys(step.config):
        values = step.reward_values(name).numpy()
        figures = {"mean": values.mean(), "std": values.std(), "max": values.max(), "min": values.min()}
        prefix = f"{step.config.algorithm.adv_estimator}/{name}"
        metrics |= {f"{prefix}/{kind}": float(figure) for kind, figure in figures.items()}
    return metrics


def _rollout_correction(step: Step) -> dict[str, float]:
    """The gap to the engine's policy, over the responses whose log-probs it gave."""
    columns, world = step.batch.columns, step.rank.world
    if "old_log_probs" not in columns:
        return {}
    known = ~columns["rollout_log_probs"].isnan().any(dim=1)
    padded = (columns["old_log_probs"], columns["rollout_log_probs"], step.batch.mask)
    log_probs, sampled, mask = (column[known] for column in padded)
    found = PolicyGap(log_probs, sampled, mask, world.sum, world.max).metrics(
        step.config.algorithm.rollout_correction
    )
    return {f"rollout_corr/{name}": value for name, value in found.items()}


def _lengths(step: Step) -> dict[str, float]:
    prompts, responses = step.rollouts.prompt_lengths(step.prompts), step.batch.response_lengths
    return {
        "prompt_length/mean": float(prompts.mean()),
        "prompt_length/max": int(prompts.max()),
        "response_length/mean": float(responses.mean()),
        "response_length/max": int(responses.max()),
        "response_length/clip_ratio": float((responses >= step.config.data.max_response_length).mean()),
    }


def _speed(step: Step, seconds: float) -> dict[str, float]:
    """The time of each phase, the throughput and, on GPUs, their utilisation."""
    rank = step.rank
    lengths = (
        step.rollouts.prompt_lengths(step.prompts).repeat(step.batch.n) + step.batch.response_lengths
    ).tolist()
    metrics = {f"timing_s/{phase}": cost.seconds - cost.offload_seconds for phase, cost in step.costs.items()}
    metrics |= {
        "timing_s/offload": sum(cost.offload_seconds for cost in step.costs.values()),
        "timing_s/step": seconds,
        "perf/time_per_step": seconds,
        "perf/total_num_tokens": sum(lengths),
        "perf/throughput": sum(lengths) / seconds / rank.world.size,
    }
    if rank.meter.gpu is None:
        return metrics
    if (utilization := rank.meter.sampler.take_utilization()) is not None:
        metrics["perf/gpu_utilization"] = utilization
    return metrics | _mfu(step, lengths, rank.meter.gpu.name)


def _mfu(step: Step, lengths: list[int], gpu: str) -> dict[str, float]:
    metrics, ranks, skipped = {}, step.rank.world.size, set(step.skipped)
    for phase in UPDATES:
        name = PHASE_ROLE[phase]
        if f"{name}/lr" in step.metrics and (learner := step.rank.roles[name].config.learner):
            shape, seconds = step.rank.roles[name].source.shape, step.costs[phase].seconds
            # Frozen matrices get no gradient, which saves one of the backward pass's two products.
            passes = (2 if step.rank.roles[name].adapter else 3) * learner.ppo_epochs
            ran = [length for id, length in enumerate(lengths) if name != "actor" or id not in skipped]
            fraction = mfu(shape, ran, seconds, gpu, ranks, passes, language_head=name == "actor")
            if fraction is not None:
                metrics[f"perf/mfu/{name}"] = fraction
    return metrics


def _memory(step: Step) -> dict[str, float]:
    """The memory of the rank that used the most."""
    costs = step.costs.values()
    figures: dict[str, float | None] = {
        "perf/max_memory_allocated_gb": max(cost.allocated_gib or 0 for cost in costs) or None,
        "perf/max_memory_reserved_gb": max(cost.reserved_gib or 0 for cost in costs) or None,
        "perf/cpu_memory_used_gb": max(cost.host_gib for cost in costs),
        "perf/allocator_retries": sum(cost.retries for cost in costs),
    }
    for phase, cost in step.costs.items():
        figures |= {f"memory_gib/peak/{phase}": cost.peak_gib, f"memory_gib/need/{phase}": cost.need_gib}
    return _largest(step, figures)


def _communication(step: Step) -> dict[str, float]:
    """The mean rank's collectives in each phase that has any. Under emulation they are only counted."""
    world, metrics = step.rank.world, {}
    own = [
        (sum(each.sent_bytes for each in sent.traffic), sent.seconds or 0, sent.hidden_seconds or 0, seconds)
        for sent, seconds in ((cost.communication, cost.seconds) for cost in step.costs.values())
    ]
    means = world.sum(torch.tensor(own, dtype=torch.float64)) / world.size
    for phase, (sent_bytes, running, hidden, seconds) in zip(step.costs, means.tolist(), strict=True):
        if sent_bytes:
            metrics[f"communication/sent_gib/{phase}"] = sent_bytes / GIB
        if running:
            metrics[f"communication/share/{phase}"] = running / seconds
            metrics[f"communication/hidden/{phase}"] = hidden / running
    return metrics


def _engine(step: Step) -> dict[str, float]:
    """The preemptions of all engines, and the KV cache of the fullest."""
    if Phase.GEN not in step.costs or (activity := step.costs[Phase.GEN].engine) is None:
        return {}
    preemptions = step.rank.world.sum(torch.tensor(activity.preemptions)).item() // step.rank.engine.ranks
    figures = {
        "rollout/kv_cache_tokens": activity.cache_tokens,
        "rollout/kv_cache_peak_tokens": activity.peak_cached_tokens,
        "rollout/kv_cache_peak_use": activity.peak_cache_use,
    }
    return {"rollout/preemptions": preemptions} | _largest(step, figures)


def _largest(step: Step, figures: Mapping[str, float | None]) -> dict[str, float]:
    """Each figure's maximum over the ranks. One that no rank knows is left out."""
    known = torch.tensor([-1 if value is None else value for value in figures.values()], dtype=torch.float64)
    tops = step.rank.world.max(known).tolist()
    return {name: top for name, top in zip(figures, tops, strict=True) if top >= 0}
