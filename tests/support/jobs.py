"""Load jobs in tests, and verl 0.9.1's keys."""

from pathlib import Path

import pytest

from trainer.config.load import load_job
from trainer.config.verl.kept import verl_defaults
from trainer.errors import InputError

DATA = Path(__file__).parents[1] / "trainer/config/data"
VERL_KEYS = verl_defaults()


def own_job(*overrides, **flags):
    """A job with data of its own, so that none of the starter's values apply."""
    return load_job(None, ["data.train_files=train.parquet", *overrides], **flags)


def refusal(*overrides, **flags):
    with pytest.raises(InputError) as caught:
        own_job(*overrides, **flags)
    return str(caught.value)


def job_from_text(folder, text, *overrides, **flags):
    (folder / "job.yaml").write_text(text, encoding="utf-8")
    return load_job(folder / "job.yaml", overrides, **flags)
