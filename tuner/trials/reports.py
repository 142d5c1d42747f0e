"""Collect what each rank and node measured for a request, and merge it into one outcome."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel

from trainer.config.rehearsal import Lengths
from trainer.errors import InputError
from trainer.specs.phases import Phase
from tuner.launch.node import NodeReport
from tuner.launch.ranks import Event
from tuner.launch.watch import first_cause
from tuner.trials.protocol import Outcome, PhaseResult


class RankReport(BaseModel):
    """The measurements that one rank sent for a request."""

    steps: dict[int, dict[str, PhaseResult]] = {}
    step_seconds: list[float] = []
    lengths: Lengths | None = None
    lengths_note: str = ""

    @classmethod
    def of(cls, events: list[Event]) -> Self:
        report = cls()
        for event in events:
            if event["event"] == "phase":
                result = PhaseResult.model_validate(event["result"])
                report.steps.setdefault(event["step"], {})[event["name"]] = result
            elif event["event"] == "step":
                report.step_seconds.append(event["seconds"])
            elif event["event"] == "lengths":
                report.lengths = Lengths.model_validate(event["lengths"])
                report.lengths_note = event.get("note", "")
        return report


def merge(nodes: Sequence[NodeReport], copies: int = 1) -> Outcome:
    """Combine the nodes' reports into one outcome. Raise ``InputError`` if a rank refused the input.

    ``copies`` is how many of a node's ranks each one that ran stands for, which is more under emulation.
    """
    by_node = [[RankReport.of(events) for events in node.results.values()] for node in nodes]
    ranks = [rank for node in by_node for rank in node]
    steps = [step for index in sorted(ranks[0].steps) if (step := _merge_step(by_node, index))]
    for step in steps:
        _add_node_memory(step, copies)
    outcome = Outcome(
        status="ok",
        steps=steps,
        step_seconds=[max(times) for times in zip(*(rank.step_seconds for rank in ranks), strict=False)],
        lengths=ranks[0].lengths,
        lengths_note=ranks[0].lengths_note,
        peak_gib=_most([node.peak_gib for node in nodes]),
        start_seconds=max(node.start_seconds for node in nodes),
        disturbed=any(node.disturbed for node in nodes),
    )
    measured = _most([phase.peak_gib for step in steps for phase in step.values()])
    failure = first_cause(node.failure for node in nodes if node.failure)
    if nodes[0].given_up:  # on other nodes, that looks like a lost peer
        outcome.status, outcome.cause = "interrupted", "The trial ran out of time under --budget."
    elif failure is None:
        # The ranks look more often than we do, and never at what an earlier trial left in torch's cache.
        outcome.peak_gib = measured or outcome.peak_gib
    elif failure.kind == "input":
        raise InputError(failure.message)
    else:
        outcome.status, outcome.failed_phase = failure.kind, failure.phase
        outcome.cause = failure.describe(len(ranks))
        outcome.peak_gib = _most([measured, outcome.peak_gib])
    return outcome


def _add_node_memory(step: dict[str, PhaseResult], copies: int) -> None:
    """The emulated ranks need what rank 0 does, except for what it alone collects to save a model."""
    usual = _most([phase.host_gib for name, phase in step.items() if name != Phase.SAVE_CHECKPOINT]) or 0.0
    for phase in step.values():
        phase.node_host_gib = phase.host_gib and phase.host_gib + (copies - 1) * min(phase.host_gib, usual)


def _merge_step(nodes: list[list[RankReport]], index: int) -> dict[str, PhaseResult]:
    """Merge the phases of one step that every rank finished."""
    steps = [[rank.steps.get(index, {}) for rank in node] for node in nodes]
    names = [name for name in steps[0][0] if all(name in step for node in steps for step in node)]
    return {name: _merge_phase([[step[name] for step in node] for node in steps]) for name in names}


def _merge_phase(nodes: list[list[PhaseResult]]) -> PhaseResult:
    """Take the slowest rank's time and the fullest rank's memory. Host memory is summed per node."""
    ranks = [result for node in nodes for result in node]
    slowest = max(ranks, key=lambda result: result.seconds)
    host = [sum(result.host_gib or 0.0 for result in node) or None for node in nodes]
    return slowest.model_copy(
        update={
            "peak_gib": _most([result.peak_gib for result in ranks]),
            "need_gib": _most([result.need_gib for result in ranks]),
            "allocated_gib": _most([result.allocated_gib for result in ranks]),
            "reserved_gib": _most([result.reserved_gib for result in ranks]),
            "retries": max(result.retries for result in ranks),
            "host_gib": _most(host),
            "share": min(result.share for result in ranks),
            "gave_up": any(result.gave_up for result in ranks),
        }
    )


def _most(figures: list[float | None]) -> float | None:
    return max((figure for figure in figures if figure is not None), default=None)
