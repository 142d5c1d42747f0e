"""What an engine is built with, and whether it is installed. Imports no GPU library."""

import json
from importlib.util import find_spec

from trainer.config.keys import ROLLOUT
from trainer.config.roles import engine_spec
from trainer.config.schema import Config, Sampling
from trainer.errors import InputError
from trainer.specs.engines import FALLBACK_ENGINE


def temperature_of(sampling: Sampling) -> float:
    """The temperature of log-probs, in rollout and training alike. Greedy decoding has none, so it is 1."""
    return 1.0 if is_greedy(sampling) else sampling.temperature


def is_greedy(sampling: Sampling) -> bool:
    return not sampling.do_sample or sampling.temperature == 0


def engine_settings(config: Config) -> tuple[str, ...]:
    """The engine and those of its settings that only a new process can change, in a form that compares."""
    spec = engine_spec(config)
    values = [config.value(f"{ROLLOUT}.{name}") for name in ("name", *spec.restart_keys)]
    if "decode_burst" in spec.keys:  # its length may change, but without bursts the scheduler is another
        values.append(config.actor_rollout_ref.rollout.decode_burst > 1)
    return tuple(json.dumps(value, sort_keys=True) for value in values)


def engine_is_installed(config: Config) -> bool:
    package = engine_spec(config).package
    return package is None or bool(find_spec(package))


def require_engine(config: Config) -> None:
    """Raise an ``InputError`` that names the extra to install if the job's engine is missing."""
    if not engine_is_installed(config):
        engine = engine_spec(config)
        raise InputError(
            f"{ROLLOUT}.name is {config.actor_rollout_ref.rollout.name}, and {engine.title} is not "
            f"installed. Install the {engine.package} extra, with pip install '.[{engine.package}]' in "
            f"tuner's folder, or set rollout.name={FALLBACK_ENGINE} for the slower transformers engine."
        )
