"""How much memory the best config leaves spare, on a GPU and on a whole node's host."""

from collections.abc import Iterable
from dataclasses import dataclass

from tuner.records import StudyRecord, highest
from tuner.report.comparison import Comparison
from tuner.report.series import worst_case
from tuner.trials.protocol import PhaseResult


@dataclass(frozen=True)
class Margin:
    """The memory that a config needs in one place, and how much there is."""

    place: str
    need_gib: float
    size_gib: float | None  # None if the study was not told the target's size, so that nothing is judged
    ranks: int = 1  # above 1, the need is an estimate: one emulated rank's, times this many

    @property
    def used(self) -> float:
        """The fraction that is needed, which is above 1 if the config does not fit. 0 for an unknown size."""
        return self.need_gib / self.size_gib if self.size_gib else 0.0


def host_scale(study: StudyRecord) -> int:
    """What turns measured host memory into a node's. Under emulation, only one of its ranks ran."""
    return study.job.trainer.n_gpus_per_node if study.method.emulated else 1


def node_host_gib(study: StudyRecord, phases: Iterable[PhaseResult | None]) -> float | None:
    """The most host memory of a whole node in these phases. An older study has only the ranks that ran."""
    scale = host_scale(study)
    return highest(p.node_host_gib or (p.host_gib and p.host_gib * scale) for p in phases if p)


def margins(study: StudyRecord, comparison: Comparison) -> list[Margin]:
    """The GPU's margin and the host's, where each is known, at the best config's highest measurement."""
    after, hardware = comparison.after, study.hardware
    if after is None:
        return []
    phases = [*after.phases.values(), *worst_case(study, after.trial).values()]
    on_gpu = [phase.need_gib for phase in phases] + [
        study.result.worst_case_need_gib if study.result else None
    ]
    found = []
    if hardware.card_gib and any(on_gpu):
        place = "GPU" if hardware.device == "cuda" else "rank"
        found.append(Margin(place, max(filter(None, on_gpu)), hardware.card_gib))
    stated = study.result.host_need_gib if study.result else None
    if need := highest([stated, node_host_gib(study, phases)]):
        found.append(Margin("host", need, study.target_host_gib, host_scale(study)))
    return found
