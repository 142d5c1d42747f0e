"""Verify the best trials before a config is emitted: the worst-case check and the confirmation runs."""

import logging
from collections.abc import Callable, Collection

from tuner.control import unchanged_phases
from tuner.records import CheckRecord, ConfirmationRecord, Repeat, Result, TrialRecord, Verdict, highest
from tuner.report.failures import describe_failure
from tuner.search.budget import MAX_ROUNDS, MIN_ROUNDS, USUAL_ROUNDS, Budget
from tuner.search.observations import judge
from tuner.search.runner import TrialRunner
from tuner.search.selection import Selection
from tuner.search.verdict import LEAST_SPREAD, Match, result_of
from tuner.storage.folder import StudyFolder

log = logging.getLogger(__name__)

#: Trials that differ by more than this fraction will not change places in the confirmation runs.
CLEAR_LEAD = 0.05
#: How often the confirmation runs are run again because the machine's speed changed during them.
MAX_RERUNS = 2


def running_order(contenders: list[int], rounds: int) -> list[int]:
    """Order the trials' steps as A B B A, so that a drift in the machine's speed affects all alike."""
    return [trial for index in range(rounds) for trial in contenders[:: -1 if index % 2 else 1]]


def discard_repeats(confirmations: list[ConfirmationRecord]) -> None:
    """Set these confirmation runs' steps aside, so that they are measured again."""
    for record in confirmations:
        record.discarded, record.repeats = [*record.discarded, *record.repeats], []


class Verification:
    """Checks candidates in the worst case, times them against the user's settings, and picks the result.

    The candidates are the best tuned trials. The contenders are the candidates plus the user's settings, if
    those run.
    """

    def __init__(
        self, folder: StudyFolder, select: Callable[[], Selection], runner: TrialRunner, budget: Budget
    ) -> None:
        self.folder, self.study, self.space = folder, folder.study, folder.space
        self.runner, self.budget, self._select = runner, budget, select
        self._settings = self.space.definition.settings

    def attempt(self, among: Collection[int] | None = None) -> Result | None:
        """Verify the best trials. Return None if one fails, which changes the ranking of the rest."""
        self.selection = self._select()
        ranked = [t for t in self.selection.ranking if among is None or t.number in among]
        candidates, own = self._candidates(ranked), self.study.trials[0]
        # A candidate that may well lose to the user's settings is checked only once it has won.
        close = candidates and self._baseline_fits() and self._within(own, candidates[0], 2 * LEAST_SPREAD)
        self.runner.progress.expect(min(self.budget.verification(self.budget.rounds), self.budget.left))
        if candidates and not close and not self._passes_check(candidates[0]):
            return None
        if not self._confirm_steadily(candidates + [own] * self._baseline_runs()):
            return None
        chosen, verdict, match = self._decide(candidates)
        return result_of(self.study, chosen.number, verdict, match) if self._passes_check(chosen) else None

    def settle(self, *, or_own: bool) -> Result | None:
        """Fall back on the best config that has passed its check, ``or_own`` on the user's settings."""
        allowed = {check.trial for check in self.study.checks} | ({0} if or_own else set())
        while safe := [trial.number for trial in self._select().ranking if trial.number in allowed]:
            if result := self.attempt(safe):  # or else one more config has failed, and is out
                return result
        return None

    def _checked(self, trial: TrialRecord) -> bool:
        return any(check.trial == trial.number for check in self.study.checks)

    def _within(self, trial: TrialRecord, other: TrialRecord, fraction: float) -> bool:
        """Whether a trial's config is expected to be at most this much slower than the other's."""
        seconds = self.selection.models.seconds
        return seconds(trial.knobs) <= seconds(other.knobs) * (1 + fraction)

    def _baseline_runs(self) -> bool:
        failed = any(record.trial == 0 and record.status != "ok" for record in self.study.finals)
        return self.study.trials[0].status == "ok" and not failed

    def _baseline_fits(self) -> bool:
        return any(trial.number == 0 for trial in self.selection.ranking)

    def _candidates(self, ranked: list[TrialRecord]) -> list[TrialRecord]:
        """The best tuned trial, and close ones with a different generation, which one timing cannot rank."""
        found: list[TrialRecord] = []
        for trial in ranked:
            close = self._within(trial, *((found[0], LEAST_SPREAD) if found else (ranked[0], CLEAR_LEAD)))
            if trial.number and not close:
                break
            if trial.number and not any(self.selection.same_generation(trial.knobs, t.knobs) for t in found):
                found.append(trial)
        found = [t for t in found if t is found[0] or self.selection.optimizer.fits(t.knobs)]
        found = found[: self._settings.finalists]
        needed = self.budget.confirmation([*(t.knobs for t in found), self.space.own], MIN_ROUNDS)
        return found if needed + 2 * self.budget.check() < self.budget.left else found[:1]

    def _passes_check(self, trial: TrialRecord) -> bool:
        if not self._checked(trial):
            self.runner.progress.begin(f"Checking {_name(trial.number)} in the worst case, in new workers")
            self.study.checks.append(check := self._check(trial))
            self.folder.save()
            if check.status != "ok":
                self.folder.sync(trial.number)
                log.info("  It failed: %s", describe_failure(self.study, check))
        return trial.number not in self.study.unsafe

    def _check(self, trial: TrialRecord) -> CheckRecord:
        began, headroom = self.runner.clock(), self.study.hardware.headroom_gib
        log_name = f"logs/check-{trial.number:03d}.log"
        outcome = self.runner.run("check", self.space.config(trial.knobs), log_name, headroom_gib=headroom)
        status, cause, failed_phase = judge(outcome)
        phases, limit = outcome.steps[-1] if outcome.steps else {}, self.study.target_host_gib
        for name, phase in phases.items():
            if status == "ok" and limit and (phase.node_host_gib or 0) > limit:
                status, failed_phase = "host_oom", name
                cause = f"A node needs {phase.node_host_gib:.1f} GiB of host memory, and has {limit:g}."
        return CheckRecord(
            trial=trial.number,
            status=status,
            cause=cause,
            failed_phase=failed_phase,
            seconds=self.runner.clock() - began,
            headroom_gib=headroom,
            phases=phases,
            predicted_gib=self.selection.models.needs(trial.knobs),
            peak_gib=highest(phase.peak_gib for phase in phases.values()) or outcome.peak_gib,
            need_gib=highest(phase.need_gib for phase in phases.values()),
        )

    def _confirm_steadily(self, contenders: list[TrialRecord]) -> bool:
        """Do the confirmation runs, again if the machine's speed changed. False if a contender failed."""
        *others, last = numbers = [trial.number for trial in contenders]
        for _ in range(MAX_RERUNS):
            if not self._confirm(contenders):
                return False
            disturbed = any(self._match(number, last).disturbed for number in others)
            if not (disturbed and self._affords(contenders, MIN_ROUNDS)):
                return True
            log.warning("The machine's speed changed during the confirmation runs, so they are run again.")
            discard_repeats([record for record in self.study.finals if record.trial in numbers])
        return self._confirm(contenders)

    def _confirm(self, contenders: list[TrialRecord]) -> bool:
        """Time the contenders' steps in turn, with no headroom withheld. False if one failed."""
        numbers, records = [trial.number for trial in contenders], self.study.confirmations
        if not set(numbers) <= set(records):  # repeats that were not taken in turn do not compare
            records = {number: ConfirmationRecord(trial=number) for number in numbers}
            self.study.finals = [*(f for f in self.study.finals if f.status != "ok"), *records.values()]
        done, least = min(len(records[n].repeats) for n in numbers), MIN_ROUNDS * (len(numbers) > 1)
        wanted = range(self._settings.rounds or MAX_ROUNDS, least, -1)
        rounds = next((count for count in wanted if self._affords(contenders, count - done)), least)
        order = running_order(numbers, rounds)
        for place, number in enumerate(order, 1):
            if len(records[number].repeats) < order[:place].count(number):
                if self._settings.rounds is None and self._is_settled([records[n] for n in numbers]):
                    break
                enough = all(len(records[n].repeats) >= max(1, least) for n in numbers)
                if enough and records[number].seconds * self.budget.part > self._time_to_confirm(contenders):
                    break
                self._repeat(records[number], f"Confirmation run {place}")
            if records[number].status != "ok":
                return False
        return True

    def _is_settled(self, records: list[ConfirmationRecord]) -> bool:
        """Whether a round has just ended, and leaves every difference clear or else precisely known."""
        rounds = len(records[0].repeats)
        if rounds < MIN_ROUNDS or any(len(record.repeats) != rounds for record in records):
            return False
        matches = [self._match(record.trial, records[-1].trial) for record in records[:-1]]
        return all(match.clear or (rounds >= USUAL_ROUNDS and match.precise) for match in matches)

    def _affords(self, contenders: list[TrialRecord], rounds: int) -> bool:
        seconds = self.budget.confirmation([trial.knobs for trial in contenders], rounds)
        return seconds <= self._time_to_confirm(contenders)

    def _time_to_confirm(self, contenders: list[TrialRecord]) -> float:
        """The seconds left for confirmation runs, after reserving the best trial's worst-case check."""
        return self.budget.left - (0 if self._checked(contenders[0]) else self.budget.check())

    def _repeat(self, record: ConfirmationRecord, title: str) -> None:
        """Time one step of a contender, and save it."""
        name, part = _name(record.trial), self.budget.part
        self.runner.progress.begin(f"{title}, of {name}", quietly=True)
        config = self.space.config(self.study.trials[record.trial].knobs)
        outcome = self.runner.run("steps", config, "logs/finals.log", part=part)
        if outcome.status == "ok":
            record.repeats.append(Repeat(seconds=outcome.step_seconds[0], phases=outcome.steps[0], part=part))
            log.info("%s: %s took %.3g s per step.", title, name, outcome.step_seconds[0])
        else:
            record.status, record.cause, record.failed_phase = judge(outcome)
            log.info("%s: %s failed: %s", title, name, describe_failure(self.study, record))
        self.folder.save()

    def _decide(self, candidates: list[TrialRecord]) -> tuple[TrialRecord, Verdict, Match | None]:
        """Choose between the best candidate and the user's settings, from their confirmation runs."""
        baseline = self.study.trials[0]
        if not candidates:
            return baseline, "keep", None
        winner = candidates[0]
        for candidate in candidates[1:]:
            if self._match(candidate.number, winner.number).won:
                winner = candidate
        if not self._baseline_runs():
            return winner, "no_baseline", None
        match = self._match(winner.number, 0)
        if match.won:
            return winner, "faster", match
        return (baseline, "keep", match) if self._baseline_fits() else (winner, "baseline_unsafe", match)

    def _match(self, new: int, old: int) -> Match:
        same = self.selection.same_generation(self.study.trials[new].knobs, self.study.trials[old].knobs)
        unchanged = unchanged_phases(self.study, new, old, same_generation=same)
        records = self.study.confirmations
        return Match(records[new], records[old], pooled=unchanged, open_ended=self._settings.rounds is None)


def _name(number: int) -> str:
    return f"trial {number}" if number else "your settings"
