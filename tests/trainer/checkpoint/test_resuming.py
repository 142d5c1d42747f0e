"""Which checkpoints a job may resume, and the arguments that the refusal gives."""

import json
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.jobs import own_job
from trainer.checkpoint.identity import identity
from trainer.checkpoint.resuming import check_identity, resume_arguments
from trainer.config.rehearsal import Rehearsal
from trainer.errors import InputError

FUNCTION = "reward.custom_reward_function"
ARGUMENTS = f"++{FUNCTION}.reward_kwargs"
CHECKPOINT = Path("run/global_step_4")


@pytest.fixture
def identify(tmp_path):
    (tmp_path / "reward.py").write_text("def compute_score(**_):\n    return 1\n")
    base = [f"{FUNCTION}.path={tmp_path}/reward.py", f"{ARGUMENTS}={{api_key:abc123,scale:2}}"]
    base += ["algorithm.use_kl_in_reward=true", "actor.use_kl_loss=true", "algorithm.kl_ctrl.type=adaptive"]

    def identify(*overrides, data="rows"):
        inputs = SimpleNamespace(prompts=SimpleNamespace(fingerprint=data), sources={})
        return identity(own_job(*base, *overrides).config, Rehearsal(), inputs)

    return identify


@pytest.mark.parametrize(
    "change",
    [
        *("actor.optim.lr=0.5", "critic.optim.lr=0.5", "actor.optim.lr_warmup_steps=9"),
        *("actor.clip_ratio=0.5", "actor.clip_ratio_high=0.5", "critic.cliprange_value=0.1"),
        *("actor.kl_loss_coef=0.5", "actor.use_kl_loss=false", "algorithm.kl_penalty=abs"),
        *("algorithm.kl_ctrl.kl_coef=0.5", "algorithm.kl_ctrl.target_kl=0.5", "rollout.temperature=0.5"),
        *("trainer.seed=1", "data.seed=1", "rollout.seed=1", "trainer.experiment_name=other"),
        *(f"{FUNCTION}.name=other", f"{ARGUMENTS}.scale=3", f"{ARGUMENTS}.added=1"),
    ],
)
def test_another_experiment_is_refused_unless_its_checkpoint_is_named(identify, change):
    key, _, value = change.lstrip("+").partition("=")
    with pytest.raises(InputError, match=rf"(?si){key}: \S+ then, {value} now.*resume_path.*=disable"):
        check_identity(CHECKPOINT, identify(), identify(change), named=False)
    check_identity(CHECKPOINT, identify(), identify(change), named=True)


@pytest.mark.parametrize(
    "change",
    [
        *("trainer.total_training_steps=9", "trainer.save_freq=3", "actor.ppo_max_token_len_per_gpu=4096"),
        *(f"{ARGUMENTS}.api_key=renewed", f"{ARGUMENTS}.hf_token=added"),
        f"{ARGUMENTS}.api_key=${{oc.env:HOME}}",
    ],
)
def test_speed_settings_and_secrets_may_change(identify, change):
    assert identify(change) == identify()
    assert "abc123" not in json.dumps(identify())


def test_the_reward_file_counts_by_its_content(identify, tmp_path):
    saved, moved = identify(), shutil.copy(tmp_path / "reward.py", tmp_path / "moved.py")
    assert identify(f"{FUNCTION}.path={moved}") == saved
    (tmp_path / "reward.py").write_text("def compute_score(**_):\n    return 0\n")
    with pytest.raises(InputError, match=f"{FUNCTION}.content"):
        check_identity(CHECKPOINT, saved, identify(), named=False)


GRADER = {
    "code/reward.py": "import json, helper\ndef compute_score(**_):\n    from grading.maths import grade",
    "code/helper.py": "import helper, broken, shared",
    "code/broken.py": "print 1",
    "code/grading/__init__.py": "from . import units",
    "code/grading/units.py": "",
    "code/grading/maths.py": "from .latex.parse import *",
    "code/grading/latex/parse.py": "from ..symbols import PI",
    "code/grading/symbols.py": "PI = 3",
    "code/unused.py": "",
    "shared.py": "",
}


@pytest.mark.parametrize("edited", list(GRADER)[1:])
def test_the_modules_that_the_reward_file_imports_count_too(identify, tmp_path, monkeypatch, edited):
    monkeypatch.chdir(tmp_path)
    for name, source in GRADER.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(source)
    saved = identify(f"{FUNCTION}.path=code/reward.py")
    Path(edited).write_text(GRADER[edited] + "\nTOLERANCE = 0.1")
    Path("code").rename("moved")
    now = identify(f"{FUNCTION}.path=moved/reward.py")
    module = edited.removeprefix("code/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    if module == "unused":
        assert now == saved
    else:
        with pytest.raises(InputError, match=rf"settings:\n  {FUNCTION}.imports.{module}: .*\nTo resume"):
            check_identity(CHECKPOINT, saved, now, named=False)


@pytest.mark.parametrize("named", [False, True])
def test_other_data_is_never_resumed_unless_the_seed_picked_it(identify, named):
    with pytest.raises(InputError, match="belongs to another job") as refusal:
        check_identity(CHECKPOINT, identify(), identify(data="others"), named=named)
    assert "resume_path" not in str(refusal.value)
    check_identity(CHECKPOINT, identify(), identify("trainer.seed=1", data="others"), named=True)


@pytest.mark.parametrize("name", ["plain", "my run", "a,b=[c]", 'it\'s "so"', "${x} $HOME", "größe\\"])
def test_the_arguments_that_resume_can_be_pasted(tmp_path, name):
    checkpoint = tmp_path / name / "global_step_4"
    settings = own_job("trainer.resume_mode=auto", *shlex.split(resume_arguments(checkpoint))).config.trainer
    assert (settings.resume_mode, settings.resume_from_path) == ("resume_path", str(checkpoint))
