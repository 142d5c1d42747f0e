import signal
from contextlib import suppress

import pytest

from tests.support.simulated_pool import SimulatedPool, make_space
from trainer.config.rehearsal import Rehearsal
from tuner.search.interrupts import Interrupts
from tuner.search.runner import TrialRunner


def test_a_request_waits_until_it_is_allowed():
    with Interrupts() as interrupts:
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt), interrupts.allowed():
            pytest.fail("it went on")


def test_an_interrupt_that_was_swallowed_still_stops_the_next_request(tmp_path):
    space = make_space()
    pool = SimulatedPool(space)
    with Interrupts() as interrupts, interrupts.allowed():
        with suppress(KeyboardInterrupt):  # as Python does in a finalizer
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            TrialRunner(pool, tmp_path, Rehearsal(), pool.clock, interrupts.check).run(
                "trial", space.job, "log"
            )
    assert pool.requests == []
