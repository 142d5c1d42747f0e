import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.data import mapped, preparation
from trainer.data.prompts import batch_at, load_prompts
from trainer.errors import InputError
from trainer.runtime.preflight import check_inputs, check_vocabulary

REAL, RANDOM = Rehearsal(), Rehearsal(random_weights=True)
TEMPLATE = "8 {% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %} {{ end | default(9) }}"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/tuner/prompts"


@pytest.fixture
def tokenized(monkeypatch):
    """The texts of the rows that have been tokenized so far."""
    texts, encode = [], preparation.encode
    monkeypatch.setattr(preparation, "encode", lambda new, *rest: texts.extend(new) or encode(new, *rest))
    return texts


@pytest.fixture
def job(tmp_path):
    """A job on these prompts, whose tokenizer turns each digit into that id."""
    digits = Tokenizer(models.WordLevel({str(digit): digit for digit in range(10)}, unk_token="0"))
    digits.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=digits).save_pretrained(tmp_path / "model")

    def make(*files, template=TEMPLATE, source="openai/gsm8k", truth="1", extra_info=None, **data):
        paths = [tmp_path / f"{number}.json" for number in range(len(files))]
        for path, prompts in zip(paths, files, strict=True):
            common = {
                "data_source": source,
                "reward_model": {"ground_truth": truth},
                "extra_info": extra_info,
            }
            path.write_text(json.dumps([{"prompt": prompt} | common for prompt in prompts]))
        model = {"path": str(tmp_path / "model"), "custom_chat_template": template}
        data = {"train_files": [str(path) for path in paths], "train_batch_size": 1} | data
        return Config(data=data, actor_rollout_ref={"model": model})

    return make


def tokens(config):
    return [prompt.tokens for prompt in load_prompts(config, REAL).train]


def test_files_are_joined_and_pass_through_the_template(job):
    config = job(["1 2"], ["3"], apply_chat_template_kwargs={"end": 7})
    assert tokens(config) == [(8, 1, 2, 7), (8, 3, 7)]


def test_without_a_template_messages_are_joined(job, caplog):
    chat = [{"role": "system", "content": "1"}, {"role": "user", "content": "2"}]
    assert tokens(job([chat], template=None)) == [(1, 2)]
    assert "no chat template" in caplog.text


@pytest.mark.parametrize(("side", "kept"), [("left", (3, 4, 9)), ("right", (8, 1, 2)), ("middle", (8, 4, 9))])
def test_truncation(job, side, kept):
    assert tokens(job(["1 2 3 4", "5"], max_prompt_length=3, truncation=side)) == [kept, (8, 5, 9)]


def test_filtering_says_how_many_it_dropped(job, caplog):
    assert tokens(job(["1 2", "5"], max_prompt_length=3, filter_overlong_prompts=True)) == [(8, 5, 9)]
    assert "Dropped 1 of the 2" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_prompt_length": 3}, r"0.json, row 2: the prompt has 4 tokens.*data.max_prompt_length"),
        ({"max_prompt_length": 2, "filter_overlong_prompts": True}, "No prompt of data.train_files is left"),
        ({"train_batch_size": 3}, "data.train_batch_size is 3, but there are only 2"),
        ({"val_files": ["gone.parquet"]}, "gone.parquet"),
        (
            {"template": "{{ raise_exception('no system role') }}"},
            "row 1: the chat template failed: no system",
        ),
        ({"source": "riddles"}, "row 1: .*'riddles'.*reward.custom_reward_function.path"),
        ({"truth": None}, "row 1: reward_model.ground_truth is null"),
        ({"template": "{{ 'a' * 10000001 }}"}, "row 1: with its chat template, .* over the limit"),
    ],
)
def test_bad_input_names_its_cause(job, settings, message):
    with pytest.raises(InputError, match=message):
        check_inputs(job(["1", "1 2"], **settings), REAL)


def test_a_tokenizer_that_outgrows_the_model_is_refused(job):
    prompts = load_prompts(job(["1", "5"], template=None), REAL)
    check_vocabulary(prompts, 6)
    with pytest.raises(InputError, match=r"row 2: .* id 5, .* vocab_size is 5"):
        check_vocabulary(prompts, 5)


def test_a_role_that_the_template_would_drop_is_refused(job):
    with pytest.raises(InputError, match="role 'human'"):
        tokens(job([[{"role": "human", "content": "1"}]]))


def test_random_rewards_need_no_scorer_but_say_that_a_real_run_does(job, caplog):
    check_inputs(job(["1"], source="riddles"), RANDOM)
    assert "a real run would stop" in caplog.text


def test_a_folder_without_a_tokenizer_serves_random_weights_only(job, tmp_path):
    config = job(["four" * 7])
    (tmp_path / "model" / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        load_prompts(config, REAL)
    found = load_prompts(config, RANDOM)
    assert found.tokenizer is None
    assert len(found.train[0].tokens) == 7


def test_random_weights_use_a_local_tokenizer_unless_the_vocabulary_was_shrunk(job):
    config = job(["1"])
    assert load_prompts(config, RANDOM).train[0].tokens == (8, 1, 9)
    shrunk = config.with_values({"actor_rollout_ref.model.override_config": {"vocab_size": 4}})
    assert load_prompts(shrunk, RANDOM).tokenizer is None


def test_max_samples_takes_the_first_rows_or_a_seeded_sample(job):
    prompts = list("01234567")
    assert tokens(job(prompts, train_max_samples=2, shuffle=False)) == [(8, 0, 9), (8, 1, 9)]
    first, again, other = (tokens(job(prompts, train_max_samples=4, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert len(set(first)) == 4


def test_the_fingerprint_follows_content_and_not_files(job):
    def fingerprint(*files, **settings):
        return load_prompts(job(*files, **settings), REAL).fingerprint

    assert fingerprint(["1", "2"]) == fingerprint(["1"], ["2"])
    assert len({fingerprint(["1", "2"]), fingerprint(["2", "1"]), fingerprint(["1", "2"], truth="2")}) == 3


def test_each_epoch_is_a_new_order_without_its_short_batch():
    config = Config(data={"train_batch_size": 4})
    epochs = [[i for step in steps for i in batch_at(14, config, step)] for steps in (range(3), range(3, 6))]
    assert [len(set(epoch)) for epoch in epochs] == [12, 12]
    assert epochs[0] != epochs[1]
    assert batch_at(14, config.with_values({"trainer.n_gpus_per_node": 4}), 1) == epochs[0][4:8]
    assert batch_at(14, config.with_values({"trainer.seed": 1}), 1) != epochs[0][4:8]
    assert batch_at(14, config.with_values({"data.shuffle": False}), 4) == [4, 5, 6, 7]


def test_the_starter_task_fills_any_batch_with_right_answers():
    values = {"actor_rollout_ref.model.path": "nobody/uncached", "data.max_prompt_length": 2}
    found = load_prompts(Config().with_values(values | {"data.train_batch_size": 2000}), RANDOM)
    assert len(found.train) >= 2000
    assert found.val
    for prompt in [*found.train, *found.val]:
        assert sum(map(int, re.findall(r"\d+", prompt.text))) == int(prompt.ground_truth)
        assert len(prompt.tokens) == 2


def test_checking_the_starter_job_imports_no_heavy_library():
    code = (
        "import sys; from trainer.runtime.preflight import *; check_inputs(Config(), Rehearsal());"
        "print({'torch', 'transformers', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("truth", ["0+4=4\n#### 4", "#### 4", "$4", "1/2", "four", "", ["4"], True, 1e-7])
def test_a_ground_truth_that_can_never_score_is_refused(job, truth):
    with pytest.raises(InputError, match=r"0\.json, row 1: .*openai/gsm8k can never match"):
        check_inputs(job(["1"], truth=truth), REAL)


@pytest.mark.parametrize("truth", ["4", " 1,000\n", "-2.5", 4, 4.0])
def test_a_ground_truth_that_can_score_is_accepted(job, truth):
    assert check_inputs(job(["1"], truth=truth), REAL).train[0].ground_truth == truth


def test_only_the_rows_that_a_built_in_scorer_gets_must_suit_it(job, tmp_path):
    config = job(["1"], source="starter/arithmetic", truth="-3")
    (tmp_path / "reward.py").write_text("def compute_score(**_): return 1")
    assert check_inputs(
        config.with_values({"reward.custom_reward_function.path": f"{tmp_path}/reward.py"}), REAL
    )
    with_model = config.with_values({"reward.reward_model.enable": True})
    assert check_inputs(with_model, REAL)
    for refused in (config, with_model.with_values({"data.val_files": config.data.train_files})):
        with pytest.raises(InputError, match="can never match the ground truth '-3'"):
            check_inputs(refused, REAL)


def test_a_folder_of_shards_gives_the_prompts_of_one_file(job, tmp_path):
    prompts = [" ".join(str(number)) for number in range(12)]
    whole = load_prompts(job(prompts), REAL)
    config = job(*([prompt] for prompt in prompts), train_files=[f"{tmp_path}/*.json"])
    sharded = load_prompts(config, REAL)
    assert [prompt.tokens for prompt in sharded.train] == [prompt.tokens for prompt in whole.train]
    assert sharded.fingerprint == whole.fingerprint
    assert sharded.train[10].origin == f"{tmp_path}/10.json, row 1"


#: Each job's settings, then the order of its rows, its first batch and its fingerprint under version 0.1.0.
RELEASED = [
    ({}, [1, 2, 3, 4, 5, 6, 7, 8, 9, 10], [2, 5, 7], "bac1636496589dca"),
    ({"train_max_samples": 6}, [6, 8, 4, 2, 7, 10], [1, 2, 3], "6ed0ed3252372dcc"),
    ({"train_max_samples": 4, "shuffle": False}, [1, 2, 3, 4], [0, 1, 2], "9097918b3d3883e9"),
    (
        {"train_max_samples": 8, "seed": 3, "max_prompt_length": 7, "filter_overlong_prompts": True},
        [2, 6, 5, 1, 3],
        [0, 3, 1],
        "47e20bf5f6825f71",
    ),
    (
        {"extra_info": '{"index": 0}', "max_prompt_length": 4, "truncation": "left"},
        [1, 2, 3, 4, 5, 6, 7, 8, 9, 10],
        [2, 5, 7],
        "b2d3cb6946240cd5",
    ),
]


@pytest.mark.parametrize(("settings", "order", "batch", "fingerprint"), RELEASED)
def test_the_order_and_the_fingerprint_are_those_that_checkpoints_hold(
    job, settings, order, batch, fingerprint
):
    config = job([" ".join(str(7**power)) for power in range(10)], train_batch_size=3, **settings)
    found = load_prompts(config, REAL)
    assert [int(prompt.origin.rpartition(" ")[2]) for prompt in found.train] == order
    assert batch_at(len(found.train), config, 0) == batch
    assert found.fingerprint[:16] == fingerprint


def test_extra_info_that_was_stored_as_text_is_decoded(job):
    assert load_prompts(job(["1"], extra_info='{"index": 0}'), REAL).train[0].extra_info == {"index": 0}


def test_mapped_prompts_behave_as_a_list(job, monkeypatch):
    monkeypatch.setattr(mapped, "BATCH_SIZE", 700)  # a few prompts
    found = load_prompts(job(list("0123456789")), REAL)
    prompts = list(found.train)
    assert [prompt.tokens[1] for prompt in prompts] == list(range(10))
    assert [found.train[index] for index in range(-10, 10)] == prompts * 2
    assert (found.train[3:99], found.train[::-2]) == (prompts[3:], prompts[::-2])
    assert found.train and not found.val
    with pytest.raises(IndexError):
        found.train[10]


def test_ranks_and_later_runs_tokenize_the_rows_once(job, tokenized, caplog):
    config = job(["1", "2", "3 3"], max_prompt_length=3, filter_overlong_prompts=True)
    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(tokens, [config] * 4)) == [[(8, 1, 9), (8, 2, 9)]] * 4
    caplog.clear()
    assert len(tokens(config.with_values({"trainer.seed": 5, "data.train_batch_size": 2}))) == 2
    assert len(tokenized) == 3
    assert "Dropped 1 of the 3" in caplog.text


def test_the_cache_follows_the_file_the_settings_and_the_tokenizer(job, tmp_path):
    assert tokens(job(["1"])) == [(8, 1, 9)]
    before = (tmp_path / "0.json").stat()
    config = job(["2"])
    os.utime(tmp_path / "0.json", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens(config) == [(8, 2, 9)]
    assert tokens(job(["2"], apply_chat_template_kwargs={"end": 7})) == [(8, 2, 7)]
    assert tokens(job(["2"], max_prompt_length=2, truncation="left")) == [(2, 9)]
    assert tokens(job(["2"], template=TEMPLATE.replace("content", "content | replace('2', '5')"))) == [
        (8, 5, 9)
    ]
    saved = json.loads((tmp_path / "model/tokenizer.json").read_text())
    saved["model"]["vocab"] |= {"2": 3, "3": 2}
    (tmp_path / "model/tokenizer.json").write_text(json.dumps(saved))
    assert tokens(config) == [(8, 3, 9)]


def test_the_cache_follows_a_template_that_writes_the_time(job):
    config = job(["1"], template="{{ strftime_now('%s%f') }}")
    assert load_prompts(config, REAL).train[0].text != load_prompts(config, REAL).train[0].text


def test_a_file_that_changes_while_it_is_read_is_not_cached(job, monkeypatch, cache):
    config, write = job(["1"]), mapped.MappedSequence.write
    monkeypatch.setattr(mapped.MappedSequence, "write", lambda *given: job(["2"]) and write(*given))
    with pytest.raises(InputError, match=r"0\.json changed while"):
        tokens(config)
    assert [path.suffix for path in cache.iterdir()] == [".lock"]


@pytest.mark.parametrize("size", [0, 300])
def test_a_cut_cache_file_is_made_again(job, cache, tokenized, size):
    tokens(config := job(["1"]))
    [stored] = cache.glob("*.arrow")
    os.truncate(stored, size)
    assert tokens(config) == tokens(config) == [(8, 1, 9)]
    assert len(tokenized) == 2


def test_prompts_load_where_no_cache_can_be_kept(job, tmp_path, caplog):
    (tmp_path / "cache").write_text("not a folder")
    assert tokens(job(["1"])) == [(8, 1, 9)]
    assert "XDG_CACHE_HOME" in caplog.text


def test_old_cache_files_go_unless_they_are_in_use_or_not_ours(job, cache):
    in_use = load_prompts(job(["1"]), REAL)
    [kept] = cache.glob("*.arrow")
    tokens(job(["2"]))
    (cache / "notes.txt").write_text("mine")
    old = set(cache.iterdir())
    for path in old:
        os.utime(path, (0, 0))
    tokens(job(["3"]))
    assert old & set(cache.iterdir()) == {kept, cache / "notes.txt"}
    assert in_use.train[0].tokens == (8, 1, 9)
