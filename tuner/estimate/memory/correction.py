"""Correct the memory estimates by a study's own measurements, and keep the uncertainty that remains.

A measurement's error is split between an offset, for memory that is not torch's, and a scale on the
activations. Each has a part that is common to the phases and a part for the phase alone, so one measurement
is enough to start, and it also says something about the other phases.
"""

import math
from collections.abc import Iterable

from trainer.specs.phases import UPDATES, Phase
from tuner.estimate.memory.model import PhaseMemory
from tuner.estimate.regression import Regression, Residual, Terms

#: Standard deviations of each part before any measurement. Offsets are in GiB.
SHARED_OFFSET = 1.0
PHASE_OFFSET = 0.25
ENGINE_OFFSET = 1.5  # vLLM's own memory is known least well, and says little about the other phases
SHARED_SCALE = 0.05
PHASE_SCALE = 0.03
#: The fraction of a measurement that no offset or scale is expected to explain.
NOISE = 0.005


class CorrectedMemory:
    """Required memory, given each measurement so far as its phase, its estimate and the measured GiB."""

    def __init__(self, measurements: Iterable[tuple[str, PhaseMemory, float]]) -> None:
        self._fit = Regression(
            Residual(_terms(phase, estimate), gib - estimate.need_gib, NOISE * estimate.need_gib)
            for phase, estimate, gib in measurements
        )

    def predict(self, phase: str, estimate: PhaseMemory) -> tuple[float, float]:
        """The GiB that a phase with this estimate is expected to require, and their standard deviation."""
        terms, gib = _terms(phase, estimate), estimate.need_gib
        return gib + self._fit.mean(terms), math.sqrt(self._fit.variance(terms) + (NOISE * gib) ** 2)


def _terms(phase: str, estimate: PhaseMemory) -> Terms:
    kind = "updates" if phase in UPDATES else "engine" if phase == Phase.GEN else "forward passes"
    activations = estimate.parts["activations"]
    return {
        ("offset", "all"): SHARED_OFFSET,
        ("offset", phase): ENGINE_OFFSET if phase == Phase.GEN else PHASE_OFFSET,
        ("scale", kind): SHARED_SCALE * activations,
        ("scale", phase): PHASE_SCALE * activations,
    }
