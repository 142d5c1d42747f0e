"""How fast a GPU computes and moves bytes, as its maker publishes it."""

import re
from dataclasses import dataclass

from pydantic import BaseModel, PositiveFloat

from trainer.telemetry.flops import peak_flops

GB = 1e9
#: GB/s per GPU in each direction: NVLink 4, 16 lanes of PCIe 4, and InfiniBand NDR at 400 Gb/s.
LINK_SPEEDS = {"nvlink": 450.0, "pcie": 32.0, "infiniband": 50.0}
ASSUMED_GPU = "H100"

#: Orders of magnitude in seconds, for what no data sheet states. A study's trials replace them.
PYTHON_CALL = 1e-5  # one operation of PyTorch, on the host
KERNEL = 1e-6  # the gap between two kernels on the device
COLLECTIVE = 1e-5  # the latency of one collective

#: GB/s of the GPU's memory, then in each direction to the host and to a GPU of the same node.
#: The first entry whose words are all in the name wins.
_BANDWIDTHS = {
    "GB200": (8000, 225, 900),
    "B200": (8000, 64, 900),
    "GH200": (4000, 450, 450),
    "H200 NVL": (4800, 64, 64),
    "H200": (4800, 64, 450),
    "H100 NVL": (3900, 64, 64),
    "H100 PCIE": (2000, 64, 64),
    "H100": (3350, 64, 450),
    "H800 PCIE": (2000, 64, 64),
    "H800": (3350, 64, 200),
    "H20": (4000, 64, 450),
    "A100 PCIE": (1935, 32, 32),
    "A100 40GB": (1555, 32, 300),
    "A100": (2039, 32, 300),
    "A800": (2039, 32, 200),
    "L40S": (864, 32, 32),
    "L40": (864, 32, 32),
    "A40": (696, 32, 32),
    "L4": (300, 32, 32),
    "L20": (864, 32, 32),
}
LISTED_GPUS = tuple(_BANDWIDTHS)


class Links(BaseModel, frozen=True):
    """The speed of the links between GPUs, in GB/s per GPU in each direction."""

    node: PositiveFloat | None = None  # within a node; None for the GPU's own
    network: PositiveFloat = LINK_SPEEDS["infiniband"]  # between nodes


@dataclass(frozen=True)
class Rates:
    """The peak rates of one rank's device: FLOP/s in bf16, and bytes per second."""

    name: str
    known: bool  # False if the figures are another device's, so that only ratios of times mean anything
    flops: float
    memory: float
    host: float
    node_link: float
    network: float


def rates_of(device: str, gpu_name: str | None, links: Links | None = None) -> Rates:
    """The named GPU's rates, or an assumed GPU's if it is not listed. A CPU gets orders of magnitude."""
    links = links or Links()
    if device == "cpu":
        return Rates("CPU", False, 1e11, 10 * GB, 10 * GB, (links.node or 1) * GB, links.network * GB)
    words = set(re.findall(r"[A-Z0-9]+", (gpu_name or "").upper()))
    listed = next((gpu for gpu in _BANDWIDTHS if set(gpu.split()) <= words and "MIG" not in words), None)
    name = listed or ASSUMED_GPU
    memory, host, node = _BANDWIDTHS[name]
    flops = peak_flops(name)
    assert flops is not None, "both tables list the same GPUs"
    return Rates(
        name, bool(listed), flops, memory * GB, host * GB, (links.node or node) * GB, links.network * GB
    )
