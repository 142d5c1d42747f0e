"""Hydra's ``--config-name``, ``--config-path`` and ``--config-dir``, in every form that Hydra takes."""

from collections.abc import Mapping, Sequence

from trainer.errors import InputError

NAME, PATH, DIR = "--config-name", "--config-path", "--config-dir"
#: Hydra also takes any beginning of a flag that no other flag has.
_SPELLINGS = {"-cn": NAME, "-cp": PATH, "-cd": DIR} | {
    flag[:end]: flag for flag in (NAME, PATH, DIR) for end in range(len("--config-n"), len(flag) + 1)
}


def take_hydra_flags(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The last value of each of these flags, by its full name, and all other arguments."""
    flags, others, rest = {}, [], iter(arguments)
    for argument in rest:
        spelt, equals, value = argument.partition("=")
        if spelt not in _SPELLINGS:
            others.append(argument)
            continue
        value = value if equals else next(rest, "")
        if not value.strip() or (value.startswith("-") and not equals):
            raise InputError(f"{spelt} needs a value (was a shell variable unset?).")
        flags[_SPELLINGS[spelt]] = value
    return flags, others


def as_arguments(flags: Mapping[str, str]) -> list[str]:
    return [f"{flag}={value}" for flag, value in flags.items()]
