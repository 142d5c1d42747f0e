"""The schema as a flat table of full dotted keys."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from trainer.config.schema import Config
from trainer.config.section import Section
from trainer.specs.engines import ENGINES_WITH_ARGUMENTS

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
REF = "actor_rollout_ref.ref"
ROLLOUT = "actor_rollout_ref.rollout"
SCORER = "reward.reward_model"
REWARD_ARGUMENTS = "reward.custom_reward_function.reward_kwargs"
#: The key of each engine's own arguments, by the engine's name.
ENGINE_ARGUMENTS = {name: f"{ROLLOUT}.engine_kwargs.{name}" for name in ENGINES_WITH_ARGUMENTS}


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _walk(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def lineage(key: str) -> list[str]:
    """The key and the sections above it, from the top."""
    names = key.split(".")
    return [".".join(names[:end]) for end in range(1, len(names) + 1)]


FIELDS = dict(_walk(Config, ""))
DEFAULTS = {key: field.default for key, field in FIELDS.items()}
SECTIONS = {section for key in FIELDS for section in lineage(key)[:-1]}


def kind(key: str) -> Any:
    """The type of a key's value, such as ``int``, ``tuple`` or ``Literal``. None for an unknown key."""
    annotation = FIELDS[key].annotation if key in FIELDS else None
    if get_origin(annotation) in (Union, UnionType):
        annotation = get_args(annotation)[0]
    annotation = getattr(annotation, "__origin__", annotation)  # the type under its bounds or arguments
    return get_origin(annotation) or annotation


def nullable(key: str) -> bool:
    return NoneType in get_args(FIELDS[key].annotation)


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys as nested mappings."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *parents, leaf = key.split(".")
        node = tree
        for name in parents:
            if not isinstance(node.get(name), dict):
                node[name] = {}
            node = node[name]
        node[leaf] = value
    return tree


def nearest_key(key: str, known: Iterable[str] = FIELDS) -> str:
    """The known key that a mistyped or misplaced one most likely stands for."""

    def likeness(a: str, b: str) -> float:
        return difflib.SequenceMatcher(None, a[:200].lower(), b).ratio()

    section, _, leaf = key.rpartition(".")

    def score(candidate: str) -> float:
        its_section, _, its_leaf = candidate.rpartition(".")
        names = 2 * likeness(leaf, its_leaf) + 0.5 * its_leaf.startswith(leaf)
        names += candidate == f"actor_rollout_ref.{key}"  # model.path is the actor's, not the critic's
        return names + likeness(section, its_section) + likeness(key, candidate) + 0.2 * (candidate in FIELDS)

    return max(known, key=score)
