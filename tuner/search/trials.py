"""The trial loop: ask the sampler for a config, decide whether it gets a trial, run it, and tell."""

import logging
import math
from dataclasses import dataclass

from trainer.specs.phases import BATCHING_KEYS, Phase
from tuner.records import Knobs, Stop, TrialRecord, highest
from tuner.report.failures import describe_failure
from tuner.search.budget import Budget
from tuner.search.failure import keeps_failing
from tuner.search.models import Models
from tuner.search.observations import judge
from tuner.search.optimizer import TIE
from tuner.search.priors import Priors
from tuner.search.runner import TrialRunner
from tuner.search.sampler import THRESHOLD, worth
from tuner.search.selection import Selection
from tuner.search.study import OPTUNA_SAMPLERS, OptunaStudy
from tuner.storage.folder import StudyFolder
from tuner.trials.protocol import Outcome

log = logging.getLogger(__name__)

#: A pass that is this much slower than its best cannot win, unless a new layout repays it elsewhere.
HOPELESS = 1.3
#: Optuna's own samplers need many more trials to find a gain, so they get this many times the patience.
MORE_PATIENCE = 20
#: The trials of a usual search with the phase sampler, for the estimate of its duration.
USUAL_TRIALS = 5


@dataclass(frozen=True)
class Goal:
    """When a search stops, whether its job is the starter job, and what proposes its trials."""

    trials: int | None = None  # None: until nothing is promising
    deadline: float = math.inf  # on the trial runner's clock
    starter: bool = False
    sampler: str = "phase"


class TrialLoop:
    """Runs a study's trials. Trial 0 is the user's settings, and the last puts the best phases together."""

    def __init__(
        self, folder: StudyFolder, priors: Priors, runner: TrialRunner, budget: Budget, goal: Goal
    ) -> None:
        self.folder, self.study, self.space = folder, folder.study, folder.space
        self.priors, self.runner, self.budget, self.goal = priors, runner, budget, goal
        self._patience = self.space.definition.settings.patience
        if goal.sampler in OPTUNA_SAMPLERS:
            self._patience = MORE_PATIENCE * max(1, self._patience)

    def select(self) -> Selection:
        """Fit the models to all that the study holds now."""
        return Selection(Models(self.priors, self.study.trials, self.study.verifications))

    def run(self) -> Stop:
        """Run trials until one of the reasons to stop holds, and return that reason."""
        earlier = self.study.search.stopped if self.study.search else "converged"
        if self.study.result and self.goal.trials is None and earlier not in ("budget", "trials"):
            return earlier  # newer models may see more to try, but nobody has asked to give the result up
        optuna_study = OptunaStudy(self.study, self.priors, self.goal.sampler)
        while (left := (self.goal.trials or math.inf) - len(self.study.trials)) > 0:
            self.runner.progress.begin("Choosing the next trial", quietly=True)
            selection = self.select()
            if isinstance(chosen := self._next(selection, optuna_study, last=left == 1), str):
                return chosen
            self.study.state, self.study.message = "running", ""
            self.study.result = self.study.search = None
            self.folder.add(trial := self._run_trial(selection, *chosen))
            optuna_study.tell(trial)
            self._report(trial)
        return "trials"

    def seconds_left(self) -> float:
        """How long the rest of the search should take."""
        usual = self._patience * 3 // 2 if self.goal.sampler in OPTUNA_SAMPLERS else USUAL_TRIALS
        done, durations = len(self.study.trials), self.budget.durations
        trials = max(0, (self.goal.trials or max(usual, done + 1)) - done)
        switch = durations.any_switch if self.goal.sampler in OPTUNA_SAMPLERS else 0.0
        seconds = trials * (len(self.space.phases) * durations.phase + switch)
        seconds += durations.start * (durations.warm is None)
        seconds += self.budget.verification(self.budget.rounds)
        return min(seconds, self.budget.left)

    def _next(
        self, selection: Selection, optuna_study: OptunaStudy, *, last: bool
    ) -> tuple[Knobs, str] | Stop:
        """The next trial's config and origin, or why there is none."""
        if not self.study.trials:
            return optuna_study.ask_for(self.space.own), "baseline"
        if last and (final := self._final(selection)):
            return optuna_study.ask_for(final), "combined"
        if isinstance(knobs := self._proposal(selection, optuna_study), str):
            final = self._final(selection)
            return (optuna_study.ask_for(final), "combined") if final else knobs
        # No trial follows the last one that could put its needless changes back.
        if last and (plain := selection.plain(knobs)) != knobs and selection.seen.is_new(plain):
            knobs = optuna_study.ask_for(plain)
        return knobs, self.goal.sampler

    def _proposal(self, selection: Selection, optuna_study: OptunaStudy) -> Knobs | Stop:
        if keeps_failing(self.study.trials):
            return "errors"
        knobs = optuna_study.ask(lambda each: selection.seen.is_new(each) and selection.models.may_run(each))
        if knobs is None:
            return "exhausted"
        if self.goal.trials is None and not self._promising(selection, knobs):
            return "converged"
        return knobs if self._affordable(selection, knobs) else "budget"

    def _promising(self, selection: Selection, knobs: Knobs) -> bool:
        """Whether the config is worth its cost, or else the search's patience still covers it."""
        best, fruitless = 0.0, 0
        for trial in self.study.trials:
            if trial.origin != "combined":
                fruitless = 0 if (trial.throughput or 0) > best * (1 + TIE) else fruitless + 1
            best = max(best, trial.throughput or 0)
        if self.goal.sampler in OPTUNA_SAMPLERS:
            return fruitless < self._patience
        return worth(selection, knobs) >= THRESHOLD / (10 if fruitless < self._patience else 1)

    def _affordable(self, selection: Selection, knobs: Knobs) -> bool:
        phases = selection.seen.unknown(knobs)
        return not phases or self.budget.durations.trial(knobs, phases) <= self.budget.allowance(knobs)

    def _final(self, selection: Selection) -> Knobs | None:
        knobs = selection.final(may_measure=not keeps_failing(self.study.trials))
        return knobs if knobs and self._affordable(selection, knobs) else selection.final(may_measure=False)

    def _run_trial(self, selection: Selection, knobs: Knobs, origin: str) -> TrialRecord:
        """Measure the phases that no trial has, and take the others from the trials that did."""
        number, began, known = len(self.study.trials), self.runner.clock(), selection.seen.known(knobs)
        trial = TrialRecord(
            number=number,
            knobs=knobs,
            status="interrupted",
            cause="The search was stopped.",
            origin=origin,
            phases=known,
            reused=list(known),
            predicted_gib=selection.models.needs(knobs),
        )
        if not (phases := selection.seen.unknown(knobs)):
            return completed(trial, Outcome(status="ok"), self.priors)
        trial.log = f"logs/trial-{number:03d}.log"
        self.folder.begin(trial)
        changes = {key: value for key, value in knobs.items() if value != self.space.own[key]}
        title = f"Trial {number}" if number else "Measuring your own settings"
        self.runner.progress.begin(title, changes, quietly=number > 0)
        allowance = self.budget.allowance(knobs) if number else math.inf
        outcome = self.runner.run(
            "trial",
            self.space.config(knobs),
            trial.log,
            optional=number > 0,
            headroom_gib=self.study.hardware.headroom_gib if number else 0.0,
            phases=phases,
            give_up_after=self._hopeless(selection, knobs),
            time_limit=allowance if allowance < math.inf else None,
        )
        trial.seconds = self.runner.clock() - began
        return completed(trial, outcome, self.priors)

    def _hopeless(self, selection: Selection, knobs: Knobs) -> dict[str, float]:
        """For each pass, the seconds past which it need not be timed further."""
        if (best := selection.combination) is None:
            return {}
        moved = any(knobs[key] != best[key] for key in self.priors.keys[Phase.ADV])
        slack = selection.optimizer.step * (HOPELESS - 1) * moved
        known = selection.seen.known(best)
        return {p: known[p].seconds * HOPELESS + slack for p in BATCHING_KEYS if self.space.owned(p)}

    def _report(self, trial: TrialRecord) -> None:
        total, progress = self.goal.trials, self.runner.progress
        count = f" ({trial.number + 1}/{total})" if total else ""
        if trial.throughput:
            need = f", requires {trial.need_gib:.1f} GiB" if trial.need_gib else ""
            outcome = f"{trial.status}, {trial.throughput:,.0f} tokens/s{need}."
        else:
            outcome = describe_failure(self.study, trial)
        line = f"Trial {trial.number}{count}, {trial.origin}: {outcome}"
        progress.set_best(self.study.best_trial)
        progress.expect(self.seconds_left())
        log.info("%s Best so far: %s. %s", line, progress.best, progress.time_left)


def completed(begun: TrialRecord, outcome: Outcome, priors: Priors) -> TrialRecord:
    """The record of a trial that has ended, with the phases that it measured beside those that it reused."""
    known = (outcome.steps[0] if outcome.steps else {}) | begun.phases
    trial = begun.model_copy(update={"start_seconds": outcome.start_seconds, "disturbed": outcome.disturbed})
    trial.phases = {phase: known[phase] for phase in priors.space.phases if phase in known}
    trial.status, trial.cause, trial.failed_phase = judge(outcome, thrash_fails=trial.number > 0)
    results = trial.phases.values()
    trial.peak_gib = highest(result.peak_gib for result in results)
    trial.host_gib = highest(result.host_gib for result in results)
    if trial.status in ("ok", "pruned"):
        trial.step_seconds = sum(result.seconds for result in results)
        trial.throughput = priors.lengths.tokens / priors.space.job.world_size / trial.step_seconds
        trial.need_gib = highest(result.need_gib for result in results)
    if not (trial.step_seconds and trial.peak_gib):
        trial.peak_gib = highest([trial.peak_gib, outcome.peak_gib])
    return trial
