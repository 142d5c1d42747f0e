"""Correcting the estimates by a study's own measurements.

A measurement's error is split between an offset, for memory that is not torch's, and a scale on the
activations. Each has a part that is common to the phases and a part for the phase alone. The split is the
most likely one, given how far off each part can plausibly be. That is a ridge regression, so one measurement
is enough to start.
"""

from trainer.specs.phases import UPDATES, Phase

#: Standard deviations of each part before any measurement. Offsets are in GiB.
SHARED_OFFSET = 1.0
PHASE_OFFSET = 0.25
ENGINE_OFFSET = 1.5  # vLLM's own memory is known least well, and says little about the other phases
SHARED_SCALE = 0.05
PHASE_SCALE = 0.03
#: The fraction of a measurement that no offset or scale is expected to explain.
NOISE = 0.005

Term = tuple[str, str]  # offset or scale, and the phases that it applies to


def _terms(phase: str, activations_gib: float) -> dict[Term, float]:
    """How many GiB one standard deviation of each part adds to this phase."""
    kind = "updates" if phase in UPDATES else "engine" if phase == Phase.GEN else "forward passes"
    return {
        ("offset", "all"): SHARED_OFFSET,
        ("offset", phase): ENGINE_OFFSET if phase == Phase.GEN else PHASE_OFFSET,
        ("scale", kind): SHARED_SCALE * activations_gib,
        ("scale", phase): PHASE_SCALE * activations_gib,
    }


class Correction:
    """The measurements so far, and the offset and scale that they imply for each phase."""

    def __init__(self) -> None:
        self._rows: list[tuple[dict[Term, float], float]] = []
        self._fit: dict[Term, float] | None = {}
        self._of: dict[str, tuple[float, float]] = {}

    def add(self, phase: str, activations_gib: float, estimated_gib: float, measured_gib: float) -> None:
        """Record one measurement of a phase, beside what was estimated for it."""
        noise = NOISE * estimated_gib
        terms = {term: gib / noise for term, gib in _terms(phase, activations_gib).items()}
        self._rows.append((terms, (measured_gib - estimated_gib) / noise))
        self._fit = None
        self._of.clear()

    def of(self, phase: str) -> tuple[float, float]:
        """The GiB to add to a phase, and the fraction of its activations to add."""
        if phase not in self._of:
            self._of[phase] = self._totals(phase)
        return self._of[phase]

    def _totals(self, phase: str) -> tuple[float, float]:
        if self._fit is None:
            self._fit = self._solve()
        totals = {"offset": 0.0, "scale": 0.0}
        for term, size in _terms(phase, 1.0).items():
            totals[term[0]] += size * self._fit.get(term, 0.0)
        return totals["offset"], max(totals["scale"], -0.9)  # more tokens always need more

    def _solve(self) -> dict[Term, float]:
        import numpy as np

        terms = sorted({term for row, _ in self._rows for term in row})
        sizes = np.array([[row.get(term, 0.0) for term in terms] for row, _ in self._rows])
        errors = np.array([error for _, error in self._rows])
        fit = np.linalg.solve(sizes.T @ sizes + np.eye(len(terms)), sizes.T @ errors)
        return dict(zip(terms, fit.tolist(), strict=True))
