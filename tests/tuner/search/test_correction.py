"""Measurements correct the memory model, and the regression behind that."""

import random
import statistics

import pytest

from tests.support.simulated_pool import make_space
from tuner.estimate.memory.correction import CorrectedMemory
from tuner.estimate.memory.model import MemoryModel
from tuner.estimate.regression import Regression, Residual
from tuner.space.knobs import KEYS

SPACE = make_space("ppo-1.5b", "actor_rollout_ref.model.enable_gradient_checkpointing=false")
MODEL = MemoryModel(SPACE.ranges.shapes, 79)


def estimates(limit):
    return MODEL.phases(SPACE.config({KEYS["update_actor", "limit"]: limit}))


def test_measurements_correct_other_configs_and_phases_and_narrow_the_uncertainty():
    def truth(estimate):
        return estimate.need_gib + 0.9 + 0.08 * estimate.parts["activations"]

    seen = [(p, estimates(limit)[p]) for limit in (2048, 6144) for p in ("old_log_prob", "update_actor")]
    corrected = CorrectedMemory((phase, estimate, truth(estimate)) for phase, estimate in seen)
    for phase, estimate in estimates(12288).items():
        (gib, deviation), (prior, wide) = (
            m.predict(phase, estimate) for m in (corrected, CorrectedMemory([]))
        )
        assert gib == pytest.approx(truth(estimate), rel=0.02)
        assert prior == estimate.need_gib != pytest.approx(truth(estimate), abs=0.8)
        assert abs(gib - truth(estimate)) < 2 * deviation < 2 * wide


def test_an_error_in_the_engine_stays_with_the_engine():
    prior = estimates(2048)
    corrected = CorrectedMemory((p, prior[p], prior[p].need_gib + gib) for p, gib in (("gen", 3), ("adv", 0)))
    for phase, estimate in prior.items():
        assert corrected.predict(phase, estimate)[0] == pytest.approx(
            estimate.need_gib + 3 * (phase == "gen"), rel=0.01
        )


def test_one_term_takes_a_large_surprise_and_draws_have_the_stated_variance():
    fit = Regression([Residual({"likely": 2.0, "other": 1.0}, 100.0, 0.1)])
    assert fit.mean({"likely": 2.0}) > 97
    terms, generator = {"other": 1.0, "unseen": 2.0}, random.Random(0)
    draws = [fit.draw(generator) for _ in range(2000)]
    shifts = [sum(size * draw[name] for name, size in terms.items()) for draw in draws]
    assert statistics.variance(shifts) == pytest.approx(fit.variance(terms), rel=0.1)
