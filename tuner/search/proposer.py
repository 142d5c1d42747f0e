"""Choose the next trial and interpret its outcome. Nothing here starts a process or reads a clock."""

from dataclasses import dataclass

from trainer.config.rehearsal import Lengths
from trainer.specs.phases import BATCHING_KEYS, Phase
from tuner.estimate.memory.model import MemoryModel
from tuner.records import Knobs, StudyRecord, TrialRecord
from tuner.search.costs import Costs
from tuner.search.observations import MAX_RETRIES, TIE, Limits, Observations
from tuner.search.planner import Combination, Planner
from tuner.search.refine import suggestions
from tuner.search.settings import CONTENDER, WORTH_A_TRIAL
from tuner.space.space import Space
from tuner.trials.protocol import BROKEN, Outcome, PhaseResult, Status

#: A pass that is this much slower than its best cannot win, unless a new layout repays it elsewhere.
HOPELESS = 1.3
#: When nothing is predicted to fit, the leanest config still gets a trial if it is this close.
BENEFIT_OF_DOUBT = 1.25
#: With a number of trials to fill, one TPE trial in so many also pays for a new engine.
ENGINE_EVERY = 5


@dataclass(frozen=True)
class Proposal:
    """A config to try, with the phases to measure and those whose results earlier trials supply."""

    knobs: Knobs
    origin: str
    reused: dict[str, PhaseResult]
    to_measure: tuple[str, ...]
    give_up_after: dict[str, float]
    predicted_gib: dict[str, float]


class Proposer:
    """The search strategy. For each trial, call ``propose``, then ``score`` its outcome, then ``tell``."""

    def __init__(self, space: Space, model: MemoryModel, lengths: Lengths, limits: Limits, seed: int) -> None:
        self.space, self.seed = space, seed
        self.observations = Observations(space, model, limits)
        self.costs = Costs(self.observations, lengths)
        self.planner = Planner(self.observations, self.costs)
        self.trials: list[TrialRecord] = []
        self._tokens_a_gpu = lengths.tokens / space.job.world_size
        self._fruitless = 0  # TPE trials since the last one that gained

    def propose(self, remaining: int | None = None) -> Proposal | None:
        """Return the next trial. Without a count of ``remaining`` trials, stop once nothing is promising."""
        if not self.trials:
            return self._proposal(self.space.own, "baseline")
        if remaining == 1 and (combined := self.combined()):
            return combined
        incumbent = self.planner.incumbent()
        if incumbent is None:
            return self._toward_a_fit()
        if proposal := self._if_new(self.planner.promising(incumbent), "model"):
            return proposal
        if remaining is not None:
            refined = self._if_new(self._refined(incumbent, selective=False), "tpe")
            new = refined or self._if_new(self._anything_untested(incumbent), "grid") or self.combined()
            mixes = (self._if_new(knobs, "combined") for knobs in self.planner.mixes())
            return new or next(filter(None, mixes), None)
        patient = self._fruitless < self.space.definition.settings.patience
        refined = self._if_new(self._refined(incumbent, selective=True), "tpe") if patient else None
        return refined or self.combined()

    def combined(self) -> Proposal | None:
        """Propose every phase's best setting together, unless a trial is as fast. Nothing has to run."""
        incumbent, ranked = self.planner.incumbent(), self.ranking()
        if incumbent is None or (ranked and (ranked[0].step_seconds or 0) <= incumbent.seconds * (1 + TIE)):
            return None
        return self._if_new(incumbent.knobs, "combined")

    def score(self, proposal: Proposal, outcome: Outcome) -> TrialRecord:
        """Build a trial's record from what it measured and the phases that it reused."""
        measured = outcome.steps[0] if outcome.steps else {}
        known = measured | proposal.reused
        if Phase.GEN in measured and (seconds := self._generation_seconds(proposal.knobs)):
            # Generation is the noisiest phase, and its noise must not choose between layouts.
            known[Phase.GEN] = known[Phase.GEN].model_copy(update={"seconds": seconds})
        phases = {phase: known[phase] for phase in self.space.phases if phase in known}
        status, cause, failed_phase = judge(outcome, thrash_fails=proposal.origin != "baseline")
        seconds = sum(result.seconds for result in phases.values()) if status in ("ok", "pruned") else None
        peaks = [result.peak_gib for result in phases.values()]
        return TrialRecord(
            number=len(self.trials),
            knobs=proposal.knobs,
            status=status,
            cause=cause,
            failed_phase=failed_phase,
            start_seconds=outcome.start_seconds,
            origin=proposal.origin,
            phases=phases,
            reused=list(proposal.reused),
            predicted_gib=proposal.predicted_gib,
            step_seconds=seconds,
            throughput=self._tokens_a_gpu / seconds if seconds else None,
            peak_gib=highest(peaks if seconds else [*peaks, outcome.peak_gib]) or outcome.peak_gib,
            need_gib=highest([result.need_gib for result in phases.values()]) if seconds else None,
            host_gib=highest([result.host_gib for result in phases.values()]),
            disturbed=outcome.disturbed,
        )

    def tell(self, trial: TrialRecord) -> None:
        """Learn from a finished trial."""
        before = self.planner.incumbent() if trial.origin == "tpe" else None
        self.trials.append(trial)
        self.observations.learn(trial)
        self.costs.refit()
        if before and (after := self.planner.incumbent()):
            gained = after.seconds < before.seconds * (1 - WORTH_A_TRIAL)
            self._fruitless = 0 if gained else self._fruitless + 1

    def recall(self, study: StudyRecord) -> None:
        """Learn what a stored study has shown. A confirmation run counts only if it failed."""
        for trial in study.trials:
            self.tell(trial)
        for check in study.checks:
            self.observations.learn_check(study.trials[check.trial].knobs, check)
        for record in study.finals:
            if record.status != "ok":
                self.observations.learn_failure(study.trials[record.trial].knobs, record)

    def ranking(self) -> list[TrialRecord]:
        """The trials that still count as fitting, best first. Among ties, the lower peak wins."""
        fitting = [
            trial for trial in self.trials if trial.status == "ok" and self.planner.measured(trial.knobs)
        ]
        tie = min((trial.step_seconds or 0 for trial in fitting), default=0) * (1 + TIE)
        return sorted(
            fitting, key=lambda t: (max(tie, t.step_seconds or 0), t.need_gib or 0, t.peak_gib or 0)
        )

    def _generation_seconds(self, knobs: Knobs) -> float | None:
        """An earlier generation time from any engine that does the same work, under any layout."""
        work, measured = self.costs.generation(knobs), self.observations.results[Phase.GEN].values()
        return next((m.result.seconds for m in measured if self.costs.generation(m.knobs) == work), None)

    def _toward_a_fit(self) -> Proposal | None:
        """While nothing has fitted, propose a config that is predicted to fit, or else the leanest."""
        least = self.trials[0].status != "ok"
        if proposal := self._if_new(self.planner.first_fit(keep=least), "least change" if least else "model"):
            return proposal
        need, knobs = self.planner.closest()
        possible = all(self.observations.possible(phase, knobs) for phase in self.space.phases)
        if possible and need <= self.observations.limits.usable_gib * BENEFIT_OF_DOUBT:
            return self._if_new(self.planner.runnable(knobs), "leanest")
        return None

    def _refined(self, incumbent: Combination, *, selective: bool) -> Knobs | None:
        """A new setting from TPE for each phase; if ``selective``, only one that might shorten the step."""
        knobs, observations, relative = incumbent.knobs, self.observations, self.costs.relative
        new_engine = not selective and len(self.trials) % ENGINE_EVERY == 0
        for phase in self.planner.order:
            if not self.space.owned(phase) or (phase == Phase.GEN and not new_engine):
                continue
            if selective and incumbent.phases[phase].seconds * CONTENDER < incumbent.seconds * TIE:
                continue
            bound = relative(phase, knobs) * (1 + CONTENDER * (1 if selective else 3))
            for setting in suggestions(observations, phase, knobs, (self.seed + len(self.trials)) % 2**32):
                new = not observations.tested(phase, setting) and relative(phase, setting) <= bound
                if selective and new:  # the same micro-batches under another name would only measure noise
                    plain = self.planner.chooser.batched_as(phase, setting, knobs)
                    new = plain is None or not observations.tested(phase, plain)
                if new and all(observations.allows(other, setting) for other in self.space.phases):
                    knobs = setting
                    break
        return self.planner.runnable(knobs) if self.planner.untested(knobs) else None

    def _anything_untested(self, incumbent: Combination) -> Knobs | None:
        """Return any config with an untested phase, preferring the changes that cost least to try."""
        free = [phase for phase in self.planner.order if phase != Phase.GEN and self.space.owned(phase)]
        for group in (free, [Phase.GEN]):
            for layout in [{}, *self.planner.layouts]:
                if (knobs := self.planner.plan(incumbent.knobs | layout)) is None:
                    continue
                for phase in [] if self.planner.untested(knobs) else group:
                    knobs = self.planner.chooser.any_untested(phase, knobs) or knobs
                if self.planner.untested(knobs) and (found := self.planner.runnable(knobs)):
                    return found
        return None

    def _if_new(self, knobs: Knobs | None, origin: str) -> Proposal | None:
        """Propose the config unless it has been tried. One that crashed or hung gets a second try.

        The baseline does not, because the trial runner has already repeated it.
        """
        same = [trial for trial in self.trials if trial.knobs == knobs and trial.status != "interrupted"]
        new = not same or (len(same) == 1 and same[0].number and same[0].status in BROKEN)
        return self._proposal(knobs, origin) if knobs is not None and new else None

    def _proposal(self, knobs: Knobs, origin: str) -> Proposal:
        known = {phase: self.observations.known(phase, knobs) for phase in self.space.phases}
        to_measure = tuple(phase for phase, result in known.items() if not result)
        limits = {}
        if incumbent := self.planner.incumbent():
            moved = self.space.layout(knobs) != self.space.layout(incumbent.knobs)
            slack = incumbent.seconds * (HOPELESS - 1) if moved else 0.0
            passes = [phase for phase in to_measure if phase in BATCHING_KEYS and self.space.owned(phase)]
            limits = {phase: incumbent.phases[phase].seconds * HOPELESS + slack for phase in passes}
        reused = {phase: result for phase, result in known.items() if result}
        return Proposal(knobs, origin, reused, to_measure, limits, self.observations.predict(knobs))


def judge(outcome: Outcome, *, thrash_fails: bool = True) -> tuple[Status, str, str | None]:
    """Return an outcome's status, cause and failed phase. Allocator thrash counts as out of memory."""
    if outcome.status != "ok":
        return outcome.status, outcome.cause, outcome.failed_phase
    results = [item for step in outcome.steps for item in step.items()]
    for phase, result in results:
        if thrash_fails and result.retries > MAX_RETRIES:
            return "oom", f"Allocator thrash: its cache was flushed {result.retries} times in {phase}.", phase
    if slow := [phase for phase, result in results if result.gave_up]:
        return "pruned", f"Stopped early: {', '.join(slow)} was far slower than in the best trial.", None
    return "ok", "", None


def highest(figures: list[float | None]) -> float | None:
    """The largest of the figures that are known, or None."""
    return max((figure for figure in figures if figure is not None), default=None)
