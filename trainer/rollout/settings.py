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
    """All that the engine is built with, in a form that compares. A change takes a new engine."""
    spec = engine_spec(config)
    # A burst's length may change, but without bursts the scheduler is another.
    in_bursts = "decode_burst" in spec.keys and config.actor_rollout_ref.rollout.decode_burst > 1
    return *process_settings(config), *_values(config, spec.rebuild_keys), str(in_bursts)


def process_settings(config: Config) -> tuple[str, ...]:
    """Those of the ``engine_settings`` that only a new process can change."""
    return _values(config, ("name", *engine_spec(config).restart_keys))


def _values(config: Config, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(json.dumps(config.value(f"{ROLLOUT}.{name}"), sort_keys=True) for name in names)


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
