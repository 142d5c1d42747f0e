"""The declarations of the knobs, against the schema, the memory model and the engines' specs."""

import pytest

from tests.support.simulated_pool import make_space
from trainer.config.keys import FIELDS
from trainer.rollout.settings import engine_settings
from tuner.estimate.memory.model import MemoryModel
from tuner.space.knobs import DECLARED, KNOBS, memory_savers

#: A job in which every knob has memory left to save.
WASTEFUL = {
    "checkpointing": True,
    "share": 0.0,
    "use_liger": False,
    "use_fused_kernels": False,
    "reshard_after_forward": False,
    "forward_prefetch": True,
    "use_no_sync_for_gradient_accumulation": True,
    "fsdp_size": 2,
    "size": 16,
}


@pytest.fixture(scope="module")
def space():
    return make_space("ppo-7b")


def test_a_number_that_saves_memory_says_which_values_do(space):
    for knob, memory, _ in memory_savers(space.job):
        assert memory.steps or isinstance(space.job.value(knob.key), bool), knob.key


def test_each_knob_is_a_config_key_that_is_declared_once():
    keys = [knob.key for knob in DECLARED]
    assert len(keys) == len(set(keys))
    assert set(keys) <= set(FIELDS)


def test_the_memory_model_agrees_with_each_declared_saving(space):
    job = space.job.with_values({knob.key: WASTEFUL[knob.kind] for knob in DECLARED if knob.kind in WASTEFUL})
    model = MemoryModel(space.ranges.shapes, 79.0)

    def total_gib(config):
        return sum(phase.need_gib for phase in model.phases(config).values())

    saved = {
        knob: total_gib(job) - total_gib(job.with_values({knob.key: values[-1]}))
        for knob, _, _ in memory_savers(job)
        if (values := knob.leaner_values(job))
    }
    # A split saves through the token limits or the smaller cache that it allows, and not by itself.
    splits = ("ulysses", "tensor_model_parallel_size")
    assert [knob.key for knob, gib in saved.items() if gib < -1e-9 and knob.kind not in splits] == []
    assert {knob.kind for knob, gib in saved.items() if gib > 0.1} >= {"limit", "share", "fsdp_size", "chunk"}


def test_a_knob_changes_the_memory_of_no_phase_but_those_that_it_declares(space):
    model = MemoryModel(space.ranges.shapes, 79.0)
    before = model.phases(space.job)
    for key, values in space.values.items():
        if KNOBS[key].kind == "enforce_eager":  # its graphs stay during sleep, and the headroom covers them
            continue
        for value in (values[0], values[-1]):
            after = model.phases(space.config(space.canonical(space.own | {key: value})))
            changed = {phase for phase in space.phases if after[phase].need_gib != before[phase].need_gib}
            assert changed <= set(space.phases_of(key)), key


@pytest.mark.parametrize("engine", ["vllm", "hf"])
def test_a_knob_replaces_the_engine_exactly_if_the_workers_would(space, engine):
    job = space.job.with_values({"actor_rollout_ref.rollout.name": engine})
    for key, values in space.values.items():
        other = job.with_values({key: next(value for value in values if value != job.value(key))})
        assert KNOBS[key].replaces_engine(job) == (engine_settings(other) != engine_settings(job)), key
