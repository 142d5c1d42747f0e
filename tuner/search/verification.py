"""Verify the best trials before a config is emitted: the worst-case check and the confirmation runs."""

import logging

from trainer.config.schema import Config
from trainer.rollout.settings import engine_settings
from tuner.control import unchanged_phases
from tuner.records import CheckRecord, ConfirmationRecord, Repeat, Result, TrialRecord, Verdict
from tuner.search.budget import MIN_ROUNDS, Budget
from tuner.search.folder import StudyFolder
from tuner.search.proposer import Proposer, highest, judge
from tuner.search.runner import TrialRunner
from tuner.search.verdict import LEAST_SPREAD, Match, result_of

log = logging.getLogger(__name__)

#: Trials that differ by more than this fraction will not change places in the confirmation runs.
CLEAR_LEAD = 0.05
#: How often the confirmation runs are run again because the machine's speed changed during them.
MAX_RERUNS = 2


def running_order(contenders: list[int], rounds: int, passes: int) -> list[int]:
    """Order the trials' steps as A B B A, so that a drift in the machine's speed affects all alike."""
    order: list[int] = []
    for index in range(passes):
        repeats = rounds // passes + (index < rounds % passes)
        order += [trial for trial in contenders[:: -1 if index % 2 else 1] for _ in range(repeats)]
    return order


def discard_repeats(confirmations: list[ConfirmationRecord]) -> None:
    """Set these confirmation runs' steps aside, so that they are measured again."""
    for record in confirmations:
        record.discarded, record.repeats = [*record.discarded, *record.repeats], []


class Verification:
    """Checks candidates in the worst case, times them against the user's settings, and picks the result.

    The candidates are the best tuned trials. The contenders are the candidates plus the user's settings, if
    those run.
    """

    def __init__(self, folder: StudyFolder, proposer: Proposer, runner: TrialRunner, budget: Budget) -> None:
        self.folder, self.study = folder, folder.study
        self.proposer, self.runner, self.budget = proposer, runner, budget
        self.space = proposer.space

    def attempt(self) -> Result | None:
        """Verify the best trials. Return None if one fails; the proposer then ranks the rest again."""
        return self._choose_from(self.proposer.ranking())

    def settle(self) -> Result | None:
        """Fall back on the best config that has already passed its worst-case check, if there is one."""
        passed = {check.trial for check in self.study.checks if check.status == "ok"}
        while ranked := [trial for trial in self.proposer.ranking() if trial.number in passed]:
            if result := self._choose_from(ranked):  # or else one more config has failed, and is out
                return result
        return None

    def _choose_from(self, ranked: list[TrialRecord]) -> Result | None:
        candidates = self._candidates(ranked)
        baseline = [self.study.trials[0]] if self._baseline_runs() else []
        # Check first only a winner that the confirmation runs will not overturn, so that one check is enough.
        if candidates and self._clear_winner(candidates[0]) and not self._passes_check(candidates[0]):
            return None
        if not self._confirm_steadily(candidates + baseline):
            return None
        chosen, verdict, match = self._decide(candidates)
        return result_of(self.study, chosen.number, verdict, match) if self._passes_check(chosen) else None

    def _baseline_runs(self) -> bool:
        failed = any(record.trial == 0 and record.status != "ok" for record in self.study.finals)
        return self.study.trials[0].status == "ok" and not failed

    def _baseline_fits(self) -> bool:
        return any(trial.number == 0 for trial in self.proposer.ranking())

    def _candidates(self, ranked: list[TrialRecord]) -> list[TrialRecord]:
        """The best tuned trial, and close ones with a different generation, which one timing cannot rank."""
        tuned = [t for t in ranked if t.number and _seconds(t) <= _seconds(ranked[0]) * (1 + CLEAR_LEAD)]
        distinct: dict[object, TrialRecord] = {}
        for trial in tuned:
            if _seconds(trial) <= _seconds(tuned[0]) * (1 + LEAST_SPREAD):
                distinct.setdefault(self.proposer.costs.generation(trial.knobs), trial)
        candidates = list(distinct.values())[: self.space.definition.settings.finalists]
        needed = self.budget.confirmation([*candidates, self.study.trials[0]], MIN_ROUNDS)
        return (
            candidates
            if candidates and needed + 2 * self.budget.check(candidates[0]) < self.budget.left
            else candidates[:1]
        )

    def _clear_winner(self, trial: TrialRecord) -> bool:
        if not self._baseline_fits():
            return True
        affordable = self.budget.verification(MIN_ROUNDS) + self.budget.check(trial) < self.budget.left
        return affordable and _seconds(trial) < _seconds(self.study.trials[0]) * (1 - CLEAR_LEAD)

    def _passes_check(self, trial: TrialRecord) -> bool:
        if not any(check.trial == trial.number for check in self.study.checks):
            log.info("Checking %s in the worst case, in new workers.", _name(trial.number))
            self.study.checks.append(check := self._check(trial))
            self.folder.save()
            if check.status != "ok":
                log.info("  It failed: %s in %s. %s", check.status, check.failed_phase, check.cause[:200])
            self.proposer.observations.learn_check(trial.knobs, check)
        return all(check.status == "ok" for check in self.study.checks if check.trial == trial.number)

    def _check(self, trial: TrialRecord) -> CheckRecord:
        began, headroom = self.runner.clock(), self.study.hardware.headroom_gib
        log_name = f"logs/check-{trial.number:03d}.log"
        outcome = self.runner.run("check", self._config(trial.number), log_name, headroom_gib=headroom)
        status, cause, failed_phase = judge(outcome)
        phases = outcome.steps[-1] if outcome.steps else {}
        return CheckRecord(
            trial=trial.number,
            status=status,
            cause=cause,
            failed_phase=failed_phase,
            seconds=self.runner.clock() - began,
            headroom_gib=headroom,
            phases=phases,
            predicted_gib=self.proposer.observations.predict(trial.knobs),
            peak_gib=highest([phase.peak_gib for phase in phases.values()]) or outcome.peak_gib,
            need_gib=highest([phase.need_gib for phase in phases.values()]),
        )

    def _confirm_steadily(self, contenders: list[TrialRecord]) -> bool:
        """Do the confirmation runs, again if the machine's speed changed. False if a contender failed."""
        *others, last = numbers = [trial.number for trial in contenders]
        for _ in range(MAX_RERUNS):
            if not self._confirm(contenders):
                return False
            affordable = self.budget.confirmation(contenders, MIN_ROUNDS) <= self._time_to_confirm(numbers[0])
            if not (affordable and any(self._match(number, last).disturbed for number in others)):
                return True
            log.warning("The machine's speed changed during the confirmation runs, so they are run again.")
            discard_repeats([record for record in self.study.finals if record.trial in numbers])
        return self._confirm(contenders)

    def _confirm(self, contenders: list[TrialRecord]) -> bool:
        """Time the contenders' whole steps in turn, with no headroom withheld. False if one failed."""
        numbers = [trial.number for trial in contenders]
        confirmations = {record.trial: record for record in self.study.finals if record.status == "ok"}
        if not set(numbers) <= set(confirmations):  # repeats that were not taken in turn do not compare
            confirmations = {number: ConfirmationRecord(trial=number) for number in numbers}
            self.study.finals = [*(f for f in self.study.finals if f.status != "ok"), *confirmations.values()]
        running = [confirmations[number] for number in numbers]
        rounds = self._rounds(contenders, running)
        if len({engine_settings(self._config(number)) for number in numbers}) > 1:
            return self._take_turns(running, running_order(numbers, rounds, passes=2))
        if not self._take_turns(running, running_order(numbers, rounds, passes=rounds)):
            return False
        affordable = (
            self.budget.confirmation(contenders, rounds) + self.budget.check(contenders[0]) < self.budget.left
        )
        # Where the trials saw no such gain, more rounds would only chase the noise.
        foreseen = _seconds(contenders[0]) < _seconds(contenders[-1]) * (1 - CLEAR_LEAD)
        if foreseen and affordable and _lost_in_noise(self._match(numbers[0], numbers[-1])):
            return self._take_turns(running, running_order(numbers, 2 * rounds, passes=2 * rounds))
        return True

    def _take_turns(self, confirmations: list[ConfirmationRecord], order: list[int]) -> bool:
        """Time the steps of ``order`` that are not yet recorded. False if one failed."""
        by_trial = {record.trial: record for record in confirmations}
        for place, number in enumerate(order, 1):
            if len(by_trial[number].repeats) < order[:place].count(number):
                if self._out_of_time(confirmations):
                    break
                self._repeat(by_trial[number], f"{place} of {len(order)}")
            if by_trial[number].status != "ok":
                return False
        return True

    def _out_of_time(self, confirmations: list[ConfirmationRecord]) -> bool:
        """Whether the confirmation runs suffice for a verdict, and their pace leaves no time for more."""
        if any(
            len(record.repeats) < (MIN_ROUNDS if len(confirmations) > 1 else 1) for record in confirmations
        ):
            return False
        return max(record.seconds for record in confirmations) > self._time_to_confirm(confirmations[0].trial)

    def _time_to_confirm(self, best: int) -> float:
        """The seconds left for confirmation runs, after reserving the best trial's worst-case check."""
        checked = any(check.trial == best for check in self.study.checks)
        return self.budget.left - (0 if checked else self.budget.check(self.study.trials[best]))

    def _rounds(self, contenders: list[TrialRecord], confirmations: list[ConfirmationRecord]) -> int:
        """As many rounds as the space asks for and the budget allows. A lone contender may get none."""
        done = min(len(record.repeats) for record in confirmations)
        left = self._time_to_confirm(contenders[0].number)
        wanted = range(self.space.definition.settings.rounds, 0, -1)
        affordable = next((n for n in wanted if self.budget.confirmation(contenders, n - done) <= left), 0)
        return max(affordable, MIN_ROUNDS if len(contenders) > 1 else 0)

    def _repeat(self, record: ConfirmationRecord, place: str) -> None:
        """Time one whole step of a contender, and save it."""
        outcome = self.runner.run("steps", self._config(record.trial), "logs/finals.log")
        if outcome.status == "ok":
            record.repeats.append(Repeat(seconds=outcome.step_seconds[0], phases=outcome.steps[0]))
            log.info(
                "Confirmation run %s: %s took %.3g s per step.",
                place,
                _name(record.trial),
                outcome.step_seconds[0],
            )
        else:
            record.status, record.cause, record.failed_phase = judge(outcome)
            log.info("Confirmation run %s: %s failed: %s", place, _name(record.trial), record.cause[:200])
            self.proposer.observations.learn_failure(self.study.trials[record.trial].knobs, record)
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
        confirmations = {record.trial: record for record in self.study.finals if record.status == "ok"}
        works = {self.proposer.costs.generation(self.study.trials[number].knobs) for number in (new, old)}
        unchanged = unchanged_phases(self.study, new, old, same_generation=len(works) == 1)
        return Match(confirmations[new], confirmations[old], pooled=unchanged)

    def _config(self, number: int) -> Config:
        return self.space.config(self.study.trials[number].knobs)


def _lost_in_noise(match: Match) -> bool:
    """Whether a large gain is inside even larger noise, so that more rounds may settle it."""
    return match.gain > 1 / (1 - CLEAR_LEAD) and not (match.won or match.disturbed)


def _seconds(trial: TrialRecord) -> float:
    return trial.step_seconds or 0.0


def _name(number: int) -> str:
    return f"trial {number}" if number else "your settings"
