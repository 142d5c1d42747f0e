"""What a study is of, and what it runs on."""

import dataclasses
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.errors import InputError
from tuner.hardware import host_memory_gib, visible_cards
from tuner.records import Contents, Hardware, Method, StudyRecord
from tuner.search.evidence import Limits
from tuner.space.definition import Settings
from tuner.space.space import Space

_PACKAGES = ("tuner", "torch", "transformers", "vllm", "liger-kernel", "optuna")
#: The share of the host's memory that the workers may plan to fill.
_HOST_SHARE = 0.9


def find_hardware(job: Config, rehearsal: Rehearsal, settings: Settings) -> Hardware:
    card_gib, name = rehearsal.gpu_memory_gib, platform.machine() + " CPU"
    if job.trainer.device == "cuda":
        cards = visible_cards()[: 1 if rehearsal.emulate else job.trainer.n_gpus_per_node]
        smallest = min((round(card.total_gib, 2) for card in cards), default=None)
        if smallest and card_gib and card_gib > smallest:
            raise InputError(f"--gpu-memory {card_gib:g} is more than this card has: {smallest:g} GiB.")
        if not (card_gib := card_gib or smallest):
            raise InputError("NVML is missing, so the card's size is unknown. Give it with --gpu-memory.")
        name = ", ".join(sorted({card.name for card in cards})) or "unknown GPU"
    headroom = round(settings.headroom_gib(card_gib), 3) if card_gib else 0.0
    if card_gib and headroom >= card_gib:
        raise InputError(f"The space's headroom of {headroom:g} GiB leaves nothing of {card_gib:g} GiB.")
    return Hardware(
        device=job.trainer.device,
        name=name,
        count=1 if rehearsal.emulate else job.world_size,
        memory_kind="nvml" if job.trainer.device == "cuda" else "resident",
        card_gib=card_gib,
        headroom_gib=headroom,
        host_gib=round(host_memory_gib(), 1),
    )


def limits_of(study: StudyRecord) -> Limits:
    host, ranks = study.hardware.host_gib * _HOST_SHARE, study.job.trainer.n_gpus_per_node
    if study.method.emulated:
        host *= ranks  # the memory model sums over a node's ranks, and only one of them runs here
    return Limits(study.hardware.usable_gib or host / ranks, host)


def new_study(
    name: str, command: str, space: Space, rehearsal: Rehearsal, hardware: Hardware, data: str = ""
) -> StudyRecord:
    """``data`` is the fingerprint of the user's training rows."""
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
    return StudyRecord(
        name=name,
        command=command,
        versions=versions,
        hardware=hardware,
        method=method,
        space=space.record(),
        job=space.job,
        inputs=Contents(
            shapes={role: dataclasses.asdict(shape) for role, shape in space.ranges.shapes.items()}, data=data
        ),
    )


def _stand_ins(job: Config, rehearsal: Rehearsal) -> list[str]:
    notes = []
    if rehearsal.random_weights:
        notes.append("Weights and rewards are random.")
    if rehearsal.emulate:
        notes.append(
            f"Rank 0 of {job.world_size} is emulated: the network is not measured, knobs that trade "
            "communication keep your values, and host memory is that of one rank."
        )
    if job.trainer.device == "cpu":
        notes.append("On CPU, memory is a rank's resident size.")
    elif rehearsal.gpu_memory_gib:
        notes.append(f"A card of {rehearsal.gpu_memory_gib:g} GiB is made by withholding the difference.")
    return notes
