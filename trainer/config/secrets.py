"""Keeping API keys and passwords out of the files, logs and messages that a job produces.

Only the arguments that pass through to the reward function and to the engine can hold a secret. There, a
``${oc.env:NAME}`` stays a reference until the moment of use, and a string is a literal secret if its name
ends in the word key, token, secret or password, or if it contains such a string.
"""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from trainer.config.interpolation import ENVIRONMENT_REFERENCE, is_environment_reference, resolve_in
from trainer.config.keys import ENGINE_ARGUMENTS, REWARD_ARGUMENTS
from trainer.config.schema import Config

MASK = "********"

_ARGUMENT_KEYS = (REWARD_ARGUMENTS, *ENGINE_ARGUMENTS.values())
#: Overrides that can hold a secret. verl scripts also pass keys in Ray's variables, which do nothing here.
_SENSITIVE_SECTION = re.compile("reward_kwargs|engine_kwargs|env_vars")
_SECRET_WORDS = ("key", "apikey", "token", "secret", "password")
#: Shorter values are not searched for in free text, where they would match ordinary words and numbers.
_SHORTEST_REDACTED = 4
_ASSIGNMENT = re.compile(
    r"""(?P<name>(?<![\w-])[\w-]+)["']?\s*(?:(?P<equals>=)|:)\s*(?!\s|\{|["']?\$\{)"""
    r"""(?P<value>"(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?|\[[^\]]*\]?"""
    r"""|(?(equals)\S+?(?=:?(?:\s|$))|[^\s,{}]+))"""
)


def secret_values(config: Config) -> dict[str, str]:
    """The job's literal secrets, by dotted key."""
    texts = [
        (key, value, _is_secret(name, value) or value == MASK)
        for key, value, name in _leaves(config)
        if isinstance(value, str)
    ]
    # A header such as "Bearer ${.api_key}" repeats a secret under another name.
    searched = {text for _, text, named in texts if named and len(text) >= _SHORTEST_REDACTED} - {MASK}
    return {key: text for key, text, named in texts if named or any(secret in text for secret in searched)}


def masked(config: Config) -> Config:
    """A copy that is safe to show or store: each literal secret is replaced by ``MASK``."""
    return _with_secrets(config, lambda key, value: MASK)


def with_secrets_of(config: Config, other: Config) -> Config:
    """A copy of ``config`` whose masks are replaced by ``other``'s secrets, where it has them."""
    known = secret_values(other)
    return _with_secrets(config, lambda key, value: known.get(key, value) if value == MASK else value)


def public_arguments(config: Config) -> dict[str, Any]:
    """The reward function's and the engine's arguments by dotted key. Secrets and references are None."""
    secrets = secret_values(config)
    return {
        key: None if key in secrets or is_environment_reference(value) else value
        for key, value, _ in _leaves(config)
    }


def resolved_arguments(config: Config, key: str) -> dict[str, Any]:
    """The mapping under ``key``, with the values of the environment variables that it refers to."""
    arguments: dict[str, Any] = config.value(key)
    return resolve_in(config, key) if ENVIRONMENT_REFERENCE.search(str(arguments)) else arguments


def engine_arguments(config: Config) -> dict[str, Any]:
    """The resolved arguments that the job passes to its own engine. One that is null counts as not given."""
    key = ENGINE_ARGUMENTS.get(config.actor_rollout_ref.rollout.name)
    given = resolved_arguments(config, key) if key else {}
    return {name: value for name, value in given.items() if value is not None}


def redact(text: str, config: Config) -> str:
    """The text without the job's literal secrets, and without the values of the variables it refers to."""
    values = set(secret_values(config).values())
    for _, value, _name in _leaves(config):
        values.update(os.environ.get(name, "") for name in ENVIRONMENT_REFERENCE.findall(str(value)))
    # An HTTP client's error quotes a key as it stands in a URL, and a traceback as a Python literal.
    forms = {form for value in values for form in (value, quote(value, safe=""), repr(value)[1:-1])}
    for form in sorted(forms, key=len, reverse=True):
        if len(form) >= _SHORTEST_REDACTED:
            text = text.replace(form, MASK)
    return text


def mask_assignments(text: str) -> str:
    """Mask the secrets in an override, or in a message about one. This needs no valid config."""

    def replace(found: re.Match[str]) -> str:
        name = found[0][: found.start("value") - found.start()]
        if _is_secret(found["name"], found["value"]):
            return name + MASK
        return name + _ASSIGNMENT.sub(replace, found["value"]) if found["value"][0] == "[" else found[0]

    return _ASSIGNMENT.sub(replace, text) if _SENSITIVE_SECTION.search(text) else text


def masked_argument(argument: str, config: Config) -> str:
    """An argument of the job's command, without secrets. Other arguments stay ready to paste."""
    if not _SENSITIVE_SECTION.search(argument):
        return argument
    key, equals, value = argument.partition("=")
    return mask_assignments(key + equals + redact(value, config))


def _is_secret(name: str, value: Any) -> bool:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)  # of api_key, X-API-KEY or apiKey
    named_so = bool(words) and words[-1].lower() in _SECRET_WORDS
    return named_so and isinstance(value, str) and value != "" and not is_environment_reference(value)


def _leaves(config: Config) -> Iterator[tuple[str, Any, str]]:
    """Each argument's dotted key, value and name. The items of a list have the list's name."""

    def walk(key: str, value: Any, name: str) -> Iterator[tuple[str, Any, str]]:
        if isinstance(value, dict):
            for inner, item in value.items():
                yield from walk(f"{key}.{inner}", item, str(inner))
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                yield from walk(f"{key}.{index}", item, name)
        else:
            yield key, value, name

    for key in _ARGUMENT_KEYS:
        yield from walk(key, config.value(key), "")


def _with_secrets(config: Config, replacement: Callable[[str, str], str]) -> Config:
    secrets = secret_values(config)

    def rebuilt(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: rebuilt(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [rebuilt(f"{key}.{index}", item) for index, item in enumerate(value)]
        return replacement(key, value) if key in secrets else value

    return config.with_values({key: rebuilt(key, config.value(key)) for key in _ARGUMENT_KEYS})
