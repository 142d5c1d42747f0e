import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.simulated_pool import make_space
from trainer.config.keys import FIELDS
from trainer.config.verl.differences import in_verl
from trainer.errors import InputError
from tuner.space.declaration import Requires
from tuner.space.definition import load_definition, shipped_spaces
from tuner.space.knobs import KEYS, KNOBS

LIMIT, SIZE, DYNAMIC = (KEYS["update_actor", kind] for kind in ("limit", "size", "dynamic"))
SHARE, SWITCH = KEYS["update_actor", "share"], KEYS["update_actor", "checkpointing"]
UTILIZATION = KEYS["gen", "gpu_memory_utilization"]
COMMUNICATION = {knob.kind for knob in KNOBS.values() if Requires.NETWORK in knob.requires}
REWARD_MODEL = ("reward.reward_model.enable=true", "reward.reward_model.model_path=qwen2.5-1.5b")


@pytest.fixture
def own(tmp_path):
    def build(text, *overrides, job="ppo-1.5b"):
        (tmp_path / "mine.yaml").write_text(text)
        return make_space(job, *overrides, space=tmp_path / "mine.yaml")

    return build


def kinds(space):
    return {KNOBS[key].kind for key in space.values}


def test_the_shipped_spaces_load_and_the_default_has_every_knob():
    assert set(shipped_spaces()) == {"quick", "default", "long-context", "verl"}
    assert set(load_definition("default").choices) == set(KNOBS) <= set(FIELDS)
    assert load_definition("long-context").choices == load_definition("default").choices
    assert len(make_space(space="quick").values) < len(make_space().values)


def test_the_verl_space_has_only_keys_that_verl_has():
    assert all(in_verl(key) for key in make_space("ppo-7b", space="verl", emulate=False).values)


def test_knobs_that_do_nothing_here_are_not_searched():
    assert not kinds(make_space("ppo-1.5b")) & COMMUNICATION
    assert kinds(make_space("ppo-7b")) >= COMMUNICATION
    assert make_space("ppo-7b", emulate=True).values == make_space("ppo-7b", emulate=False).values
    unsplit = kinds(make_space("ppo-7b")) - kinds(make_space("ppo-7b", "rollout.name=sglang"))
    assert unsplit == {"tensor_model_parallel_size", "decode_burst"}
    on_cpu = kinds(make_space("ppo-1.5b", "trainer.device=cpu"))
    assert on_cpu == {"dynamic", "limit", "size", "checkpointing", "share", "chunk"}
    assert UTILIZATION not in make_space("ppo-1.5b", "rollout.name=hf").values
    assert not any(key.startswith(("critic", "reward")) for key in make_space("grpo-7b").values)
    assert KEYS["reward", "limit"] in make_space("grpo-7b", *REWARD_MODEL).values


def test_ranges_follow_the_lengths_the_model_and_the_gpus():
    space = make_space("ppo-1.5b", "actor.ppo_mini_batch_size=4")
    assert space.values[LIMIT] == (1536, 1792, 2048, 2560, 3072, 3584, 4096, 5120, 24000)  # 4 × 1536 is all
    assert space.values[SIZE] == (1, 2, 4)
    wide = make_space("ppo-7b")
    assert wide.values[KEYS["actor", "ulysses"]] == (1, 2, 4)  # 28 heads
    assert wide.values[LIMIT][0] == 1536 / 4


@pytest.mark.parametrize(
    ("job", "nodes", "gpus", "shards", "ulysses", "engine"),
    [
        ("ppo-7b", 1, 2, (-1, 1), (1, 2), (1, 2)),
        ("ppo-7b", 1, 7, (-1, 1), (1, 7), (1,)),  # 28 heads, of which 4 for keys and values
        ("ppo-1.5b", 1, 6, (-1, 1, 2, 3), (1, 2, 3, 6), (1, 2)),  # 12 and 2 heads, and an MLP of 8,960
        ("ppo-7b", 6, 8, (-1, 1, 2, 4, 8, 16), (1, 2, 4), (1, 2, 4)),
        ("grpo-8b-long", 64, 8, (-1, *(2**power for power in range(9))), (1, 2, 4, 8), (1, 2, 4, 8)),
    ],
)
def test_groups_follow_the_nodes_and_the_heads(job, nodes, gpus, shards, ulysses, engine):
    space = make_space(job, f"trainer.nnodes={nodes}", f"trainer.n_gpus_per_node={gpus}")
    keys = KEYS["actor", "fsdp_size"], KEYS["actor", "ulysses"], KEYS["gen", "tensor_model_parallel_size"]
    assert [space.values.get(key, (1,)) for key in keys] == [shards, ulysses, engine]


def test_all_ranks_are_one_value_of_fsdp_size_however_the_job_spells_it(own):
    key = KEYS["actor", "fsdp_size"]
    assert make_space("ppo-7b", f"{key}=8").values[key] == (1, 2, 4, 8)
    assert own(f"knobs: {{{key}: [3, 5, 24]}}", "trainer.nnodes=6", job="ppo-7b").values[key] == (3, 24)


def test_an_engine_may_be_built_for_no_more_sequences_than_it_gets():
    space = make_space("grpo-8b-long", "trainer.nnodes=64", "rollout.max_num_seqs=1024")
    assert space.values[KEYS["gen", "max_num_seqs"]] == (8, 12, 16, 1024)  # 1,024 sequences, 64 engines


def test_a_token_limit_rises_when_too_few_ranks_split_a_sequence():
    space, ranks = make_space("ppo-7b"), KEYS["actor", "ulysses"]
    limits = [space.canonical(space.own | {LIMIT: 384, ranks: size})[LIMIT] for size in (1, 2, 4)]
    assert limits == [1536, 768, 384]


def test_a_phase_depends_on_its_own_active_knobs_and_on_the_layout():
    space = make_space()

    def changed(knobs, base=space.own):
        return {p for p in space.phases if space.inputs(p, base | knobs) != space.inputs(p, base)}

    assert changed({LIMIT: 4096}) == {"update_actor"}
    assert changed({SIZE: 4}) == set()
    assert changed({SHARE: 0.5}, space.own | {SWITCH: False}) == set()
    assert changed({LIMIT: 200_000}, space.own | {LIMIT: 100_000}) == set()
    assert changed({KEYS["update_actor", "chunk"]: 512}) == {"old_log_prob", "update_actor"}
    assert changed({UTILIZATION: 0.3}) == {"update_weights", "gen"}
    assert changed({KEYS["critic", "optimizer_offload"]: True}) == set(space.phases)


def test_a_file_extends_pins_narrows_and_keeps(own):
    space = own(f"""
extends: default
headroom: 2.5
rounds: 5
response_length: {{median: 100}}
knobs:
  actor: {{ppo_max_token_len_per_gpu: {{min: 4000, max: 6144}}}}
  rollout.gpu_memory_utilization: 0.3
  {SHARE}: [0.5, 0]
  critic.ppo_max_token_len_per_gpu: keep
""")
    assert space.values[LIMIT] == (4000, 4096, 5120, 6144)
    assert space.values[UTILIZATION] == (0.3,)
    assert space.values[SHARE] == (0.0, 0.5)
    assert not {DYNAMIC, SIZE, SWITCH, "critic.ppo_max_token_len_per_gpu"} & set(space.values)
    assert (space.own[LIMIT], space.start[LIMIT]) == (24000, 6144)
    chosen = space.definition.settings
    assert (chosen.headroom_gib(80), chosen.rounds, chosen.response_length.median) == (2.5, 5, 100)
    assert load_definition("default").settings.headroom_gib(80) == 4


def test_naming_a_micro_batch_size_turns_dynamic_batches_off(own):
    assert own(f"knobs: {{{SIZE}: [2, 4]}}").values == {DYNAMIC: (False,), SIZE: (2, 4)}


def test_values_under_a_switch_that_is_off_are_left_out_with_a_note(own):
    space = own(f"knobs: {{{DYNAMIC}: false, {LIMIT}: [4096, 8192]}}")
    assert LIMIT not in space.values
    assert f"{LIMIT} keeps your value: it needs {DYNAMIC}=True." in space.notes


def test_what_is_left_out_of_a_file_is_said(own):
    space = own(f"knobs: {{{LIMIT}: [512, 4096], {UTILIZATION}: [0.3, 0.4]}}", "trainer.device=cpu")
    assert space.values == {LIMIT: (4096,)}
    assert any("[512]" in note for note in space.notes)
    assert any(UTILIZATION in note and "CPU" in note for note in space.notes)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("knobs: {data.train_batch_size: [8, 16]}", "data.train_batch_size is not a speed knob"),
        ("knobs: {actor.optim.lr: {min: 1e-6, max: 1e-5}}", "optim.lr is not a speed knob"),
        ("knobs: {actor.ppo_max_tokens_per_gpu: auto}", f"The nearest is {LIMIT}"),
        (f"knobs: {{{LIMIT}: [512]}}", "one sequence of 1536 tokens"),
        (f"knobs: {{{LIMIT}: {{min: 9000, max: 4000}}}}", "min 9000 is above max 4000"),
        (f"knobs: {{{LIMIT}: {{low: 4000}}}}", "a range has min, max or both"),
        (f"knobs: {{{LIMIT}: []}}", "from 1 to 64"),
        (f"knobs: {{{LIMIT}: true}}", "is not a number"),
        (f"knobs: {{{LIMIT}: 'true'}}", "is not a number"),
        (f"knobs: {{{LIMIT}: '4,096'}}", "'4,096' is not a number"),
        (f"knobs: {{{UTILIZATION}: 'nan'}}", "nan is not allowed"),
        (f"knobs: {{{UTILIZATION}: 1.5}}", "1.5 is not allowed"),
        ("extends: fast", "extends must be one of"),
        ("extends: quick\nheadroom: lots", "such as 5%"),
        ("extends: quick\nround: 3", "round is not one of"),
        ("[1, 2]", "must be a mapping"),
        ("rounds: 3", "no knobs"),
        ("knobs: " + "[" * 99 + "]" * 99, "deeper than the limit"),
        ("knobs: !!python/object/apply:os.getcwd []", "not allowed"),
    ],
)
def test_a_bad_space_is_refused_with_its_cause(own, text, words):
    with pytest.raises(InputError) as refusal:
        own(text)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        f'knobs: {{{UTILIZATION}: {{min: "0.4", max: "0.8"}}}}',
        f'knobs: {{{LIMIT}: ["4096", 8192, "1e4", "16_384"], {SHARE}: ".5"}}',
        f'knobs: {{{SWITCH}: ["true", "False"], {DYNAMIC}: "no"}}',
        'headroom: "4"\nrounds: "5"\nfinalists: "1"\nresponse_length: {median: "600", sigma: "0.5"}',
        'headroom: "8%"\nresponse_length: "null"',
    ],
)
def test_quoted_numbers_and_booleans_are_read_as_without_the_quotes(own, text):
    quoted, plain = (own(f"extends: quick\n{each}").definition for each in (text, text.replace('"', "")))
    assert quoted == plain
    assert quoted != own("extends: quick").definition


def test_an_unknown_space_names_the_shipped_ones():
    with pytest.raises(InputError, match="long-context"):
        load_definition("fastest")


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from(["quick", "default", "verl"]),
    job=st.sampled_from(["ppo-1.5b", "grpo-7b"]),
    gpus=st.sampled_from([1, 2, 3, 8]),
    response=st.integers(1, 15000),
    mini=st.integers(1, 128),
    seed=st.integers(0, 99),
)
def test_any_point_of_a_space_is_a_valid_job_that_trains_the_same(name, job, gpus, response, mini, seed):
    overrides = [f"trainer.n_gpus_per_node={gpus}", f"data.max_response_length={response}"]
    space = make_space(job, *overrides, f"actor.ppo_mini_batch_size={mini}", space=name, emulate=False)
    source = random.Random(seed)
    drawn = {key: source.choice(values) for key, values in space.values.items()}
    knobs = space.canonical(drawn)
    config = space.config(knobs)
    assert not space.problems(knobs)
    assert {key for key in FIELDS if config.value(key) != space.job.value(key)} <= set(KNOBS)
    assert space.canonical(knobs) == knobs
    assert all(knobs[key] == space.own[key] for key in knobs if not space.active(key, knobs))
    assert all(knobs[key] in values for key, values in space.values.items() if space.active(key, knobs))
