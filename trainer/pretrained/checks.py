"""The rules between a job and its models' configs."""

from collections.abc import Iterator

from trainer.config.keys import MODEL, SCORER
from trainer.config.roles import roles
from trainer.config.rules import longest_sequence, shape_problems
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.pretrained.model_config import load_shape, position_limit
from trainer.specs.families import Shape
from trainer.specs.phases import RoleName


def checked_shapes(config: Config) -> dict[RoleName, Shape]:
    """The shapes of the job's models, if its layout can split them and its sequences fit in them."""
    shapes = {name: load_shape(role.model) for name, role in roles(config).items()}
    if found := [*shape_problems(config, shapes), *position_problems(config)]:
        raise InputError("\n".join(found))
    return shapes


def position_problems(config: Config) -> Iterator[str]:
    """Yield a message for each model whose sequences are longer than it was trained on or vLLM allows."""
    for name, role in roles(config).items():
        longest, lengths = longest_sequence(config, name)
        if name != "ref" and (limit := position_limit(role.model)) and longest > limit:
            section = "critic.model" if name == "critic" else MODEL
            remedy = f"Lower it, or set +{section}.override_config.max_position_embeddings"
            if name == "reward_model":
                remedy = f"Set a lower {SCORER}.max_length"
            yield (
                f"{lengths} is {longest:,}, and the {name.replace('_', ' ')} ({role.model.path}) has "
                f"{limit:,} positions. {remedy}."
            )
