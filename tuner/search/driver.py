"""Run a study: fix its lengths, run trials, verify the best config, and write the result."""

import logging

from tuner.control import controlled_result
from tuner.records import SearchRecord, Stop
from tuner.report.terminal import describe_result, how_to_resume
from tuner.search import failure
from tuner.search.budget import MIN_ROUNDS, Budget, show_duration
from tuner.search.explanation import reason_for, untried_knobs
from tuner.search.lengths import assumed_lengths, fix_lengths
from tuner.search.priors import Priors
from tuner.search.runner import TrialRunner
from tuner.search.selection import Selection
from tuner.search.study import importances
from tuner.search.trials import Goal, TrialLoop
from tuner.search.verification import Verification, discard_repeats
from tuner.storage.folder import StudyFolder
from tuner.trials.protocol import BROKEN

log = logging.getLogger(__name__)

#: Configs that may fail after their trials before the search stops. Each costs a restart and a check.
MAX_LATE_FAILURES = 6
_STOPS = {
    "converged": "No further trial is expected to be worth its time.",
    "exhausted": "Every config of the space that may fit has been tried.",
    "budget": "The rest of the budget is kept for the worst-case check and the confirmation runs.",
}


class Search:
    """One run of ``tuner search``, on a new study or a resumed one."""

    def __init__(self, folder: StudyFolder, runner: TrialRunner, goal: Goal) -> None:
        self.folder, self.study, self.space = folder, folder.study, folder.space
        self.runner, self.goal = runner, goal
        self.budget = Budget(self.study, self.space, runner.clock, goal.deadline)

    def run(self) -> None:
        """Run trials and verify the best, until a config passes or the search gives up. Save the outcome."""
        study, loop = self.study, self._prepare()
        verification = Verification(self.folder, loop.select, self.runner, self.budget)
        for _ in range(MAX_LATE_FAILURES):
            stopped, may_go_on = loop.run(), False
            if stopped in _STOPS and not study.result:
                log.info("%s", _STOPS[stopped])
            if study.result or not loop.select().ranking:
                break
            study.result = verification.attempt()
            if study.result or failure.late_errors(study) or self.budget.left < 0:
                break
            may_go_on = True
        study.result = study.result or verification.settle(or_own=may_go_on)
        self._conclude(loop.select(), stopped, cut_short=may_go_on and stopped != "trials")
        if (overrun := self.runner.clock() - self.goal.deadline) > 0:
            log.warning(
                "The budget was overrun by %s: your own settings, the worst-case check and the first "
                "%d rounds of confirmation runs are never cut short.",
                show_duration(overrun),
                MIN_ROUNDS,
            )

    def _prepare(self) -> TrialLoop:
        """Say how long the search should take, and load or choose the lengths that every trial uses."""
        study, runner, stored = self.study, self.runner, self.folder.load_lengths()
        priors = Priors(self.space, stored or assumed_lengths(self.space, runner), study.hardware)
        loop = TrialLoop(self.folder, priors, runner, self.budget, self.goal)
        self._resume()
        if study.result is None or (self.goal.trials or 0) > len(study.trials):
            self.budget.estimated_step = priors.likely_step_seconds()
            runner.progress.expect(expected := loop.seconds_left())
            log.info("The search should take about %s.", show_duration(expected))
        if stored is None:
            stored = fix_lengths(study.method, priors, runner, starter=self.goal.starter)
            self.folder.save_lengths(stored)
            loop.priors = Priors(self.space, stored, study.hardware)
        runner.rehearsal = runner.rehearsal.model_copy(update={"lengths": stored})
        runner.links = study.hardware.links
        return loop

    def _resume(self) -> None:
        """Drop those of a stored study's results that must be measured again."""
        study = self.study
        if study.trials:
            log.info("Resuming %s after %d trials.", self.folder.path, len(study.trials))
            self.runner.progress.set_best(study.best_trial)
        if (result := controlled_result(study)) and result.machine_drift:
            log.info("The gain was not confirmed, so the confirmation runs are run again.")
            study.result = None
            discard_repeats(study.finals)
        if study.result is None:  # an error in verification may have been the machine's. An OOM stands.
            study.checks = [check for check in study.checks if check.status not in BROKEN]
            study.finals = [record for record in study.finals if record.status not in BROKEN]
            study.state, study.message = "running", ""

    def _conclude(self, selection: Selection, stopped: Stop, *, cut_short: bool) -> None:
        """Set the study's final state and message, explain its choices, and save it."""
        study, result = self.study, self.study.result
        study.search = SearchRecord(sampler=self.goal.sampler, stopped=stopped)
        study.search.importances = importances(study, selection.models.priors.parameters)
        if result:
            study.state, study.message = "finished", describe_result(study, result)
            study.search.untried = list(untried_knobs(selection, result.knobs, stopped))
            result.reasons = {key: reason_for(selection, result.knobs, key) for key in result.changed}
        elif error := failure.blocking_error(study):
            study.state, study.message = "failed", f"{error}\nThe logs are in {self.folder.path / 'logs'}."
        elif cut_short or selection.ranking:
            tries = f"{MAX_LATE_FAILURES} tries were used up"
            ended = "The budget ran out" if self.budget.left < 0 else tries
            study.state = "interrupted"
            study.message = (
                f"{ended} before a config had passed the worst-case check, so there is no "
                f"best.yaml. {how_to_resume(study)}"
            )
        else:
            study.state, study.message = "nothing_fits", failure.nothing_fits(study, selection)
        self.folder.save_outcome()
