"""The user's keys that have no effect here, which an export hands back to verl 0.9.1."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from trainer.config.interpolation import as_text, is_environment_reference
from trainer.config.keys import ACTOR, MODEL, ROLLOUT, lineage
from trainer.config.load import Job
from trainer.config.roles import engine_spec
from trainer.config.schema import Config
from trainer.config.secrets import MASK, mask_assignments, redact
from trainer.config.sources import hydra_literal, leaves
from trainer.config.verl.algorithms import Change
from trainer.config.verl.spellings import current_name

#: Sections that take any key. So does each whose default in verl is an empty mapping.
_OPEN_SECTIONS = {"hydra", "ray_kwargs", "override_optimizer_config"}
_LOGIN = re.compile(r"://[^/\s]*@")  # in a URL
_MODEL_LENGTH = f"{ROLLOUT}.max_model_len"


@cache
def verl_defaults() -> dict[str, Any]:
    """Each key of verl 0.9.1, with its default."""
    return json.loads(Path(__file__).with_name("defaults.json").read_text())["keys"]


def keys_to_keep(job: Job) -> dict[str, Any]:
    """The job's ignored keys in a form that is safe to store, without those that have verl's default.

    A reference to the environment stays as it was written, and a literal secret is masked.
    """
    written = (leaf for item in job.written.values.items() for leaf in leaves(*item))
    references = {current_name(key): value for key, value in written if is_environment_reference(value)}
    kept = {}
    for key, value in job.ignored.items():
        if key not in verl_defaults() or verl_defaults()[key] != value:
            assignment = f"{key}={hydra_literal(value)}"
            secret = redact(mask_assignments(assignment), job.config) != assignment or _LOGIN.search(
                assignment
            )
            kept[key] = references.get(key, MASK if secret else as_text(value))
    return kept


def usable_keys(config: Config, kept: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Those of the kept keys that verl can be given, and notes on the rest."""
    usable, left_out = {}, dict[str, list[str]]()
    for key, value in kept.items():
        if reason := _why_unusable(config, key, value):
            left_out.setdefault(reason, []).append(key)
        else:
            usable[key] = value
    return usable, [f"Left out, because {reason}: {', '.join(keys)}." for reason, keys in left_out.items()]


def memory_switches(config: Config, kept: Mapping[str, Any]) -> Iterator[Change]:
    """The values that keys with no effect here need in verl, for the tuned settings to fit there."""
    sleeps = (f"{ROLLOUT}.free_cache_engine", f"{ROLLOUT}.enable_sleep_mode")
    if awake := [key for key in sleeps if kept.get(key) is False]:
        yield "The settings fit only if the engine sleeps while verl trains", dict.fromkeys(awake, True)
    entropy = f"{ACTOR}.calculate_entropy"
    if kept.get(entropy) and not config.value(f"{MODEL}.use_fused_kernels"):
        yield (
            "Without fused kernels, verl's logged entropy takes copies of the logits",
            {entropy: False},
        )
    engine, rank = engine_spec(config), config.actor_rollout_ref.model.lora_rank
    if rank > engine.verl_adapter_rank:
        fact = f"In verl, {engine.title} cannot both serve this adapter and sleep without its weights"
        yield fact, {f"{MODEL}.lora.merge": True}
    if engine.verl_needs_model_length and _MODEL_LENGTH not in kept:
        fact = "verl would size the engine for the model's whole context, which the cache may not hold"
        yield fact, {_MODEL_LENGTH: config.max_sequence_length}


def _why_unusable(config: Config, key: str, value: Any) -> str | None:
    if value == MASK:
        return "a study stores no secrets, so add these yourself"
    if (key, value) == (f"{ROLLOUT}.mode", "sync"):
        return "verl 0.9.1 refuses this value"
    if key == "trainer.use_v1" and config.algorithm.filter_groups.enable:
        return "verl's older trainer has no dynamic sampling"
    known = verl_defaults()
    is_open = _OPEN_SECTIONS & {*key.split(".")[:-1]} or any(known.get(above) == {} for above in lineage(key))
    return None if key in known or is_open else "the config of verl 0.9.1 does not list these keys"
