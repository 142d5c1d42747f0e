"""How long the best config's phases communicate, and how much of that is hidden behind compute."""

from dataclasses import dataclass

from tuner.estimate.time.results import CommunicationTime
from tuner.records import Measured


@dataclass(frozen=True)
class CommunicationRow:
    """The collectives of one phase, or of the whole step."""

    name: str
    whole_seconds: float  # of the phase
    time: CommunicationTime

    @property
    def share(self) -> float:
        """The fraction of the phase during which a collective runs."""
        return min(1.0, self.time.seconds / self.whole_seconds)

    @property
    def hidden(self) -> float:
        """The fraction of that which overlaps compute."""
        return self.time.hidden_seconds / self.time.seconds


def communication_rows(best: Measured | None) -> list[CommunicationRow]:
    """A row for each phase that communicates, and a last one for the step. Empty if there is none."""
    rows = [
        CommunicationRow(name, phase.seconds, phase.communication)
        for name, phase in (best.phases if best else {}).items()
        if phase.communication and phase.communication.seconds > 0 and phase.seconds > 0
    ]
    if best is None or not rows:
        return []
    total = CommunicationTime(
        seconds=sum(row.time.seconds for row in rows),
        hidden_seconds=sum(row.time.hidden_seconds for row in rows),
        basis=next((row.time.basis for row in rows if row.time.basis != "measured"), "measured"),
    )
    return [*rows, CommunicationRow("The whole step", best.step_seconds, total)]
