"""Save the actor as a folder that transformers and vLLM can load.

The weights are gathered and written one file at a time. The sharded writers of torch and huggingface_hub take
a whole state dict, and torch's also builds each file in memory beside its tensors, so they need more memory.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from trainer.runtime.rank import Rank

FILE_BYTES = 2 << 30  # what rank 0 holds on the host at once


def write_pretrained(rank: Rank, weights: Iterable[tuple[str, Tensor]], folder: Path | None) -> None:
    """Save the actor's weights as they arrive. Every rank calls this; the one with a ``folder`` writes."""
    pending: dict[str, Tensor] = {}
    files: dict[str, str] = {}
    total = 0

    def flush(folder: Path) -> None:
        name = f"model-{len(set(files.values())) + 1:05}.safetensors"
        try:
            save_file(pending, folder / name, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        files.update(dict.fromkeys(pending, name))
        pending.clear()

    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    for name, tensor in weights:
        rank.meter.heartbeat()
        if folder:
            if pending and sum(each.nbytes for each in pending.values()) + tensor.nbytes > FILE_BYTES:
                flush(folder)
            pending[name] = tensor.to("cpu", copy=True)
            total += tensor.nbytes
    if folder:
        flush(folder)
        index = {"metadata": {"total_size": total}, "weight_map": files}
        index_file = folder / "model.safetensors.index.json"
        index_file.write_text(json.dumps(index, indent=1))
        for name in set(files.values()):  # safetensors makes files that only their owner can read
            shutil.copymode(index_file, folder / name)
        rank.inputs.sources["actor"].description.write(
            folder,
            dtype=str(rank.dtype).removeprefix("torch."),
            with_tokenizer=rank.inputs.prompts.tokenizer is not None,
        )
