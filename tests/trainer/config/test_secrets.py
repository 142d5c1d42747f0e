import pytest

from trainer.config.keys import ENGINE_ARGUMENTS, REWARD_ARGUMENTS
from trainer.config.load import dump_config, load_job
from trainer.config.secrets import (
    MASK,
    mask_assignments,
    masked,
    masked_argument,
    public_arguments,
    redact,
    resolved_arguments,
    secret_values,
    with_secrets_of,
)
from trainer.errors import InputError

KEY = "sk-proj-Zq81/x+Yb0"


def job(*overrides, file=None):
    return load_job(file, overrides).config


@pytest.mark.parametrize("name", ["api_key", "key", "HF_TOKEN", "clientSecret", "apikey", "judge.password"])
def test_a_string_named_like_a_secret_is_masked_and_can_be_restored(name):
    config = job(f"+{REWARD_ARGUMENTS}.{name}={KEY}", f"+{REWARD_ARGUMENTS}.model=judge")
    assert secret_values(config) == {f"{REWARD_ARGUMENTS}.{name}": KEY}
    assert KEY not in masked(config).model_dump_json()
    assert masked(config).value(REWARD_ARGUMENTS)["model"] == "judge"
    assert with_secrets_of(masked(config), config) == config


@pytest.mark.parametrize("argument", ["monkey=bars", "max_tokens=many", "key_name=x", "token=7"])
def test_other_arguments_are_left_alone(argument):
    config = job(f"+{REWARD_ARGUMENTS}.{argument}", "data.prompt_key=question")
    assert masked(config) == config


def test_secrets_in_lists_and_in_the_engines_arguments_are_masked():
    config = job(
        f"+{REWARD_ARGUMENTS}={{judges:[{{api_key:first1}}],api_key:[second2,third3],weight:0.5}}",
        "+rollout.engine_kwargs.vllm.hf_token=hf_fourth",
    )
    assert sorted(secret_values(config).values()) == ["first1", "hf_fourth", "second2", "third3"]
    assert set(secret_values(masked(config)).values()) == {MASK}
    assert set(public_arguments(config).values()) == {None, 0.5}


@pytest.mark.parametrize(
    "section", [REWARD_ARGUMENTS, "custom_reward_function.reward_kwargs", *ENGINE_ARGUMENTS.values()]
)
def test_a_reference_to_the_environment_is_resolved_only_when_it_is_used(section, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    config = job(
        f"+{section}.auth='Bearer ${{oc.env:JUDGE_KEY}} ${{trainer.seed}}'",
        f"+{section}.plain='\\${{oc.env:JUDGE_KEY}}'",
        f"+{section}.seed=${{trainer.seed}}",
    )
    file = tmp_path / "best.yaml"
    file.write_text(dump_config(config))
    assert KEY not in file.read_text() + config.model_dump_json()
    assert job(file=file) == masked(config) == config
    key = section if section in ENGINE_ARGUMENTS.values() else REWARD_ARGUMENTS
    expected = {"auth": f"Bearer {KEY} 42", "plain": "${oc.env:JUDGE_KEY}", "seed": 42}
    assert resolved_arguments(config, key) == expected
    monkeypatch.delenv("JUDGE_KEY")
    with pytest.raises(InputError, match=r"auth.*JUDGE_KEY"):
        resolved_arguments(job(file=file), key)


def test_another_key_cannot_take_a_kept_reference_for_plain_text():
    with pytest.raises(InputError, match="experiment_name"):
        job(
            f"+{REWARD_ARGUMENTS}.user=${{oc.env:USER}}",
            f"trainer.experiment_name=${{{REWARD_ARGUMENTS}.user}}",
        )


def test_redacting_finds_literal_and_referenced_values_also_inside_a_url(monkeypatch):
    monkeypatch.setenv("JUDGE_AUTH", "from-the-shell")
    config = job(f"+{REWARD_ARGUMENTS}.api_key={KEY}", f"+{REWARD_ARGUMENTS}.auth=${{oc.env:JUDGE_AUTH}}")
    text = f"401 for {KEY} at /v1?key=sk-proj-Zq81%2Fx%2BYb0 as from-the-shell"
    assert redact(text, config) == f"401 for {MASK} at /v1?key={MASK} as {MASK}"


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (".api_key=abc123", f".api_key={MASK}"),
        (".api_key='a b,c'", f".api_key={MASK}"),
        ("={api_key:abc123,n:2}", f"={{api_key:{MASK},n:2}}"),
        ("={judge:{token:'a}b'}}", f"={{judge:{{token:{MASK}}}}}"),
        (".api_key=${oc.env:KEY}", ".api_key=${oc.env:KEY}"),
        (".model=judge", ".model=judge"),
    ],
)
def test_overrides_are_masked_as_text(written, shown):
    assert mask_assignments(f"+{REWARD_ARGUMENTS}{written}") == f"+{REWARD_ARGUMENTS}{shown}"


@pytest.mark.parametrize(
    "override",
    [
        f"+{REWARD_ARGUMENTS}.api_key=abc123,abc123",
        f"+{REWARD_ARGUMENTS}={{api_key:abc123",
        f"+{REWARD_ARGUMENTS}={{api_key:abc123,url:${{missing}}}}",
        "+reward.reward_kwargs.api_key=abc123",
        f"+{REWARD_ARGUMENTS}=[{{api_key:abc123}}]",
    ],
)
def test_a_refusal_does_not_repeat_the_secret(override):
    with pytest.raises(InputError) as refusal:
        job(override)
    assert "abc123" not in str(refusal.value)


def test_a_masked_job_is_refused_rather_than_run_with_the_mask():
    with pytest.raises(InputError, match="api_key is masked"):
        job(mask_assignments(f"+{REWARD_ARGUMENTS}.api_key={KEY}"))


def test_an_argument_that_repeats_a_secret_is_one():
    config = job(f"+{REWARD_ARGUMENTS}.api_key=abc123", f"+{REWARD_ARGUMENTS}.auth='Bearer ${{.api_key}}'")
    assert "abc123" not in masked(config).model_dump_json() + str(public_arguments(config))
    assert public_arguments(masked(config)) == public_arguments(config)
    assert with_secrets_of(masked(config), config) == config


@pytest.mark.parametrize(
    "argument",
    [
        f"+{REWARD_ARGUMENTS}.password=correct abc123",
        f"+{REWARD_ARGUMENTS}={{password:correct abc123}}",
        f"+{REWARD_ARGUMENTS}.judges=[{{api_key:abc123}}]",
        "+ray_kwargs.ray_init.runtime_env.env_vars.WANDB_API_KEY=abc123",
    ],
)
def test_a_commands_argument_loses_its_whole_secret(argument):
    assert "abc123" not in masked_argument(argument, job(argument))


def test_masking_leaves_the_rest_of_a_command_ready_to_paste(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    arguments = [f"+{REWARD_ARGUMENTS}.cache=${{oc.env:SCRATCH}}", "data.train_files=/scratch/train.parquet"]
    assert [masked_argument(argument, job(*arguments)) for argument in arguments] == arguments


def test_the_advice_on_a_malformed_argument_is_not_masked():
    with pytest.raises(InputError) as refusal:
        job(f"+{REWARD_ARGUMENTS}.pattern=(a")
    assert MASK not in str(refusal.value)
