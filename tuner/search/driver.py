"""Run a study: propose trials, verify the best config, and write the result."""

import logging
import math
from dataclasses import dataclass

from trainer.config.rehearsal import Lengths
from trainer.config.secrets import MASK
from tuner.control import controlled_result
from tuner.estimate.memory.model import MemoryModel
from tuner.records import StudyRecord, TrialRecord
from tuner.search import failure, lengths
from tuner.search.budget import MIN_ROUNDS, Budget, show_duration
from tuner.search.describe import limits_of
from tuner.search.folder import StudyFolder
from tuner.search.observations import MAX_LATE_FAILURES
from tuner.search.proposer import Proposal, Proposer
from tuner.search.runner import TrialRunner
from tuner.search.verdict import describe_result
from tuner.search.verification import Verification, discard_repeats
from tuner.space.space import Space
from tuner.trials.protocol import BROKEN, Outcome

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Goal:
    """When a search stops, and whether its job is the starter job."""

    trials: int | None = None  # None: until nothing is promising
    deadline: float = math.inf  # on the trial runner's clock
    starter: bool = False


def how_to_resume(study: StudyRecord) -> str:
    secret = f", with your secret in place of {MASK}" if MASK in study.command else ""
    return f"To resume, run it again{secret}:\n  {study.command}"


class Search:
    """One run of ``tuner search``, on a new study or a resumed one."""

    def __init__(self, folder: StudyFolder, space: Space, runner: TrialRunner, goal: Goal) -> None:
        self.folder, self.study = folder, folder.study
        self.space, self.runner, self.goal = space, runner, goal
        self.budget = Budget(self.study, runner, goal.deadline)

    def run(self) -> None:
        """Run trials and verify the best, until a config passes or the search gives up. Save the outcome."""
        proposer = self._resume(self._fix_lengths())
        verification = Verification(self.folder, proposer, self.runner, self.budget)
        if self.study.result is None:
            self.study.state, self.study.message = "running", ""
        cut_short = False
        for _ in range(MAX_LATE_FAILURES):
            self._run_trials(proposer)
            if self.study.result or not proposer.ranking():
                break
            self.study.result = verification.attempt()
            if self.study.result or failure.late_errors(self.study) or self.budget.left < 0:
                break
        else:
            cut_short = bool(proposer.ranking()) or isinstance(self._next(proposer), Proposal)
        self.study.result = self.study.result or verification.settle()
        self._conclude(proposer, cut_short=cut_short)
        if self.runner.clock() > self.goal.deadline:
            log.warning(
                "The budget was overrun by %s: your own settings, the worst-case check and the first "
                "%d rounds of confirmation runs are never cut short.",
                show_duration(self.runner.clock() - self.goal.deadline),
                MIN_ROUNDS,
            )

    def _fix_lengths(self) -> Lengths:
        """Load or choose the prompt and response lengths that every trial of the study uses."""
        fixed = self.folder.load_lengths()
        if fixed is None:
            fixed, rolled_out = lengths.assumed_lengths(self.space, self.runner), None
            if lengths.wants_rollout(self.space, self.runner, self.goal.starter):
                planner = self._proposer(fixed).planner
                lean = planner.first_fit(keep=True)
                fallback = planner.closest()[1] if lean in (None, self.space.own) else lean
                rolled_out = lengths.rolled_out_lengths(self.space, self.runner, fallback or {})
            fixed = rolled_out or fixed
            lengths.note_lengths(self.study.method, fixed, rolled_out=rolled_out is not None)
            self.folder.save_lengths(fixed)
        self.runner.rehearsal = self.runner.rehearsal.model_copy(update={"lengths": fixed})
        return fixed

    def _proposer(self, fixed: Lengths) -> Proposer:
        limits = limits_of(self.study)
        gpu_gib = self.study.hardware.card_gib or limits.usable_gib
        model = MemoryModel(self.space.ranges.shapes, gpu_gib)
        return Proposer(self.space, model, fixed, limits, self.space.job.trainer.seed)

    def _resume(self, fixed: Lengths) -> Proposer:
        """Return a proposer that knows the stored trials. Drop results that must be measured again."""
        proposer, study = self._proposer(fixed), self.study
        if study.trials:
            log.info("Resuming %s after %d trials.", self.folder.path, len(study.trials))
        if (result := controlled_result(study)) and result.machine_drift:
            log.info("The gain was not confirmed, so the confirmation runs are run again.")
            study.result = None
            discard_repeats(study.finals)
        # An error after the trials may have been the machine's, and is tried again. An OOM stands.
        if study.result is None:
            study.checks = [check for check in study.checks if check.status not in BROKEN]
            study.finals = [record for record in study.finals if record.status not in BROKEN]
        proposer.recall(study)
        return proposer

    def _run_trials(self, proposer: Proposer) -> None:
        while isinstance(proposal := self._next(proposer), Proposal):
            self.study.state, self.study.message, self.study.result = "running", "", None
            trial = self._run_trial(proposer, proposal)
            proposer.tell(trial)
            self.folder.add(trial)
            log.info("%s", self._progress(trial))
        if proposal:
            log.info("%s", proposal)

    def _next(self, proposer: Proposer) -> Proposal | str | None:
        """Return the next trial. If there is none, return why, or None if that is obvious."""
        trials = self.study.trials
        remaining = None if self.goal.trials is None else self.goal.trials - len(trials)
        if remaining is not None and remaining <= 0:
            return None
        if failure.keeps_failing(trials):
            return proposer.combined()
        proposal = proposer.propose(remaining)
        if proposal is None and remaining and proposer.ranking():
            return "Every setting of the space that may fit has been measured."
        runs = proposal and trials and proposal.to_measure
        if proposal and runs and self.budget.trial(proposal) > self.budget.allowance(proposal):
            kept = "The rest of the budget is kept for the worst-case check and the confirmation runs."
            return proposer.combined() or kept
        return proposal

    def _run_trial(self, proposer: Proposer, proposal: Proposal) -> TrialRecord:
        number, began = len(self.study.trials), self.runner.clock()
        log_name = f"logs/trial-{number:03d}.log"
        killed = proposer.score(proposal, Outcome(status="interrupted", cause="The search was stopped."))
        self.folder.begin(killed.model_copy(update={"log": log_name}))
        if not proposal.to_measure:
            return proposer.score(proposal, Outcome(status="ok"))
        if number == 0:
            log.info("Measuring your own settings.")
        allowance = self.budget.allowance(proposal) if number else math.inf
        outcome = self.runner.run(
            "trial",
            self.space.config(proposal.knobs),
            log_name,
            optional=number > 0,
            headroom_gib=self.study.hardware.headroom_gib if number else 0.0,
            phases=proposal.to_measure,
            give_up_after=proposal.give_up_after,
            time_limit=allowance if allowance < math.inf else None,
        )
        trial = proposer.score(proposal, outcome)
        return trial.model_copy(update={"seconds": self.runner.clock() - began, "log": log_name})

    def _progress(self, trial: TrialRecord) -> str:
        """The line that is logged after a trial."""
        total, done = self.goal.trials, len(self.study.trials)
        line = f"Trial {trial.number}{f' ({done}/{total})' if total else ''}, {trial.origin}: {trial.status}"
        if trial.throughput:
            line += f", {trial.throughput:,.0f} tokens/s"
            line += f", peak {trial.peak_gib:.1f} GiB" if trial.peak_gib else ""
        else:
            line += f" in {trial.failed_phase}" if trial.failed_phase else ""
            line += f" ({' '.join(trial.cause.split())[:120]})"
        if best := self.study.best_trial:
            line += f". Best so far: trial {best.number}, {best.throughput:,.0f} tokens/s"
        ahead = total - done if total else 1
        left = ahead * self.budget.trial() + self.budget.verification(self.space.definition.settings.rounds)
        return (
            f"{line}. {'About' if total else 'At least'} {show_duration(min(left, self.budget.left))} left."
        )

    def _conclude(self, proposer: Proposer, *, cut_short: bool) -> None:
        """Set the study's final state and message, and save it."""
        study = self.study
        if study.result:
            study.state, study.message = "finished", describe_result(study, study.result)
        elif error := failure.blocking_error(study):
            study.state, study.message = "failed", f"{error}\nThe logs are in {self.folder.path / 'logs'}."
        elif cut_short or proposer.ranking():
            ended = f"{MAX_LATE_FAILURES} tries were used up" if cut_short else "The budget ran out"
            study.state = "interrupted"
            study.message = (
                f"{ended} before a config had passed the worst-case check, so there is no "
                f"best.yaml. {how_to_resume(study)}"
            )
        else:
            study.state, study.message = "nothing_fits", failure.nothing_fits(study, proposer)
        self.folder.save_outcome()
