"""From the best trial to a config that may be emitted: the worst-case check, and the finals."""

import logging

from trainer.config.schema import Config
from trainer.rollout.settings import engine_settings
from tuner.records import CheckRecord, FinalRecord, Repeat, Result, TrialRecord, Verdict
from tuner.search.bench import Bench
from tuner.search.budget import MIN_ROUNDS, Budget
from tuner.search.folder import StudyFolder
from tuner.search.proposer import Proposer, highest, judge
from tuner.search.verdict import LEAST_SPREAD, Match, result_of

log = logging.getLogger(__name__)

#: Trials that differ by more than this share will not change places in the finals.
CLEAR = 0.05


def running_order(contenders: list[int], rounds: int, passes: int) -> list[int]:
    """There and back again (A B B A), so that a drift in speed falls on all alike."""
    order: list[int] = []
    for index in range(passes):
        repeats = rounds // passes + (index < rounds % passes)
        order += [trial for trial in contenders[:: -1 if index % 2 else 1] for _ in range(repeats)]
    return order


class Ending:
    def __init__(self, folder: StudyFolder, proposer: Proposer, bench: Bench, budget: Budget) -> None:
        self.folder, self.study = folder, folder.study
        self.proposer, self.bench, self.budget = proposer, bench, budget
        self.space = proposer.space

    def attempt(self) -> Result | None:
        """None if a config failed. The proposer then knows, and ranks the rest anew."""
        return self._choose_from(self.proposer.ranking())

    def settle(self) -> Result | None:
        """The best of the configs that have passed their check already, if any has."""
        passed = {check.trial for check in self.study.checks if check.status == "ok"}
        while ranked := [trial for trial in self.proposer.ranking() if trial.number in passed]:
            if result := self._choose_from(ranked):  # or else one more config has failed, and is out
                return result
        return None

    def _choose_from(self, ranked: list[TrialRecord]) -> Result | None:
        rivals = self._rivals(ranked)
        baseline = [self.study.trials[0]] if self._baseline_runs() else []
        # Check first only a winner that the finals will not overturn, so that one check is enough.
        if rivals and self._clear_winner(rivals[0]) and not self._passes_check(rivals[0]):
            return None
        if not self._run_finals(rivals + baseline):
            return None
        chosen, verdict, match = self._decide(rivals)
        return result_of(self.study, chosen.number, verdict, match) if self._passes_check(chosen) else None

    def _baseline_runs(self) -> bool:
        failed = any(final.trial == 0 and final.status != "ok" for final in self.study.finals)
        return self.study.trials[0].status == "ok" and not failed

    def _baseline_fits(self) -> bool:
        return any(trial.number == 0 for trial in self.proposer.ranking())

    def _rivals(self, ranked: list[TrialRecord]) -> list[TrialRecord]:
        """The winner, and any close trial whose engine does other work, which one timing cannot rank."""
        tuned = [t for t in ranked if t.number and _seconds(t) <= _seconds(ranked[0]) * (1 + CLEAR)]
        distinct: dict[object, TrialRecord] = {}
        for trial in tuned:
            if _seconds(trial) <= _seconds(tuned[0]) * (1 + LEAST_SPREAD):
                distinct.setdefault(self.proposer.costs.generation(trial.knobs), trial)
        rivals = list(distinct.values())[: self.space.definition.settings.finalists]
        needed = self.budget.finals([*rivals, self.study.trials[0]], MIN_ROUNDS)
        return (
            rivals if rivals and needed + 2 * self.budget.check(rivals[0]) < self.budget.left else rivals[:1]
        )

    def _clear_winner(self, trial: TrialRecord) -> bool:
        if not self._baseline_fits():
            return True
        affordable = self.budget.ending(MIN_ROUNDS) + self.budget.check(trial) < self.budget.left
        return affordable and _seconds(trial) < _seconds(self.study.trials[0]) * (1 - CLEAR)

    def _passes_check(self, trial: TrialRecord) -> bool:
        if not any(check.trial == trial.number for check in self.study.checks):
            log.info("Checking %s in the worst case, in new workers.", _name(trial.number))
            self.study.checks.append(check := self._check(trial))
            self.folder.save()
            if check.status != "ok":
                log.info("  It failed: %s in %s. %s", check.status, check.failed_phase, check.cause[:200])
            self.proposer.evidence.learn_check(trial.knobs, check)
        return all(check.status == "ok" for check in self.study.checks if check.trial == trial.number)

    def _check(self, trial: TrialRecord) -> CheckRecord:
        began, headroom = self.bench.clock(), self.study.hardware.headroom_gib
        log_name = f"logs/check-{trial.number:03d}.log"
        outcome = self.bench.run("check", self._config(trial.number), log_name, headroom_gib=headroom)
        status, cause, failed_phase = judge(outcome)
        phases = outcome.steps[-1] if outcome.steps else {}
        return CheckRecord(
            trial=trial.number,
            status=status,
            cause=cause,
            failed_phase=failed_phase,
            seconds=self.bench.clock() - began,
            headroom_gib=headroom,
            phases=phases,
            predicted_gib=self.proposer.evidence.predict(trial.knobs),
            peak_gib=highest([phase.peak_gib for phase in phases.values()]) or outcome.peak_gib,
            need_gib=highest([phase.need_gib for phase in phases.values()]),
        )

    def _run_finals(self, contenders: list[TrialRecord]) -> bool:
        """Time whole steps in turn, with nothing withheld. False if a contender failed."""
        numbers = [trial.number for trial in contenders]
        finals = {final.trial: final for final in self.study.finals if final.status == "ok"}
        if not set(numbers) <= set(finals):  # repeats that were not taken in turn do not compare
            finals = {number: FinalRecord(trial=number) for number in numbers}
            self.study.finals = [*(f for f in self.study.finals if f.status != "ok"), *finals.values()]
        running = [finals[number] for number in numbers]
        rounds = self._rounds(contenders, running)
        if len({engine_settings(self._config(number)) for number in numbers}) > 1:
            return self._take_turns(running, running_order(numbers, rounds, passes=2))
        if not self._take_turns(running, running_order(numbers, rounds, passes=rounds)):
            return False
        affordable = (
            self.budget.finals(contenders, rounds) + self.budget.check(contenders[0]) < self.budget.left
        )
        # Where the trials saw no such gain, more rounds would only chase the noise.
        foreseen = _seconds(contenders[0]) < _seconds(contenders[-1]) * (1 - CLEAR)
        if foreseen and affordable and _drowned(self._match(numbers[0], numbers[-1])):
            return self._take_turns(running, running_order(numbers, 2 * rounds, passes=2 * rounds))
        return True

    def _take_turns(self, finals: list[FinalRecord], order: list[int]) -> bool:
        by_trial = {final.trial: final for final in finals}
        for place, number in enumerate(order, 1):
            if len(by_trial[number].repeats) < order[:place].count(number):
                if self._out_of_time(finals):
                    break
                self._repeat(by_trial[number], f"{place}/{len(order)}")
            if by_trial[number].status != "ok":
                return False
        return True

    def _out_of_time(self, finals: list[FinalRecord]) -> bool:
        """Whether the finals hold enough for a verdict, and their own pace leaves no time for more."""
        if any(len(final.repeats) < (MIN_ROUNDS if len(finals) > 1 else 1) for final in finals):
            return False
        return max(final.seconds for final in finals) > self._left_for_finals(finals[0].trial)

    def _left_for_finals(self, favourite: int) -> float:
        checked = any(check.trial == favourite for check in self.study.checks)
        return self.budget.left - (0 if checked else self.budget.check(self.study.trials[favourite]))

    def _rounds(self, contenders: list[TrialRecord], finals: list[FinalRecord]) -> int:
        """As many as the space asks for and the budget holds. A lone contender needs none."""
        done = min(len(final.repeats) for final in finals)
        left = self._left_for_finals(contenders[0].number)
        wanted = range(self.space.definition.settings.rounds, 0, -1)
        affordable = next((n for n in wanted if self.budget.finals(contenders, n - done) <= left), 0)
        return max(affordable, MIN_ROUNDS if len(contenders) > 1 else 0)

    def _repeat(self, final: FinalRecord, place: str) -> None:
        outcome = self.bench.run("steps", self._config(final.trial), "logs/finals.log")
        if outcome.status == "ok":
            final.repeats.append(Repeat(seconds=outcome.step_seconds[0], phases=outcome.steps[0]))
            log.info("Finals %s: %s, %.3g s a step.", place, _name(final.trial), outcome.step_seconds[0])
        else:
            final.status, final.cause, final.failed_phase = judge(outcome)
            log.info("Finals %s: %s failed: %s", place, _name(final.trial), final.cause[:200])
            self.proposer.evidence.learn_failure(self.study.trials[final.trial].knobs, final)
        self.folder.save()

    def _decide(self, rivals: list[TrialRecord]) -> tuple[TrialRecord, Verdict, Match | None]:
        baseline = self.study.trials[0]
        if not rivals:
            return baseline, "keep", None
        winner = rivals[0]
        for rival in rivals[1:]:
            if self._match(rival.number, winner.number).won:
                winner = rival
        if not self._baseline_runs():
            return winner, "no_baseline", None
        match = self._match(winner.number, 0)
        if match.won:
            return winner, "faster", match
        return (baseline, "keep", match) if self._baseline_fits() else (winner, "baseline_unsafe", match)

    def _match(self, new: int, old: int) -> Match:
        finals = {final.trial: final for final in self.study.finals if final.status == "ok"}
        works = {self.proposer.costs.generation(self.study.trials[number].knobs) for number in (new, old)}
        return Match(finals[new], finals[old], pooled=len(works) == 1)

    def _config(self, number: int) -> Config:
        return self.space.config(self.study.trials[number].knobs)


def _drowned(match: Match) -> bool:
    """A large gain inside larger noise, which more rounds may settle."""
    return match.gain > 1 / (1 - CLEAR) and not match.won


def _seconds(trial: TrialRecord) -> float:
    return trial.step_seconds or 0.0


def _name(number: int) -> str:
    return f"trial {number}" if number else "your settings"
