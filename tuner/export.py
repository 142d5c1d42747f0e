"""Export a study's best config as a job file or as overrides for verl."""

import shlex
from pathlib import Path

from trainer.config.keys import MODEL
from trainer.config.load import dump_config, load_job
from trainer.config.roles import roles
from trainer.config.schema import Config
from trainer.config.secrets import MASK, secret_values, with_secrets_of
from trainer.config.verl.differences import for_models
from trainer.config.verl.export import changed_overrides, describe_changes, refuse_beyond_verl, verl_overrides
from trainer.errors import InputError
from trainer.pretrained.adapter import adapter_of
from trainer.pretrained.model_config import load_shape
from trainer.specs.families import Shape
from trainer.specs.formats import restored_shape
from trainer.specs.phases import RoleName
from tuner.coupling import lower_to_fit, undo_coupled
from tuner.estimate.memory.verl import VerlMemoryModel
from tuner.records import BEST_FILE, StudyRecord, load_study

_CAVEAT = (
    "These settings were measured on tuner's trainer, and verl's memory use is estimated. "
    "Try a few steps in verl before a long run."
)


def export_yaml(folder: Path) -> str:
    """Return the best config of the study in ``folder`` as a job file, secrets included."""
    return dump_config(_with_secrets(_winner(load_study(folder), folder), folder))


def export_verl(folder: Path, *, changed_only: bool = False) -> tuple[list[str], list[str]]:
    """Return the best config as shell-quoted overrides for verl, and notes to read before using them.

    With ``changed_only`` they are for appending to the verl script that the study's job came from.
    """
    study = load_study(folder)
    winner, kept = _winner(study, folder), study.source.no_effect if study.source else {}
    if not changed_only:
        refuse_beyond_verl(winner)  # before any memory is estimated for it
    config, undone = _suited_to_verl(study, winner)
    if changed_only:
        overrides, notes = changed_overrides(study.job, config, kept)
    else:
        overrides, notes = verl_overrides(_with_secrets(config, folder), study.space.values, kept)
    if not overrides:
        return [], [
            *undone,
            *notes,
            "Keep your script as it is: the study changes nothing that verl can use.",
        ]
    if study.hardware.device == "cpu":
        notes.append("The study ran on a CPU, so it says nothing about what fits on a GPU.")
    return [shlex.quote(override) for override in overrides], [_CAVEAT, *undone, *notes]


def _suited_to_verl(study: StudyRecord, config: Config) -> tuple[Config, list[str]]:
    """The winner without the trades that verl cannot make, and lowered until it is estimated to fit there."""
    job_fits = study.result is not None and study.result.verdict in ("faster", "keep")
    config, undone = undo_coupled(study.job, config, job_fits=job_fits)
    shapes, hardware = _shapes(study), study.hardware
    config, changes = for_models(config, shapes)
    model = config.actor_rollout_ref.model
    if (adapter := adapter_of(model, shapes["actor"])) and adapter.rank != model.lora_rank:
        rank = {f"{MODEL}.lora_rank": adapter.rank}  # at 0, verl would train all of the base model instead
        config = config.with_values(rank)
        changes.append(("verl needs to be told the rank of the adapter at lora_adapter_path", rank))
    lowered: list[str] = []
    if hardware.device == "cuda" and hardware.card_gib and hardware.usable_gib:
        config, lowered = lower_to_fit(
            config, VerlMemoryModel(shapes, hardware.card_gib), hardware.usable_gib
        )
    return config, [*undone, *describe_changes(changes), *lowered]


def _shapes(study: StudyRecord) -> dict[RoleName, Shape]:
    """The shapes that the study stores, or else those of the models' own files."""
    stored = study.inputs.shapes
    return {
        name: (restored_shape(stored[name]) if name in stored else None) or load_shape(role.model)
        for name, role in roles(study.job).items()
    }


def _winner(study: StudyRecord, folder: Path) -> Config:
    if config := study.best_config:
        return config
    if study.state in ("running", "interrupted"):
        raise InputError(f"The study in {folder} has not finished. Resume it with: {study.command}")
    raise InputError(f"The study in {folder} found no config to export. {study.message}".strip())


def _with_secrets(config: Config, folder: Path) -> Config:
    """The config with the secrets that the summary masks. Only ``best.yaml`` holds them."""
    if not (needed := _masked_keys(config)):
        return config
    file = folder / BEST_FILE
    try:
        config = with_secrets_of(config, load_job(file, []).config)
    except InputError as error:
        raise InputError(f"The export needs {needed}, which only {file} holds. {error}") from error
    if missing := _masked_keys(config):
        raise InputError(f"The export needs {missing}, and {file} no longer holds it.")
    return config


def _masked_keys(config: Config) -> str:
    return ", ".join(key for key, value in secret_values(config).items() if value == MASK)
