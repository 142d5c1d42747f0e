"""The soak's verdict, on readings that are known to grow or not."""

import pytest

from benchmarks.soak import FLAT, drift


def readings(key, value_at, count=50):
    return [dict.fromkeys(FLAT, 100.0) | {key: value_at(index)} for index in range(count)]


@pytest.mark.parametrize("key", FLAT)
def test_a_leak_is_named_but_a_warm_up_and_a_spike_are_not(key):
    [fault] = drift("trials", readings(key, lambda index: 100.0 + index))
    assert f"{key} grew" in fault
    assert not list(drift("trials", readings(key, lambda index: {0: 10.0, 47: 900.0}.get(index, 100.0))))


def test_too_few_readings_do_not_pass():
    [fault] = drift("trials", readings("seconds", lambda index: 100.0, count=14))
    assert "too few" in fault
