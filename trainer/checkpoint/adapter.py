"""Save the actor's LoRA adapter as a folder that peft and vLLM can load."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from trainer.models.lora import peft_name
from trainer.parallel.sharding import whole_tensors
from trainer.pretrained.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from trainer.pretrained.model_config import source
from trainer.runtime.rank import Rank

BUCKET_BYTES = 32 << 20


def write_adapter(rank: Rank, folder: Path | None) -> None:
    """Gather the adapter and save it in fp32. Every rank calls this; the one with a ``folder`` writes."""
    actor, tensors = rank.roles["actor"], {}
    assert actor.adapter is not None
    actor.weights.wait()
    names = [peft_name(module, matrix) for module in actor.low_ranks for matrix in "AB"]
    gathered = whole_tensors(nn.ModuleList(actor.low_ranks.values()), rank.world, torch.float32, BUCKET_BYTES)
    for name, (_, tensor) in zip(names, gathered, strict=True):
        rank.meter.heartbeat()
        if folder:
            tensors[name] = tensor.to("cpu", copy=True)
    if not folder:
        return
    base = Path(source(actor.config.model.path))
    config = actor.adapter.peft_config(str(base.resolve() if base.is_dir() else base))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    try:
        save_file(tensors, folder / ADAPTER_WEIGHTS[0], {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    shutil.copymode(folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS[0])
