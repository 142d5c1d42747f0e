"""A checkpoint from before a feature existed was trained with that feature off."""

from pathlib import Path

import pytest

from trainer.checkpoint.resuming import check_identity
from trainer.errors import InputError
from trainer.specs.formats import FEATURES_OFF

CHECKPOINT = Path("global_step_1")
SAVED = {"trainer.seed": 42}


@pytest.mark.parametrize(("key", "off"), FEATURES_OFF.items())
def test_a_missing_feature_is_compared_as_off(key, off):
    check_identity(CHECKPOINT, SAVED, SAVED | {key: off}, named=False)
    with pytest.raises(InputError) as refusal:
        check_identity(CHECKPOINT, SAVED, SAVED | {key: "on"}, named=False)
    assert f"{key}: {off} then, on now" in str(refusal.value)
