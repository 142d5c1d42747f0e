"""A study folder's format: all that reports, exports and notebooks read, with no database needed."""

import csv
import io
import json
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from trainer.config.rehearsal import LogNormal
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.files import replace_file
from tuner.trials.protocol import PhaseResult, Status

FORMAT_VERSION = 1

SUMMARY_FILE = "summary.json"
TRIALS_FILE = "trials.json"
TABLE_FILE = "trials.csv"
LENGTHS_FILE = "lengths.json"
BEST_FILE = "best.yaml"
DATABASE_FILE = "study.db"

Value = bool | int | float | None
#: Full config keys and their values. ``job.with_values(knobs)`` is the whole config.
Knobs = dict[str, Value]
State = Literal["running", "interrupted", "finished", "nothing_fits", "failed"]
#: ``faster``          the winner beats the user's settings by more than the noise
#: ``keep``            it does not, so ``best.yaml`` holds the user's settings
#: ``no_baseline``     the user's settings do not run, so there is no gain to state
#: ``baseline_unsafe`` they run, but not in the worst case with the headroom: the winner stands at any gain
Verdict = Literal["faster", "keep", "no_baseline", "baseline_unsafe"]


class Hardware(BaseModel):
    device: Literal["cuda", "cpu"]
    name: str  # the model of the card that was measured
    count: int  # ranks that really ran: 1 under emulation
    memory_kind: Literal["nvml", "resident"]
    card_gib: float | None  # of the target card; on CPU, the cap on a rank if there is one
    headroom_gib: float  # withheld from every trial but the first
    host_gib: float

    @property
    def usable_gib(self) -> float | None:
        return None if self.card_gib is None else self.card_gib - self.headroom_gib


class Method(BaseModel):
    """What stood in for the real thing."""

    random_weights: bool = False
    emulated: bool = False  # rank 0 ran alone, so the network was not measured
    gpu_memory_gib: float | None = None  # a smaller card, made by withholding the difference
    lengths: Literal["rollout", "assumed"] = "assumed"  # of the responses
    tokens: int = 0  # prompt plus response tokens of a step
    notes: list[str] = []  # the same and more, as sentences for a reader


class Contents(BaseModel):
    """What the job's paths held, since files can change under the same name."""

    shapes: dict[str, dict[str, bool | int]]  # of each role's model
    data: str  # a hash of the training rows; empty if the job has no files


class SpaceRecord(BaseModel):
    name: str
    values: dict[str, list[Value]]  # each searched key, and what it may be for this job
    phases: dict[str, list[str]]  # the phases whose time or memory each key changes
    response_length: LogNormal | None = None  # the distribution that the space states


class TrialRecord(BaseModel):
    """Trial 0 is the user's own settings, with no headroom withheld."""

    number: int
    knobs: Knobs  # every searched key
    status: Status
    cause: str = ""
    failed_phase: str | None = None
    seconds: float = 0.0  # wall time
    start_seconds: float = 0.0  # of ``seconds``: starting workers and building models
    origin: str = ""  # what proposed it: baseline, least change, leanest, model, tpe, grid or combined
    phases: dict[str, PhaseResult] = {}  # at the job's real batch; after a failure, those that ended
    reused: list[str] = []  # of ``phases``: measured by an earlier trial with the same inputs
    predicted_gib: dict[str, float] = {}  # the memory model's need for each phase, before the trial
    step_seconds: float | None = None  # the phases' sum, if all are known
    throughput: float | None = None  # tokens a second and GPU
    peak_gib: float | None = None
    need_gib: float | None = None
    host_gib: float | None = None
    disturbed: bool = False  # another process used the card, also when the trial was repeated
    log: str = ""  # relative to the study's folder


class CheckRecord(BaseModel):
    """One trial's config in the worst case, in a fresh process."""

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
    seconds: float
    phases: dict[str, PhaseResult]


class FinalRecord(BaseModel):
    """One trial's config, timed as whole steps in turn with the others. Trial 0 is the baseline."""

    trial: int
    repeats: list[Repeat] = []
    status: Status = "ok"
    cause: str = ""
    failed_phase: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(repeat.seconds for repeat in self.repeats)


class Measured(BaseModel):
    """A config's step at the job's real batch, on the study's lengths."""

    trial: int
    step_seconds: float
    throughput: float
    phases: dict[str, PhaseResult]
    repeats: int  # whole steps behind these medians; 0: they are a trial's scaled figures
    peak_gib: float | None = None
    need_gib: float | None = None
    wait_share: float = 0.0  # of the step: waiting for other ranks, outside FSDP2, Ulysses and vLLM


class Result(BaseModel):
    verdict: Verdict
    knobs: Knobs  # every searched key, as in ``best.yaml``
    changed: Knobs  # those that differ from the user's
    best: Measured  # what ``best.yaml`` holds: the baseline, under ``keep``
    baseline: Measured | None = None
    gain: float | None = None  # the fastest finalist's throughput ÷ the baseline's: 1.1 is 10% faster
    spread: float | None = None  # the noise: the gain is ``gain ± spread``
    #: The two engines do the same work, so both steps count generation at its median over all their repeats.
    pooled_generation: bool = False
    predicted_step_seconds: float
    predicted_peak_gib: dict[str, float | None]
    worst_case_need_gib: float | None = None  # from the check that ``best.yaml`` passed


class Summary(BaseModel):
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
    job: Config  # the user's own settings
    inputs: Contents | None = None
    result: Result | None = None  # only when ``finished``
    checks: list[CheckRecord] = []
    finals: list[FinalRecord] = []


class StudyRecord(Summary):
    trials: list[TrialRecord] = []

    @property
    def best_config(self) -> Config | None:
        return self.job.with_values(self.result.knobs) if self.result else None

    @property
    def unsafe(self) -> set[int]:
        """The trials that have failed a worst-case check."""
        return {check.trial for check in self.checks if check.status != "ok"}

    @property
    def failed_late(self) -> bool:
        """Whether a config has passed its trial, and then failed a check or the finals."""
        return bool(self.unsafe) or any(final.status != "ok" for final in self.finals)

    @property
    def best_trial(self) -> TrialRecord | None:
        """The emitted trial, or else the fastest so far that no worst-case check has failed."""
        if self.result:
            return self.trials[self.result.best.trial]
        fitting = [t for t in self.trials if t.status == "ok" and t.number not in self.unsafe]
        return max(fitting, key=lambda trial: trial.throughput or 0.0, default=None)


def load_study(folder: str | Path) -> StudyRecord:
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


def save_study(folder: Path, study: StudyRecord) -> None:
    """Replace each file atomically. The summary names trials, so they are written first."""
    rows = ",\n".join(trial.model_dump_json() for trial in study.trials)
    replace_file(folder / TRIALS_FILE, f'{{"format_version": {FORMAT_VERSION}, "trials": [\n{rows}\n]}}\n')
    replace_file(folder / TABLE_FILE, _table(study))
    replace_file(folder / SUMMARY_FILE, study.model_dump_json(indent=1, exclude={"trials"}) + "\n")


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


_COLUMNS = (
    *("number", "status", "seconds", "throughput", "step_seconds", "peak_gib", "need_gib", "host_gib"),
    *("origin", "failed_phase", "cause"),
)


def _table(study: StudyRecord) -> str:
    rows = [_row(trial, study.hardware.memory_kind) for trial in study.trials]
    columns = dict.fromkeys([*_COLUMNS, "memory_kind", *study.space.values, *(c for r in rows for c in r)])
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _row(trial: TrialRecord, memory_kind: str) -> Mapping[str, object]:
    row = {column: getattr(trial, column) for column in _COLUMNS} | {"memory_kind": memory_kind}
    row |= trial.knobs
    for name, phase in trial.phases.items():
        row |= {f"seconds/{name}": phase.seconds, f"peak_gib/{name}": phase.peak_gib}
    return {column: _cell(value) for column, value in row.items()}


def _cell(value: object) -> object:
    """One line a trial, and no text that a spreadsheet would run as a formula."""
    if isinstance(value, float):
        return round(value, 4)
    if isinstance(value, str):
        text = " ".join(value.split())
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
    return value
