"""Describe a new study: its job, its space and the hardware that it runs on."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from trainer.config.keys import FIELDS, lineage
from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.config.sources import Written
from trainer.config.verl.spellings import current_name
from trainer.errors import InputError
from trainer.specs.engines import ENGINES
from trainer.specs.formats import stored_shape
from tuner.hardware import host_memory_gib, list_gpus
from tuner.records import Contents, Hardware, JobSource, Method, SpaceRecord, StudyRecord
from tuner.space.definition import Settings
from tuner.space.space import Space
from tuner.storage.identity import space_checksum

_ENGINE_PACKAGES = tuple(engine.package for engine in ENGINES.values() if engine.package)
_PACKAGES = ("tuner", "torch", "transformers", *_ENGINE_PACKAGES, "liger-kernel", "optuna")


def find_hardware(job: Config, rehearsal: Rehearsal, settings: Settings) -> Hardware:
    """The GPUs or CPUs that the trials run on, and the memory that a config may use there."""
    gpu_gib, name = rehearsal.gpu_memory_gib, platform.machine() + " CPU"
    if job.trainer.device == "cuda":
        gpus = list_gpus()[: 1 if rehearsal.emulate else job.trainer.n_gpus_per_node]
        smallest = min((round(gpu.total_gib, 2) for gpu in gpus), default=None)
        if smallest and gpu_gib and gpu_gib > smallest:
            raise InputError(f"--gpu-memory {gpu_gib:g} is more than this GPU has: {smallest:g} GiB.")
        if not (gpu_gib := gpu_gib or smallest):
            raise InputError("NVML is missing, so the GPU's size is unknown. Give it with --gpu-memory.")
        name = ", ".join(sorted({gpu.name for gpu in gpus})) or "unknown GPU"
    headroom = round(settings.headroom_gib(gpu_gib), 3) if gpu_gib else 0.0
    if gpu_gib and headroom >= gpu_gib:
        raise InputError(f"The space's headroom of {headroom:g} GiB leaves nothing of {gpu_gib:g} GiB.")
    return Hardware(
        device=job.trainer.device,
        name=name,
        count=1 if rehearsal.emulate else job.world_size,
        memory_kind="nvml" if job.trainer.device == "cuda" else "resident",
        card_gib=gpu_gib,
        headroom_gib=headroom,
        host_gib=round(host_memory_gib(), 1),
    )


def job_source(written: Written) -> JobSource:
    """Which keys of a job are references, and which its file spells in an older way."""
    names: dict[str, list[str]] = {}
    for key in written.file_keys:
        names.setdefault(current_name(key), []).append(key)
    spellings = {key: spelt for key, spelt in names.items() if set(spelt) != {key}}
    referring = {current_name(key) for key, value in written.values.items() if "${" in str(value)}
    # A reference may stand for a whole section, or for a micro-batch size over all GPUs.
    references = [key for key in FIELDS if referring & {*lineage(key), key.removesuffix("_per_gpu")}]
    return JobSource(references=references, spellings=spellings)


def new_study(name: str, command: str, space: Space, rehearsal: Rehearsal, hardware: Hardware) -> StudyRecord:
    """A study with no trials yet. The caller adds its ``source``, and what identifies its training rows."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    method = Method(
        random_weights=rehearsal.random_weights,
        emulated=rehearsal.emulate,
        gpu_memory_gib=rehearsal.gpu_memory_gib,
        notes=[*_stand_ins(space.job, rehearsal), *space.notes],
    )
    shapes = {role: stored_shape(shape) for role, shape in space.ranges.shapes.items()}
    return StudyRecord(
        name=name,
        command=command,
        versions=versions,
        hardware=hardware,
        method=method,
        space=SpaceRecord(
            name=space.definition.name,
            values={key: list(values) for key, values in space.values.items()},
            phases={key: space.phases_of(key) for key in space.values},
            response_length=space.definition.settings.response_length,
            tune_for=space.definition.settings.tune_for,
            checksum=space_checksum(space.definition),
        ),
        job=space.job,
        inputs=Contents(shapes=shapes, data=""),
    )


def _stand_ins(job: Config, rehearsal: Rehearsal) -> list[str]:
    """A sentence for each way in which the trials differ from the real job."""
    notes = []
    if rehearsal.random_weights:
        notes.append("Weights and rewards are random.")
    if rehearsal.emulate:
        notes.append(
            f"Rank 0 of {job.world_size} is emulated. Its memory and compute are measured, and its "
            "communication is projected from counted bytes and the speed of the links."
        )
    if job.trainer.device == "cpu":
        notes.append("On CPU, memory is a rank's resident size.")
    elif rehearsal.gpu_memory_gib:
        notes.append(f"A GPU of {rehearsal.gpu_memory_gib:g} GiB is made by withholding the difference.")
    return notes
