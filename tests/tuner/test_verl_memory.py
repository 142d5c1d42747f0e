"""The memory that verl is estimated to need, and the job that a search for verl runs."""

from pathlib import Path

import pytest

from tests.support.jobs import own_job
from tests.support.simulated_pool import SimulatedPool, make_space, search
from trainer.config.keys import ACTOR, MODEL, ROLLOUT
from trainer.config.rules import problems
from trainer.config.verl.differences import for_models, in_verl, why_left_out, without_fast_paths
from trainer.pretrained.checks import checked_shapes
from trainer.units import GIB
from tuner.cli.search import _space
from tuner.coupling import lower_to_fit, space_for_verl
from tuner.estimate.memory.model import MemoryModel
from tuner.estimate.memory.verl import VerlMemoryModel
from tuner.export import export_verl
from tuner.space.definition import load_definition
from tuner.space.knobs import KNOBS
from tuner.space.ranges import Ranges
from tuner.space.space import Space

TOKENS = 16384
UNFUSED = f"{MODEL}.use_fused_kernels=false"


def job(*arguments, model="qwen2-7b"):
    common = ("rollout.n=4", "algorithm.use_kl_in_reward=true", f"{ACTOR}.ppo_max_token_len_per_gpu={TOKENS}")
    return own_job(*common, *arguments, model=model, gpus=8).config


def needs(config, kind=VerlMemoryModel):
    return {name: phase.need_gib for name, phase in kind(checked_shapes(config), 79).phases(config).items()}


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        (UNFUSED, "actor.entropy_coeff=0.01", "rollout.temperature=0.7"),
        ("rollout.name=sglang", f"{MODEL}.lora_rank=32"),
        ("actor.ppo_micro_batch_size_per_gpu=4", "actor.fsdp_config.offload_policy=true"),
        ("reward_model.enable=true", "reward_model.model.path=qwen2-7b"),
    ],
)
def test_verl_needs_more_than_this_trainer_doing_the_same_work(arguments):
    config = job(*arguments)
    slow, _ = without_fast_paths(config, checked_shapes(config))
    ours, theirs, model = needs(slow, MemoryModel), needs(config), VerlMemoryModel(checked_shapes(config), 79)
    assert problems(slow) == []
    assert all(theirs[phase] > ours[phase] + 1 for phase in ours)
    assert theirs == {phase: model.phase(config, phase).need_gib for phase in theirs}


def test_unfused_passes_hold_the_logits_of_the_whole_micro_batch():
    def head(*arguments):
        config = job(*arguments)
        phases = VerlMemoryModel(checked_shapes(config), 79).phases(config)
        return [phases[name].parts["head"] * GIB for name in ("ref", "update_actor")]

    logits = 2 * TOKENS * 152064
    assert head(UNFUSED) == pytest.approx([logits, 3 * logits], rel=0.001)
    assert head(UNFUSED, "rollout.temperature=0.7") == pytest.approx([2 * logits, 4 * logits], rel=0.001)
    assert head() == head(f"{ACTOR}.ppo_max_token_len_per_gpu={2 * TOKENS}")


@pytest.mark.parametrize(("offloaded", "while_generating"), [(False, 1), (True, 0)])
def test_verl_stores_frozen_weights_in_fp32(offloaded, while_generating):
    config = job(f"{MODEL}.lora_rank=1", f"actor.fsdp_config.param_offload={offloaded}")
    shapes = checked_shapes(config)
    phases, shard = VerlMemoryModel(shapes, 79).phases(config), 4 * shapes["actor"].parameters() / 8 / GIB
    weights = [phases[name].parts["weights"] for name in ("update_actor", "ref", "gen")]
    critic = VerlMemoryModel(shapes, 79).phase(job("actor.fsdp_config.param_offload=true"), "gen")
    expected = [critic.parts["weights"] + shard * held for held in (1, 1, while_generating)]
    assert weights == pytest.approx(expected, rel=0.001)


def test_sglang_gets_enough_of_the_free_memory_to_start_in_verl():
    config = job("rollout.name=sglang", "rollout.gpu_memory_utilization=0.2")
    ours, theirs = (kind(checked_shapes(config), 79) for kind in (MemoryModel, VerlMemoryModel))
    assert not ours.engine_problem(config) and theirs.engine_problem(config)
    assert not theirs.engine_problem(lower_to_fit(config, theirs, 77)[0])


def test_no_knob_that_verl_ignores_changes_its_estimate():
    config = job()
    expected = needs(config)
    for key in (key for key in KNOBS if why_left_out(config, key)):
        value = config.value(key)
        other = not value if isinstance(value, bool) else 0.5 if isinstance(value, float) else 4
        assert needs(config.with_values({key: other})) == pytest.approx(expected), key


def test_the_job_for_verl_differs_only_in_speed_knobs():
    config = job()
    slow, changes = without_fast_paths(config, checked_shapes(config))
    changed = {key for _, values in changes for key in values}
    assert not slow.value(f"{MODEL}.share_prompts") and slow.value(f"{ROLLOUT}.decode_burst") == 1
    assert [key for key in changed if in_verl(key) and key not in KNOBS] == []


def test_a_space_for_verl_keeps_the_knobs_that_verl_would_ignore(tmp_path):
    share = f"{MODEL}.gradient_checkpointing_share"
    (tmp_path / "mine.yaml").write_text(f"extends: verl\nknobs:\n  {share}: [0.5, 1.0]\n")
    config = job("rollout.name=sglang")
    space = Space(load_definition(str(tmp_path / "mine.yaml")), Ranges(config, checked_shapes(config)))
    assert f"{ROLLOUT}.gpu_memory_utilization" in space.values
    assert [key for key in space.values if why_left_out(config, key)] == []
    assert any(note.startswith(f"{share} keeps your value") for note in space.notes)


@pytest.mark.parametrize("rank", [0, 32])
def test_the_reference_model_s_knobs_are_not_searched_for_verl_under_lora(rank):
    config = job(f"{MODEL}.lora_rank={rank}")
    space = Space(load_definition("verl"), Ranges(config, checked_shapes(config)))
    assert any(".ref." in key for key in space.values) == (rank == 0)


@pytest.mark.parametrize(("model", "fused"), [("qwen3-30b-a3b", True), ("gemma-2-9b", False)])
def test_verl_s_fused_kernels_are_off_for_a_model_that_caps_its_logits(model, fused):
    config = job(model=model)
    assert for_models(config, checked_shapes(config))[0].value(f"{MODEL}.use_fused_kernels") == fused
    assert needs(config)["update_actor"] > 0


@pytest.mark.slow
def test_a_search_for_verl_picks_what_fits_there_and_its_export_lowers_nothing(tmp_path):
    plain = make_space("ppo-1.5b", "rollout.gpu_memory_utilization=0.48", space="verl")
    space = space_for_verl(plain.definition, plain.ranges)
    pool = SimulatedPool(space, hunger=1.0)
    study = search(tmp_path, space, pool)
    usable = study.hardware.usable_gib
    assert max(needs(study.job, MemoryModel).values()) < usable < max(needs(study.job).values())
    assert max(needs(study.best_config).values()) <= usable
    assert not any(request.config.value(f"{MODEL}.share_prompts") for request in pool.requests)
    overrides, notes = export_verl(tmp_path)
    assert [note for note in notes if note.startswith(("Changed to fit", "Undone"))] == []
    assert all(f"{key}={study.best_config.value(key)}" in overrides for key in study.result.changed)


def test_a_study_from_before_spaces_could_tune_for_verl_keeps_its_job(tmp_path):
    plain, released = make_space("grpo-1.5b", space="verl"), Path(__file__).parent / "search/sample_study"
    assert _space(plain.definition, plain.ranges, released).job == plain.job
    assert _space(plain.definition, plain.ranges, tmp_path).job != plain.job
