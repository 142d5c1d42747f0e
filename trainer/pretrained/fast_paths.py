"""What a job does about the fast paths that one of its models cannot use."""

from collections.abc import Iterator
from dataclasses import replace

from trainer.config.roles import RoleConfig, roles
from trainer.config.rules import ROLE_SECTIONS
from trainer.config.schema import Config
from trainer.pretrained.model_config import model_fields
from trainer.specs.families import Shape
from trainer.specs.phases import RoleName

#: The switches of a model that are off where its family lacks them, with what it does instead.
_SWITCHES = {
    "use_remove_padding": "runs padded",
    "share_prompts": "shares no prompts",
    "use_liger": "runs unfused",
}
_ULYSSES = "ulysses_sequence_parallel_size"


def as_run(role: RoleConfig, shape: Shape) -> RoleConfig:
    """The role's settings with the switches off that its model cannot use."""
    off = {name: False for name in _SWITCHES if shape.lacks(name)}
    return replace(role, model=role.model.model_copy(update=off)) if off else role


def fast_path_problems(config: Config, shapes: dict[RoleName, Shape]) -> Iterator[str]:
    """The settings that cannot be switched off silently, because the job's memory depends on them."""
    for name, role in roles(config).items():
        if role.ulysses > 1 and (reason := shapes[name].lacks(_ULYSSES)):
            yield f"{ROLE_SECTIONS[name][0]}.{_ULYSSES} must be 1, because {reason}."


def model_notes(config: Config, shapes: dict[RoleName, Shape]) -> list[str]:
    """Where a model runs otherwise than the job or its own config says."""
    notes = []
    for name, role in roles(config).items():
        model, fields = role.model, model_fields(role.model, use_preset=True)
        for switch, instead in _SWITCHES.items():
            applies = switch != "use_liger" or config.trainer.device == "cuda"
            if applies and getattr(model, switch) and (reason := shapes[name].lacks(switch)):
                notes.append(f"{model.path} {instead} in spite of {switch}, because {reason}.")
        dropouts = [key for key, value in fields.items() if key.endswith(("dropout", "pdrop")) and value]
        if role.learner and dropouts:
            notes.append(f"{model.path} trains without dropout, in spite of its {', '.join(dropouts)}.")
        if role.learner and fields.get("output_router_logits"):
            notes.append(
                f"{model.path} trains without a balancing loss, in spite of its output_router_logits."
            )
    return list(dict.fromkeys(notes))
