import pytest

from trainer.checkpoint.folder import writing
from trainer.errors import RewardError, RunError
from trainer.telemetry.events import failure_kind


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "oom"),
        ("DefaultCPUAllocator: can't allocate memory", "host_oom"),
        ("No space left on device", "error"),
    ],
)
def test_a_failed_save_keeps_its_kind_but_a_reward_function_is_only_quoted(tmp_path, words, kind):
    with pytest.raises(RunError) as raised, writing(tmp_path):
        raise OSError(words)
    assert failure_kind(raised.value) == kind
    assert failure_kind(RewardError(words)) == "error"
