"""The rules between a job and its models' configs."""

import logging
from collections.abc import Iterator

from trainer.config.keys import SCORER
from trainer.config.roles import roles
from trainer.config.rules import longest_sequence, model_section, shape_problems
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.pretrained.adapter import adapter_of
from trainer.pretrained.fast_paths import fast_path_problems, model_notes
from trainer.pretrained.model_config import load_shape, position_limit
from trainer.specs.families import Shape
from trainer.specs.phases import RoleName

log = logging.getLogger(__name__)


def checked_shapes(config: Config) -> dict[RoleName, Shape]:
    """The shapes of the job's models, if its layout can split them and its sequences fit in them."""
    shapes = {name: load_shape(role.model) for name, role in roles(config).items()}
    check_shapes(config, shapes)
    return shapes


def check_shapes(config: Config, shapes: dict[RoleName, Shape]) -> None:
    """Raise ``InputError`` if the job cannot run on these models, and log where they run otherwise."""
    if found := [
        *shape_problems(config, shapes),
        *position_problems(config),
        *adapter_problems(config, shapes),
        *fast_path_problems(config, shapes),
    ]:
        raise InputError("\n".join(found))
    for note in model_notes(config, shapes):
        log.warning("%s", note)


def adapter_problems(config: Config, shapes: dict[RoleName, Shape]) -> Iterator[str]:
    """The LoRA adapters that cannot be trained on their models."""
    for name, role in roles(config).items():
        try:
            if role.learner:
                adapter_of(role.model, shapes[name])
        except InputError as error:
            yield f"{model_section(name)}: {error}"


def position_problems(config: Config) -> Iterator[str]:
    """Yield a message for each model whose sequences are longer than it was trained on or vLLM allows."""
    for name, role in roles(config).items():
        longest, lengths = longest_sequence(config, name)
        if name != "ref" and (limit := position_limit(role.model)) and longest > limit:
            remedy = f"Lower it, or set +{model_section(name)}.override_config.max_position_embeddings"
            if name == "reward_model":
                remedy = f"Set a lower {SCORER}.max_length"
            yield (
                f"{lengths} is {longest:,}, and the {name.replace('_', ' ')} ({role.model.path}) has "
                f"{limit:,} positions. {remedy}."
            )
