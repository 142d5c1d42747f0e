"""What the search asks of its workers, and what comes back."""

from typing import Literal

from pydantic import BaseModel, Field, PositiveFloat

from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.config.schema import Config
from tuner.estimate.time.rates import Links
from tuner.estimate.time.results import CommunicationTime, GenerationReplay

Status = Literal["ok", "pruned", "oom", "host_oom", "timeout", "error", "interrupted"]
#: The failures that say nothing about memory, and that may be the machine's and not the config's.
BROKEN = ("error", "timeout")


class TrialRequest(BaseModel):
    """One piece of work for every rank.

    ``trial``    warm up on the fullest micro-batch that the config allows, then time ``phases`` in a
                 partial pass and scale to the whole batch; model generation from short timings
    ``steps``    time ``steps`` whole steps, or ``part`` of each, after any warm-up that the workers need
    ``check``    the worst case: maximum lengths, the engine woken after an update, validation, saving
    ``lengths``  one real rollout, to learn the job's lengths
    """

    kind: Literal["trial", "steps", "check", "lengths"]
    config: Config
    rehearsal: Rehearsal
    headroom_gib: float = 0.0  # withheld from the GPU meanwhile
    phases: tuple[str, ...] | None = None  # None: all of them
    #: A phase whose first micro-batches project to more seconds than this is not timed further.
    give_up_after: dict[str, float] = {}
    steps: int = 1
    part: float = Field(1.0, gt=0, le=1)  # below 1, of each pass; generation is then modelled as in a trial
    rollout_seconds: PositiveFloat | None = None  # for ``lengths``: generate only what fits in this time
    links: Links = Links()  # from which emulation projects communication
    time_limit: float | None = None  # seconds after which it is cut short, as ``interrupted``


class PhaseResult(BaseModel):
    """One phase at the job's real batch: the slowest rank's time and the fullest rank's memory.

    Memory excludes what is withheld, so it reads as it would on the target GPU. On CPU, ``peak_gib``
    and ``need_gib`` are a rank's resident size. A figure that could not be read is None.
    """

    seconds: float
    offload_seconds: float = 0.0  # of ``seconds``: moves to and from the host
    wait_seconds: float = 0.0  # of ``seconds``: waiting for other ranks
    peak_gib: float | None = None  # NVML; includes torch's cache, which grows into free memory
    need_gib: float | None = None  # required memory: torch's allocated peak, plus what is not torch's
    allocated_gib: float | None = None
    reserved_gib: float | None = None
    retries: int = 0  # times that the allocator flushed its cache to satisfy a request
    host_gib: float | None = None  # resident size, summed over a node's ranks
    #: The fraction of the phase's tokens that was timed. For a modelled generation, the time that its timings
    #: took as a fraction of its seconds, which can exceed 1.
    share: float = 1.0
    gave_up: bool = False
    node_host_gib: float | None = None  # ``host_gib`` of the whole node, with any emulated ranks
    #: The collectives of a job with several ranks. What is not hidden of them is part of ``seconds``.
    communication: CommunicationTime | None = None
    generation: GenerationReplay | None = None  # of ``gen`` in a trial


class Outcome(BaseModel):
    """How a request ended. Phases that finished before a failure are kept."""

    status: Status
    cause: str = ""
    failed_phase: str | None = None  # a phase, or ``start``, ``testing`` or ``save_checkpoint``
    steps: list[dict[str, PhaseResult]] = []  # one entry, except for the kind ``steps``
    step_seconds: list[float] = []  # wall time of each whole step, for the kind ``steps``
    lengths: Lengths | None = None
    lengths_note: str = ""  # a sentence on what ``rollout_seconds`` left out, if anything
    peak_gib: float | None = None  # seen from outside, so a failure has one too
    start_seconds: float = 0.0  # spent starting workers and building models
    disturbed: bool = False  # another process used the GPU meanwhile
