"""From a job file, overrides and flags to a whole checked config, and back to YAML."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.defaults import complete
from trainer.config.interpolation import as_written, interpolate
from trainer.config.keys import FIELDS, MODEL
from trainer.config.notes import no_effect, surprises
from trainer.config.roles import estimator_spec
from trainer.config.rules import problems
from trainer.config.schema import Config
from trainer.config.secrets import MASK, mask_assignments, secret_values
from trainer.config.sources import Written
from trainer.config.translate import Given, disagreements, translate
from trainer.config.verl.spellings import current_name
from trainer.config.yamlfile import dump_yaml
from trainer.errors import InputError


@dataclass(frozen=True)
class Job:
    """A checked config, with what is known about how the user wrote it."""

    config: Config
    notes: list[str]  # for the user to read
    starter: bool  # the shipped starter job, under the user's own keys
    stated_keys: frozenset[str]  # those that the user gave a value, however they were spelt
    written: Written
    ignored: dict[str, Any]  # verl's keys and loggers that have no effect here


def load_job(
    file: Path | None,
    overrides: Sequence[str],
    *,
    model: str | None = None,
    gpus: int | None = None,
    device: str | None = None,
    visible_gpus: int | None = None,
) -> Job:
    """The job that a file, then overrides, then flags describe. Raises one error for all that is wrong.

    ``visible_gpus`` decides the device and the ranks where nothing else does. None stands for one GPU.
    """
    written = Written()
    for argument in written.read_files(file, overrides):
        written.read_argument(argument)
    for key, flag in (
        (f"{MODEL}.path", model),
        ("trainer.n_gpus_per_node", gpus),
        ("trainer.device", device),
    ):
        written.read_flag(key, flag)

    def build(values: dict[str, Any]) -> tuple[Given, Config, bool]:
        given = translate(values, written.in_file)
        starter = not (written.file or written.file_keys) and not given.values.get("data.train_files")
        return given, complete(given.values, starter=starter, visible_gpus=gpus or visible_gpus), starter

    values, faults = interpolate(written.values, lambda known: _flat(build(known)[1]))
    given, config, starter = build(values)
    faults |= given.faults
    # A bad key was replaced by its default, so a rule that names it proves nothing.
    broken = [*problems(config), *disagreements(given.ignored, config)]
    broken = [rule for rule in broken if not any(key in rule for key in faults if key in FIELDS)]
    broken += [
        f"{key} is masked. Give its real value, or a reference such as ${{oc.env:NAME}}."
        for key, value in secret_values(config).items()
        if value == MASK
    ]
    if found := [mask_assignments(problem) for problem in (*written.problems, *faults.values(), *broken)]:
        listed = "".join(f"\n  - {problem}" for problem in found)
        raise InputError(found[0] if len(found) == 1 else f"The job has {len(found)} problems:{listed}")
    notes = list(_notes(written, given, config, starter))
    return Job(config, notes, starter, frozenset(given.values), written, given.ignored | given.shortened)


def dump_config(config: Config) -> str:
    """YAML that loads as exactly this config, on any machine."""
    return dump_yaml(as_written(config))


def _flat(config: Config) -> dict[str, Any]:
    return {key: config.value(key) for key in FIELDS}


def _notes(written: Written, given: Given, config: Config, starter: bool) -> Iterator[str]:
    """What the user should know about how the job was read."""
    if starter:
        algorithm = estimator_spec(config).algorithm
        yield (
            f"With no job file and no data.train_files, this is the starter job: {algorithm} on a built-in "
            f"arithmetic task, with {config.actor_rollout_ref.model.path}."
        )
    elif not config.data.train_files:
        yield "With no data.train_files, the data is the starter job's built-in arithmetic task."
    if config.trainer.device == "cpu" and "trainer.device" not in given.values:
        yield "No GPU was found, so the job is for the CPU. Give --gpus N for a job on GPUs."
    yield from written.notes
    yield from given.notes
    from_file = {current_name(key) for key in written.in_file}
    from_file -= {current_name(key) for key in written.values.keys() - written.in_file}
    yield from surprises(config, given.values, from_file)
    # A file that was dumped here lists every key, whether or not anybody chose it.
    chosen = given.values.keys() - from_file if "format_version" in from_file else given.values.keys()
    yield from no_effect(config, chosen, given.ignored)
