"""Compose overrides as verl does, from the recorded table of its keys and defaults."""

import functools
import json
import tempfile
from pathlib import Path

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from tests.support.jobs import VERL_KEYS
from trainer.config.keys import nest

_UNREAD = ("distillation.", "skip.", "transfer_queue.", "reward_model.")


@functools.cache
def _defaults():
    """Without the sections that no export touches, since Hydra's time grows with the number of keys."""
    kept = {k: v for k, v in VERL_KEYS.items() if not k.startswith(_UNREAD) and ".profiler." not in k}
    return json.dumps(nest(kept))


def composed(overrides):
    """A function from a dotted key to the value that verl would read. Hydra refuses any unknown key."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "ppo_trainer.yaml").write_text(_defaults())
        try:
            with initialize_config_dir(folder, version_base=None):
                config = compose("ppo_trainer", list(overrides))
        finally:
            OmegaConf.clear_resolvers()  # Hydra registers its own, such as now, for the whole process

    def value(key):
        found = OmegaConf.select(config, key, throw_on_missing=True)
        return OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found

    return value
