import re

import pytest

from tests.support.jobs import own_job, refusal
from tests.support.processes import alive, wait_until
from tests.support.scoring import rows, scored
from trainer.config.keys import REWARD_ARGUMENTS
from trainer.config.reward_rules import LengthPenalty, length_penalty
from trainer.errors import InputError, RewardError
from trainer.rewards.function import RewardProcess

BATCH = "def compute_score(data_sources, solution_strs, ground_truths, extra_infos, bonus=0):\n    "
NEW = "reward.reward_kwargs.overlong_buffer_cfg"


def job(folder, manager, source, *arguments):
    (folder / "reward.py").write_text(f"import asyncio, os, subprocess, time\n{source}\n")
    named = (f"custom_reward_function.path={folder / 'reward.py'}", f"reward_model.reward_manager={manager}")
    return own_job(*named, *arguments).config


def results(process, texts):
    process.submit(rows(len(texts)), texts)
    process.collect(heartbeat=int)
    return process.results


@pytest.mark.parametrize(
    ("section", "manager"),
    [
        (NEW, ["reward.reward_manager.name=dapo"]),
        ("+reward_model.reward_kwargs.overlong_buffer_cfg", ["reward_model.reward_manager=dapo"]),
        ("reward_model.overlong_buffer", ["reward_manager.name=dapo"]),
        ("reward_model.overlong_buffer", []),
    ],
)
def test_every_spelling_of_the_length_penalty_means_the_same(section, manager, monkeypatch):
    monkeypatch.setenv("BUFFER", "128")
    settings = ("enable=True", "len=${oc.env:BUFFER}", "penalty_factor=0.5", "log=True")
    loaded = own_job(*manager, *(f"{section}.{setting}" for setting in settings))
    assert length_penalty(loaded.config) == LengthPenalty(512, 128, 0.5, reported=True)
    assert loaded.notes == []


@pytest.mark.parametrize(
    "arguments",
    [
        (f"{NEW}.enable=true",),
        ("reward_model.overlong_buffer.enable=true", "reward_model.reward_manager=naive"),
        ("reward_model.reward_manager=dapo", f"{NEW}.len=9999"),
    ],
)
def test_a_penalty_that_verl_would_not_apply_is_noted(arguments):
    loaded = own_job(*arguments)
    assert length_penalty(loaded.config) is None and NEW in "".join(loaded.notes)


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        (f"{NEW}.len=0", "len=0 must be from 1"),
        (f"{NEW}.len=513", "data.max_response_length=512"),
        ("reward.reward_kwargs.max_resp_len=63", "max_resp_len=63"),
        ("reward.reward_kwargs.judge=strict", REWARD_ARGUMENTS),
        (f"{NEW}.length=3", f"The nearest is {NEW}.len."),
    ],
)
def test_a_penalty_that_cannot_work_is_refused(argument, words):
    assert words in refusal(
        "reward.reward_manager.name=dapo", f"{NEW}.enable=true", f"{NEW}.len=64", argument
    )


def test_the_penalty_applies_to_a_built_in_scorer_and_leaves_its_accuracy():
    buffer = ("enable=true", "len=256", "penalty_factor=1")
    config = own_job(*(f"reward_model.overlong_buffer.{setting}" for setting in buffer)).config
    values, extras = scored(config, rows(3, "aime25"), [256, 384, 512])
    assert values.tolist() == [-1, -1.5, -2]
    assert list(extras.values()) == [{"score": -1, "acc": 0}] * 3


@pytest.mark.parametrize(
    "body",
    [
        "return [bonus + len(text) * len(solution_strs) for text in solution_strs]",
        "import numpy; return bonus + 3 * numpy.array([len(text) for text in solution_strs])",
        "return [{'score': bonus + 3 * (info['index'] + 1)} for info in extra_infos]",
    ],
)
def test_a_batch_function_gets_lists_and_the_managers_arguments(tmp_path, body):
    with RewardProcess(
        job(tmp_path, "batch", BATCH + body, "+reward_model.reward_kwargs.bonus=10")
    ) as process:
        assert [result.score for result in results(process, ["a", "bb", "ccc"])] == [13, 16, 19]
        assert results(process, []) == []


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("[1]", "1 results for 2 responses"),
        ("1.0", "a float, not a list"),
        ("[1, None]", "None for response 2"),
    ],
)
def test_a_batch_function_must_score_every_response(tmp_path, value, words):
    with RewardProcess(job(tmp_path, "batch", f"{BATCH}return {value}")) as process:
        with pytest.raises(RewardError, match=f"On a batch of 2 responses, .* returned {words}"):
            results(process, ["a", "b"])
        assert process.results == []


def test_a_function_of_the_other_form_is_refused_with_the_manager_that_suits_it(tmp_path):
    config = job(tmp_path, "naive", BATCH + "return []")
    with RewardProcess(config) as process, pytest.raises(InputError, match=r"reward_manager\.name=batch"):
        process.load(heartbeat=int)


def test_gdpo_tells_the_function_the_experiments_name(tmp_path):
    source = "def compute_score(extra_info, **_): return extra_info['experiment_name'] == 'run'"
    with RewardProcess(job(tmp_path, "gdpo", source)) as process:
        assert results(process, [""])[0].score == 1


def test_prime_calls_by_position_and_outlives_calls_that_raise_die_or_hang(tmp_path):
    source = "def compute_score(task, completion, reference, info): return eval(completion), 'details'"
    hang = f"subprocess.run('echo $$ > {tmp_path / 'pid'}; exec sleep 600', shell=True)"
    with RewardProcess(job(tmp_path, "prime", source, "reward.timeout=2")) as process:
        found = results(process, ["1", "1 / 0", "os._exit(3)", hang, "int(reference)"])
        assert [result.score for result in found] == [1, 0, 0, 0, 2]
        reasons = ("row 2, .*ZeroDivisionError", "row 3, .*status 3", "row 4, .*within 2 seconds")
        assert all(
            re.search(reason, result.failure) for reason, result in zip(reasons, found[1:4], strict=True)
        )
        wait_until(lambda: not alive(int((tmp_path / "pid").read_text())))
        assert results(process, ["5"])[0].score == 5


def test_prime_runs_calls_at_once(tmp_path):
    source = f"""def compute_score(solution_str, **_):
    os.mkdir({str(tmp_path)!r} + "/began" + solution_str)
    while sum(name.startswith("began") for name in os.listdir({str(tmp_path)!r})) < 3: time.sleep(0.05)
    return 1"""
    with RewardProcess(job(tmp_path, "prime", source, "reward.timeout=60")) as process:
        assert [result.score for result in results(process, list("123"))] == [1, 1, 1]


def test_prime_ends_an_async_call_that_hangs(tmp_path):
    source = "async def compute_score(solution_str, **_): return await asyncio.sleep(int(solution_str), 1)"
    with RewardProcess(job(tmp_path, "prime", source, "reward.timeout=1")) as process:
        slow, quick = results(process, ["600", "0"])
    assert (slow.score, quick.score) == (0, 1) and "reward.timeout" in slow.failure


def test_under_prime_failures_are_counted_and_a_function_that_never_works_stops_the_run(tmp_path, caplog):
    source = "def compute_score(solution_str, **_): return {'score': 1 / (len(solution_str) - 1), 'style': 7}"
    config = job(tmp_path, "prime", source)
    values, extras = scored(config, rows(2), [1, 2])
    assert values.tolist() == [0, 0.5] and "1 of 2 responses" in caplog.text and "row 1" in caplog.text
    assert extras == {
        0: {"score": 0, "style": 0, "call_failed": 1},
        1: {"score": 0.5, "style": 7, "call_failed": 0},
    }
    with pytest.raises(RewardError, match=r"Every call .*ZeroDivisionError"):
        scored(config, rows(2), [1, 1])
