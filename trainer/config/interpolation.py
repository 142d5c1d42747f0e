"""``${...}`` in values, through OmegaConf, as in Hydra."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from trainer.config.keys import FIELDS, kind, nest
from trainer.config.schema import Config
from trainer.config.values import shown
from trainer.config.verl.spellings import current_name
from trainer.config.yamlfile import MAX_BYTES
from trainer.errors import InputError

MAX_REFERENCES = 1000
_MAX_ROUNDS = 8
_PENDING = "???"  # OmegaConf refuses to read this, so nothing is built on a value that is not known yet

#: Its group is the variable's name.
ENVIRONMENT_REFERENCE = re.compile(r"""\$\{\s*oc\.env\s*:[\s'"]*(\w*)""")
#: Under these names, a string that refers to the environment stays as written, since it may hold a secret.
_DEFERRED_SECTIONS = {"reward_kwargs", "engine_kwargs"}


def is_environment_reference(value: Any) -> bool:
    """Whether the value is a string with a ``${oc.env:NAME}`` in it."""
    return isinstance(value, str) and ENVIRONMENT_REFERENCE.search(value) is not None


def escaped(value: Any) -> Any:
    """The value with each ``${`` marked as plain text."""
    return _escaped_where(value, "", lambda key, text: True)


def as_written(config: Config) -> dict[str, Any]:
    """The config as a job file spells it: references to the environment are live, and all else is text."""
    return _escaped_where(config.model_dump(), "", lambda key, text: not _is_deferred(key, text))


def as_text(value: Any) -> Any:
    """The value as a job file spells it, with every ``${`` in it meant literally."""
    return _escaped_where(value, "", lambda key, text: True)


def resolve_in(config: Config, key: str) -> Any:
    """The mapping under ``key``, with its references to the environment resolved now."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        mapping = OmegaConf.select(OmegaConf.create(as_written(config)), key)
        return OmegaConf.to_container(mapping, resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key or key}: {_reason(error)}.") from error


def _is_deferred(key: str, value: Any) -> bool:
    passed_through = not _DEFERRED_SECTIONS.isdisjoint(key.split(".")[:-1])
    name = current_name(key)
    return is_environment_reference(value) and passed_through and (name not in FIELDS or kind(name) is dict)


def _escaped_where(value: Any, key: str, wanted: Callable[[str, str], bool]) -> Any:
    if isinstance(value, str) and "${" in value and wanted(key, value):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, dict):
        return {name: _escaped_where(item, f"{key}.{name}", wanted) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped_where(item, key, wanted) for item in value]
    return value


def interpolate(
    written: Mapping[str, Any], job_from: Callable[[dict[str, Any]], dict[str, Any]]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The values with their references replaced, and what is wrong with those that cannot be.

    A reference may name a key that was not written, whose default may in turn depend on a reference.
    So ``job_from`` gives every key's value for those known so far, in rounds until nothing changes.
    """
    # Hydra's own settings have no effect here, and use resolvers that only Hydra has.
    templates = {
        key: _escaped_where(value, key, _is_deferred)
        for key, value in written.items()
        if "${" in str(value) and not key.startswith("hydra.")
    }
    if not templates:
        return dict(written), {}
    if str(templates).count("${") > MAX_REFERENCES:
        raise InputError(f"The job is over the limit of {MAX_REFERENCES:,} ${{...}} references.")
    known = {key: value for key, value in written.items() if key not in templates}
    for _ in range(_MAX_ROUNDS):
        pending = {key: _PENDING for key in templates if key not in known}
        resolved, faults = _resolve(templates, nest(escaped(job_from(known) | known) | pending))
        latest = {key: resolved.get(key, value) for key, value in written.items() if key not in faults}
        changed = [key for key in resolved if key not in known or repr(known[key]) != repr(resolved[key])]
        if not changed:
            return latest, faults
        known = latest
    chain = f"its references go round in a circle, or deeper than the limit of {_MAX_ROUNDS - 1}"
    faults |= {key: f"{key}={shown(templates[key])}: {chain}." for key in changed}
    return {key: value for key, value in known.items() if key not in faults}, faults


def _resolve(templates: Mapping[str, Any], tree: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Resolve each template against plain values only, so that its size is checked before it is reused."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        root = OmegaConf.create(tree)
    except OmegaConfBaseException as error:
        raise InputError(f"Cannot resolve the job's ${{...}} references: {_reason(error)}.") from error
    resolved: dict[str, Any] = {}
    faults: dict[str, str] = {}
    size = 0
    for key, template in templates.items():
        if not re.fullmatch(r"\w+(\.\w+)*", key):
            resolved[key] = template  # no key is spelt so, and it is reported as unknown
            continue
        try:
            OmegaConf.update(root, key, template, merge=False)
            value = OmegaConf.select(root, key, throw_on_missing=True)
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            resolved[key] = value
            outside = _DEFERRED_SECTIONS.isdisjoint(key.split("."))
            if outside and is_environment_reference(value) and not is_environment_reference(template):
                faults[key] = f"{key}={shown(template)}: write that key's ${{oc.env:...}} here instead."
        except (OmegaConfBaseException, RecursionError) as error:
            faults[key] = f"{key}={shown(template)}: {_reason(error)}."
        size += len(str(resolved.get(key)))
        if size > MAX_BYTES:
            raise InputError(f"At {key}, ${{...}} expands past the limit of {MAX_BYTES // 1024} KiB.")
        OmegaConf.update(root, key, escaped(resolved.get(key, _PENDING)), merge=False)
    return resolved, faults


def _reason(error: Exception) -> str:
    kind, text = type(error).__name__, str(error).partition("\n")[0]
    if "Missing" in kind or "ecursi" in kind + text or "parent node" in text:
        return "it refers to itself, or to a key that has no value"
    if kind == "GrammarParseError":
        return "this is not a valid reference. Write \\${ for the plain characters"
    return text.rstrip(".")
