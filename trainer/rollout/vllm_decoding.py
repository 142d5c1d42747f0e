"""The arguments that make vLLM decode fast: bursts of steps, and a CUDA graph for every batch size."""

import logging
from collections.abc import Mapping
from typing import Any

from trainer.config.keys import ENGINE_ARGUMENTS

log = logging.getLogger(__name__)

#: The versions of vLLM whose scheduler and worker ``vllm_bursts`` is tested with.
_BURST_VERSIONS = ("0.26.", "0.32.")
#: Arguments that decode bursts set themselves, or cannot work with.
_BURST_CONFLICTS = {
    *("scheduler_cls", "worker_cls", "async_scheduling"),
    *("speculative_config", "kv_transfer_config", "pipeline_parallel_size", "data_parallel_size"),
}


def burst_arguments(steps: int, version: str, others: Mapping[str, Any], model_config: Any) -> dict[str, Any]:
    """What to add to vLLM's other arguments for bursts of this many steps. Nothing, where they cannot run."""
    if steps == 1:
        return {}
    if obstacle := _obstacle(version, others, model_config):
        log.warning("vLLM decodes one token at a time, because decode bursts do not support %s.", obstacle)
        return {}
    return {
        "scheduler_cls": "trainer.rollout.vllm_bursts.BurstScheduler",
        "worker_cls": "trainer.rollout.vllm_bursts.BurstWorker",
        "async_scheduling": False,  # the steps of a burst overlap each other instead
    }


def _obstacle(version: str, arguments: Mapping[str, Any], model_config: Any) -> str | None:
    if not version.startswith(_BURST_VERSIONS):
        return f"vLLM {version}"
    if conflicts := sorted(arguments.keys() & _BURST_CONFLICTS):
        return f"{ENGINE_ARGUMENTS['vllm']}.{conflicts[0]}"
    layers = set(getattr(model_config, "layer_types", None) or ())
    if others := sorted(layers - {"full_attention", "sliding_attention"}):
        return f"{others[0]} layers"
    return None


def graph_sizes(most: int) -> list[int]:
    """The batch sizes that get a CUDA graph. vLLM's own list ends at 512, and runs larger batches without."""
    sizes = (1, 2, 4, *range(8, 256, 8), *range(256, 512, 16), *range(512, most, 64))
    return [*(size for size in sizes if size < most), most]
