"""The device that a rank measures: its memory as NVML sees it, and the part that is withheld."""

import logging
from contextlib import suppress
from typing import Any

import pynvml
import torch

from trainer.errors import InputError
from trainer.units import GIB

log = logging.getLogger(__name__)


class Gpu:
    """A GPU, made to look like one of ``target_gib``."""

    def __init__(self, device: torch.device, target_gib: float | None) -> None:
        self.device = device
        self.name = torch.cuda.get_device_name(device)
        # By UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES.
        self.uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        self._total = torch.cuda.mem_get_info(device)[1]
        if target_gib is not None and target_gib * GIB > self._total + GIB:
            raise InputError(
                f"--gpu-memory {target_gib:g} is more than this GPU's {self._total / GIB:.1f} GiB. "
                "`tuner plan` can plan for a larger GPU."
            )
        self._target = self._total if target_gib is None else min(self._total, int(target_gib * GIB))
        self._ballast = torch.empty(0, dtype=torch.uint8, device=device)
        self._handle: Any = None
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(self.uuid)
        except pynvml.NVMLError as error:
            log.warning("NVML is not available (%s), so the GPU's memory figures will be missing.", error)

    @property
    def target_fraction(self) -> float:
        """The target GPU's size over this one's."""
        return self._target / self._total

    @property
    def withheld(self) -> int:
        return len(self._ballast)

    def withhold(self, headroom_gib: float) -> None:
        """Occupy what the target GPU lacks, and ``headroom_gib`` more."""
        size = self._total - self._target + int(headroom_gib * GIB)
        if size != self.withheld:
            self.release()
            self._ballast = self._ballast.new_empty(size)

    def release(self) -> None:
        """Withhold nothing, and give torch's cache back."""
        self._ballast = self._ballast.new_empty(0)
        torch.cuda.empty_cache()

    def used(self) -> int | None:
        if self._handle is not None:
            with suppress(pynvml.NVMLError):
                return pynvml.nvmlDeviceGetMemoryInfo(self._handle, version=pynvml.nvmlMemory_v2).used
        return None

    def utilization(self) -> float | None:
        if self._handle is not None:
            with suppress(pynvml.NVMLError):
                return pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100
        return None
