"""Making this process a rank."""

import os
from datetime import timedelta

import torch

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.parallel.emulation import EmulatedWorld
from trainer.parallel.world import World, start_process_group
from trainer.system.container import usable_cores


def join(config: Config, *, emulate: bool = False) -> World:
    """Choose this rank's device and threads, and meet the other ranks or emulate them."""
    for name, alone in (("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "1")):
        os.environ.setdefault(name, alone)
    started = int(os.environ["WORLD_SIZE"])
    if started != config.world_size and not emulate:
        raise InputError(
            f"trainer.nnodes × trainer.n_gpus_per_node is {config.world_size}, but {started} ranks were "
            "started. Use `tuner train`, or give torchrun the same numbers."
        )
    if config.trainer.nnodes == 1 or emulate:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    _share_cores(int(os.environ.get("LOCAL_WORLD_SIZE", started)))
    device, timeout = _device(config), timedelta(seconds=config.actor_rollout_ref.nccl_timeout)
    if emulate and config.world_size > 1:
        return EmulatedWorld(device, timeout, config.world_size)
    start_process_group(device, timeout, config.trainer.nnodes)
    return World(device, timeout)


def _share_cores(ranks: int) -> None:
    # torchrun gives a node's several ranks one thread each, which would starve an optimizer on the host.
    unasked = "1" if "TORCHELASTIC_RUN_ID" in os.environ and ranks > 1 else None
    if os.environ.get("OMP_NUM_THREADS") in (None, unasked):
        torch.set_num_threads(max(1, usable_cores() // ranks))


def _device(config: Config) -> torch.device:
    if config.trainer.device == "cpu":
        return torch.device("cpu")
    index = int(os.environ["LOCAL_RANK"])
    if index >= torch.cuda.device_count():
        raise InputError(
            f"trainer.device is cuda and this rank needs GPU {index}, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs. Use --device cpu, or --emulate for more GPUs than there are."
        )
    torch.cuda.set_device(index)
    if config.trainer.mixed_precision == "bf16" and torch.cuda.get_device_capability() < (8, 0):
        raise InputError(f"{torch.cuda.get_device_name()} has no bf16: set trainer.mixed_precision=fp32.")
    return torch.device("cuda", index)


def compute_dtype(config: Config) -> torch.dtype:
    half = config.trainer.device == "cuda" and config.trainer.mixed_precision == "bf16"
    return torch.bfloat16 if half else torch.float32
