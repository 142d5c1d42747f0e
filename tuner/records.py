"""A study folder's format: all that reports, exports and notebooks read, with no database needed."""

import json
import shlex
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from trainer.config.rehearsal import LogNormal
from trainer.config.schema import Config
from trainer.config.secrets import masked, masked_argument, redact
from trainer.errors import InputError
from tuner.estimate.time.rates import Links
from tuner.space.declaration import Knobs, Value
from tuner.trials.protocol import PhaseResult, Status

FORMAT_VERSION = 1

SUMMARY_FILE = "summary.json"
TRIALS_FILE = "trials.json"
TABLE_FILE = "trials.csv"
LENGTHS_FILE = "lengths.json"
BEST_FILE = "best.yaml"
DATABASE_FILE = "study.db"

State = Literal["running", "interrupted", "finished", "nothing_fits", "failed"]
#: ``faster``          the winner beats the user's settings by more than the noise
#: ``keep``            it does not, or that is not confirmed, so ``best.yaml`` holds the user's settings
#: ``no_baseline``     the user's settings do not run, so there is no gain to state
#: ``baseline_unsafe`` they run, but not in the worst case with the headroom: the winner stands at any gain
Verdict = Literal["faster", "keep", "no_baseline", "baseline_unsafe"]
#: Why the trials ended: no trial was worth its cost, ``--trials`` or ``--budget`` was reached, every config
#: that may fit had been tried, or the trials kept crashing.
Stop = Literal["converged", "trials", "budget", "exhausted", "errors"]
#: ``not_applicable``  the knob does nothing for this job, so it is not in the space
#: ``inactive``        the best config's other knobs leave it no effect
#: ``no_room``         its faster values are predicted not to fit
#: ``no_gain``         no other value is predicted to be faster
#: ``small_gain``      the predicted gain was not worth the cost of a trial
#: ``stopped``         it was worth a trial, but the search ended first
Skipped = Literal["not_applicable", "inactive", "no_room", "no_gain", "small_gain", "stopped"]


class Hardware(BaseModel):
    """The machine that a study ran on, and the memory limit that it tuned for."""

    device: Literal["cuda", "cpu"]
    name: str  # the model of the GPU that was measured
    count: int  # ranks that really ran: 1 under emulation
    memory_kind: Literal["nvml", "resident"]
    card_gib: float | None  # the size of the target GPU; on CPU, the limit per rank if there is one
    headroom_gib: float  # withheld from every trial but the first
    host_gib: float  # of the machine that was measured
    links: Links = Links()  # from which communication is projected
    target_host_gib: float | None = None  # from ``--host-memory``; see ``StudyRecord.target_host_gib``

    @property
    def usable_gib(self) -> float | None:
        return None if self.card_gib is None else self.card_gib - self.headroom_gib


class Method(BaseModel):
    """How a study's measurements differ from a real run, for example by emulation or random weights."""

    random_weights: bool = False
    emulated: bool = False  # rank 0 ran alone, so the network was not measured
    gpu_memory_gib: float | None = None  # a smaller GPU, made by withholding the difference
    lengths: Literal["rollout", "assumed"] = "assumed"  # of the responses
    tokens: int = 0  # prompt plus response tokens of a step
    notes: list[str] = []  # every difference from a real run, as sentences for a reader


class Contents(BaseModel):
    """The identity of a job's models and data, since files can change under the same name."""

    shapes: dict[str, dict[str, bool | int]]  # of each role's model
    data: str  # a hash of the training rows; empty if the job has no files
    rows: int = 0  # the training rows that a run keeps; 0 if they were not counted


class JobSource(BaseModel):
    """How the user wrote the job, which its resolved values do not show."""

    references: list[str] = []  # the keys whose values came from a ``${...}``
    spellings: dict[str, list[str]] = {}  # for each key that the file has under another name, all its names
    no_effect: dict[str, Any] = {}  # the user's keys that only verl reads, with secrets masked


class SpaceRecord(BaseModel):
    """The search space as it was resolved for the study's job."""

    name: str
    values: dict[str, list[Value]]  # each searched key, and what it may be for this job
    phases: dict[str, list[str]]  # the phases whose time or memory each key changes
    response_length: LogNormal | None = None  # the distribution that the space states
    tune_for: str | None = None  # the space's setting. None in an older study, which tuned for this trainer
    checksum: str | None = None  # of what the user chose of the space. None in an older study


class TrialRecord(BaseModel):
    """One trial's knobs and measurements. Trial 0 is the user's own settings, with no headroom withheld."""

    number: int
    knobs: Knobs  # every searched key
    status: Status
    cause: str = ""
    failed_phase: str | None = None
    seconds: float = 0.0  # wall time
    start_seconds: float = 0.0  # of ``seconds``: starting workers and building models
    origin: str = ""  # what proposed it: ``baseline``, the sampler's name, or ``combined``
    phases: dict[str, PhaseResult] = {}  # at the job's real batch; after a failure, those that ended
    reused: list[str] = []  # of ``phases``: measured by an earlier trial with the same inputs
    predicted_gib: dict[str, float] = {}  # each phase's required memory, as predicted before the trial
    step_seconds: float | None = None  # the phases' sum, if all are known
    throughput: float | None = None  # tokens per second per GPU
    peak_gib: float | None = None
    need_gib: float | None = None
    host_gib: float | None = None
    disturbed: bool = False  # another process used the GPU, also when the trial was repeated
    log: str = ""  # relative to the study's folder


class CheckRecord(BaseModel):
    """The worst-case check of one trial's config, which runs in fresh processes."""

    trial: int
    status: Status
    cause: str = ""
    failed_phase: str | None = None
    seconds: float = 0.0
    headroom_gib: float = 0.0
    phases: dict[str, PhaseResult] = {}
    predicted_gib: dict[str, float] = {}
    peak_gib: float | None = None
    need_gib: float | None = None


class Repeat(BaseModel):
    """One step, timed in a confirmation run. If only a part of it ran, the times are scaled to the whole."""

    seconds: float
    phases: dict[str, PhaseResult]
    part: float = 1.0


class ConfirmationRecord(BaseModel):
    """The confirmation runs of one trial's config: whole steps, timed in turn with other configs'."""

    trial: int
    repeats: list[Repeat] = []
    discarded: list[Repeat] = []  # earlier repeats, during which the machine's speed changed
    status: Status = "ok"
    cause: str = ""
    failed_phase: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(repeat.seconds for repeat in self.repeats)


class Measured(BaseModel):
    """The time and memory of a config's step, at the job's real batch size and the study's lengths."""

    trial: int
    step_seconds: float
    throughput: float
    phases: dict[str, PhaseResult]
    repeats: int  # whole steps behind these medians; 0: they are a trial's scaled figures
    peak_gib: float | None = None
    need_gib: float | None = None
    wait_share: float = 0.0  # fraction of the step spent waiting for ranks, outside FSDP2, Ulysses and vLLM


class ChangeReason(BaseModel):
    """What the study's models predict if one changed knob of ``best.yaml`` goes back to the user's value."""

    required: bool  # the config would not fit, or could not run
    saved_seconds: float | None = None  # per step, by the change; None if the config could not run without it
    saved_gib: float | None = None  # of required memory, in the phase where the change saves the most


class Result(BaseModel):
    """The config that a finished study chose, and how it compares with the user's settings."""

    verdict: Verdict
    knobs: Knobs  # every searched key, as in ``best.yaml``
    changed: Knobs  # those that differ from the user's
    best: Measured  # what ``best.yaml`` holds: the baseline, under ``keep``
    baseline: Measured | None = None
    gain: float | None = None  # the fastest candidate's throughput ÷ the baseline's: 1.1 is 10% faster
    spread: float | None = None  # the noise: the gain is ``gain ± spread``
    #: The two engines do the same work, so both steps count generation at its median over all their repeats.
    pooled_generation: bool = False
    #: Set if the gain is not confirmed: how many times faster the phases with no changed setting ran in the
    #: tuned steps. ``baseline``, ``gain`` and ``spread`` are then None.
    machine_drift: float | None = None
    predicted_step_seconds: float
    predicted_peak_gib: dict[str, float | None]
    worst_case_need_gib: float | None = None  # from the check that ``best.yaml`` passed
    host_need_gib: float | None = None  # the host memory that a whole node must have for ``best.yaml``
    confirmed_fraction: float = 1.0  # the part of a step that each confirmation run timed
    reasons: dict[str, ChangeReason] = {}  # for each key in ``changed``


class UntriedKnob(BaseModel):
    """A knob that no trial changed, with the models' prediction for its most promising other value."""

    key: str
    reason: Skipped
    detail: str = ""  # under ``not_applicable``: why, as a clause such as "the job has no critic"
    value: Value = None
    saved_seconds: float | None = None  # per step, against the best config
    need_gib: float | None = None

    @property
    def longer_search_could_help(self) -> bool:
        return self.reason in ("small_gain", "stopped")


class SearchRecord(BaseModel):
    """How the trials were chosen, and what they left open."""

    sampler: str
    stopped: Stop
    importances: dict[str, float] = {}  # Optuna's, by key, largest first; empty with too few trials
    untried: list[UntriedKnob] = []


class StudyRecord(BaseModel):
    """A whole study. ``summary.json`` holds all of it except the trials."""

    format_version: int = FORMAT_VERSION
    name: str
    state: State = "running"
    message: str = ""  # the outcome in words; if nothing fits, what comes closest and what would help
    command: str
    seconds: float = 0.0  # wall time, summed over resumed parts
    versions: dict[str, str]
    hardware: Hardware
    method: Method
    space: SpaceRecord
    job: Config  # the user's own settings; in the file, literal secrets are masked
    source: JobSource | None = None
    inputs: Contents
    result: Result | None = None  # only when ``finished``
    checks: list[CheckRecord] = []
    finals: list[ConfirmationRecord] = []  # the confirmation runs
    search: SearchRecord | None = None  # once the trials have ended
    trials: list[TrialRecord] = []

    @property
    def best_config(self) -> Config | None:
        return self.job.with_values(self.result.knobs) if self.result else None

    @property
    def target_host_gib(self) -> float | None:
        """The host memory of a node of the real job. None if the study ran on a stand-in and was not told."""
        stand_in = self.method.emulated or self.method.gpu_memory_gib is not None
        return self.hardware.target_host_gib or (None if stand_in else self.hardware.host_gib)

    @property
    def unsafe(self) -> set[int]:
        """The trials that have failed a worst-case check."""
        return {check.trial for check in self.checks if check.status != "ok"}

    @property
    def confirmations(self) -> dict[int, ConfirmationRecord]:
        """By trial, the confirmation runs that have not failed."""
        return {record.trial: record for record in self.finals if record.status == "ok"}

    @property
    def verifications(self) -> list[CheckRecord]:
        """The worst-case checks, and each failure in the confirmation runs as one more check that failed."""
        fields = {"trial", "status", "cause", "failed_phase"}
        failed = [CheckRecord(**run.model_dump(include=fields)) for run in self.finals if run.status != "ok"]
        return [*self.checks, *failed]

    @property
    def failed_late(self) -> bool:
        """Whether a config has passed its trial, and then failed a check or the confirmation runs."""
        return any(check.status != "ok" for check in self.verifications)

    @property
    def best_trial(self) -> TrialRecord | None:
        """The emitted trial, or else the fastest so far that no worst-case check has failed."""
        if self.result:
            return self.trials[self.result.best.trial]
        fitting = [t for t in self.trials if t.status == "ok" and t.number not in self.unsafe]
        return max(fitting, key=lambda trial: trial.throughput or 0.0, default=None)


def load_study(folder: str | Path) -> StudyRecord:
    """Read the study in ``folder``. Raise ``InputError`` if it is missing, damaged or of a newer format."""
    folder = Path(folder)
    if not (folder / SUMMARY_FILE).is_file():
        raise InputError(f"{folder} is not a study: it has no {SUMMARY_FILE}.")
    fields = _read(folder / SUMMARY_FILE)
    if (folder / TRIALS_FILE).exists():
        fields["trials"] = _read(folder / TRIALS_FILE).get("trials")
    try:
        study = StudyRecord.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"The study in {folder} is damaged at {where}: {first['msg']}.") from error
    if study.result and study.result.best.trial >= len(study.trials):
        raise InputError(f"The study in {folder} is damaged: {TRIALS_FILE} lacks the winning trial.")
    return study


def without_secrets(study: StudyRecord) -> StudyRecord:
    """A copy that is safe to store or show: the job's secrets are masked, in the job and in every text."""
    job = study.job
    command = _masked_command(study.command, job)

    def with_masked_causes(records: list[Any]) -> list[Any]:
        return [r.model_copy(update={"cause": redact(r.cause, job)}) if r.cause else r for r in records]

    around_command = study.message.split(study.command) if study.command else [study.message]
    texts = {"command": command, "message": command.join(redact(text, job) for text in around_command)}
    causes = {name: with_masked_causes(getattr(study, name)) for name in ("trials", "checks", "finals")}
    return study.model_copy(update={"job": masked(job), **texts, **causes})


def _masked_command(command: str, job: Config) -> str:
    """Mask each argument by itself, since the shell's quoting can break a secret up."""
    try:
        arguments = shlex.split(command)
    except ValueError:
        return redact(command, job)
    safe = [masked_argument(argument, job) for argument in arguments]
    return command if safe == arguments else shlex.join(safe)


def highest(figures: Iterable[float | None]) -> float | None:
    """The largest of the figures that are known, or None."""
    return max((figure for figure in figures if figure is not None), default=None)


def foreign_file_error(file: Path) -> InputError:
    """The error for a file in a study's folder that tuner must not replace."""
    return InputError(
        f"{file} was not written by tuner, or has been edited since, so it is left as it is. "
        "Rename it or move it away, and run the same command again."
    )


def _read(file: Path) -> dict[str, Any]:
    try:
        fields = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {file}: {error}") from error
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{file} is not a study's file: it has no format_version.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{file} has format version {version}, and this tuner reads up to {FORMAT_VERSION}. "
            "It was written by a newer tuner: upgrade to open it."
        )
    return dict(fields)
