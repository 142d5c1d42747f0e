"""Model FLOPs utilisation: the arithmetic that the model calls for, as a fraction of the GPU's peak."""

import re
from collections.abc import Sequence

from trainer.specs.families import Shape

#: Dense bf16 peaks in TFLOP/s. Where verl 0.9.1 lists a GPU, the figure is the same, but for the slower
#: PCIe and NVL boards, which it does not tell apart. The first entry whose words are all in the name wins.
_PEAK_TFLOPS = {
    "GB200": 2500.0,
    "B200": 2250.0,
    "GH200": 989.0,
    "H200 NVL": 835.0,
    "H200": 989.0,
    "H100 NVL": 835.0,
    "H100 PCIE": 756.0,
    "H100": 989.0,
    "H800 PCIE": 756.0,
    "H800": 989.0,
    "H20": 148.0,
    "A100": 312.0,
    "A800": 312.0,
    "L40S": 362.0,
    "L40": 181.0,
    "A40": 149.7,
    "L4": 121.0,
    "L20": 119.5,
}


def peak_flops(device_name: str) -> float | None:
    """FLOP/s, or None for an unknown GPU and for a slice of one."""
    words = set(re.findall(r"[A-Z0-9]+", device_name.upper()))
    if "MIG" in words:
        return None
    return next((tflops * 1e12 for gpu, tflops in _PEAK_TFLOPS.items() if set(gpu.split()) <= words), None)


def forward_flops(shape: Shape, sequence_lengths: Sequence[int], language_head: bool = True) -> int:
    """One forward pass: two operations for each weight and token, and causal attention."""
    per_token = shape.flops_per_token(language_head)
    return round(sum(per_token * length + shape.attention_flops(length) for length in sequence_lengths))


def mfu(
    shape: Shape,
    sequence_lengths: Sequence[int],
    seconds: float,
    device_name: str,
    world_size: int,
    passes: int = 3,
    *,
    language_head: bool = True,
) -> float | None:
    """The fraction of the peak of ``world_size`` GPUs that these sequences used, or None if it is unknown.

    An update is three passes an epoch, since a backward costs two forwards. Recomputation does not count.
    """
    peak = peak_flops(device_name)
    if peak is None or seconds <= 0:
        return None
    return passes * forward_flops(shape, sequence_lengths, language_head) / (seconds * peak * world_size)
