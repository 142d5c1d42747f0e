"""An estimator or a loss in the user's own file."""

import re

import pytest

from tests.support.models import make_model
from tests.support.processes import ROOT
from tests.support.simulated_pool import make_space
from tests.support.training import train, write_job
from trainer.checkpoint.identity import identity
from trainer.checkpoint.resuming import check_identity
from trainer.config.load import load_job
from trainer.config.rehearsal import Rehearsal
from trainer.errors import InputError
from trainer.runtime.inputs import Inputs
from trainer.runtime.preflight import check_inputs
from tuner.run.fallbacks import step_down

LOSS = "actor_rollout_ref.actor.policy_loss"
HEAD = "from trainer.algorithms.losses import PolicyLoss\n"
MIXING = HEAD + "def policy_loss(t): return PolicyLoss(-(t.advantages - t.advantages.mean()) * t.log_probs)"


def loss_in(file):
    return [f"{LOSS}.loss_mode=custom", f"{LOSS}.custom_loss.path={file}"]


def estimator_in(file):
    return ["algorithm.adv_estimator=custom", f"algorithm.custom_estimator.path={file}"]


def job(*overrides, **flags):
    return load_job(None, overrides, device="cpu", **flags).config


def manuals_example():
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/algorithms.md").read_text(), re.DOTALL))


@pytest.mark.parametrize(
    ("choose", "source", "message"),
    [
        (loss_in, None, "custom_loss: The file .* does not exist"),
        (loss_in, "def policy_loss(:", "does not import: SyntaxError"),
        (loss_in, "def loss(t): pass", "has no function policy_loss"),
        (loss_in, "def policy_loss(t): return t.log_probs", "a PolicyLoss with one value for each token"),
        (
            loss_in,
            HEAD + "def policy_loss(t): return PolicyLoss(t.log_probs.sum())",
            "one value for each token",
        ),
        (loss_in, HEAD + "def policy_loss(t): return PolicyLoss(t.advantages)", "has no gradient"),
        (loss_in, MIXING, "changes with the responses that share a micro-batch"),
        (
            estimator_in,
            "def estimate_advantages(b): return {'advantages': b.totals()}",
            "of the mask's shape",
        ),
        (
            estimator_in,
            "def estimate_advantages(b): return b.columns['values']",
            "KeyError: 'values' .*line 1",
        ),
    ],
)
def test_a_file_that_cannot_work_is_refused(tmp_path, choose, source, message):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        check_inputs(job(*choose(tmp_path / "mine.py")), Rehearsal())


@pytest.mark.slow
def test_the_refusal_has_status_2_and_comes_before_any_model(tmp_path):
    (tmp_path / "mine.py").write_text(MIXING)
    file = write_job(tmp_path, {"actor_rollout_ref.model.path": str(make_model(tmp_path / "model"))})
    (tmp_path / "model/model.safetensors").write_bytes(b"")
    assert "depends_on_micro_batch=true" in train(
        file, tmp_path / "run", *loss_in(tmp_path / "mine.py"), status=2
    )


def test_the_code_counts_in_a_checkpoint_by_its_content(tmp_path):
    model = str(make_model(tmp_path / "model"))

    def identity_with(name, source, encoding="utf-8"):
        (tmp_path / name).write_bytes(source.encode(encoding))
        config = job(*loss_in(tmp_path / name), *estimator_in(tmp_path / name), model=model)
        return identity(config, Rehearsal(), Inputs.open(config, Rehearsal()))

    saved = identity_with("first.py", source := manuals_example())
    moved = identity_with("moved-on-windows.py", source.replace("\n", "\r\n"))
    check_identity(tmp_path, saved, moved, named=False)
    with pytest.raises(InputError, match=r"(?s)custom_estimator\.content.*custom_loss\.content"):
        check_identity(
            tmp_path, saved, identity_with("edited.py", source + "SCALE = 2", "utf-8-sig"), named=False
        )


def test_nothing_changes_the_micro_batches_of_a_loss_that_depends_on_them(tmp_path):
    (tmp_path / "mine.py").write_text(MIXING)
    overrides = (*loss_in(tmp_path / "mine.py"), f"{LOSS}.custom_loss.depends_on_micro_batch=true")
    check_inputs(job(*overrides), Rehearsal())

    def changed(space):
        config, keys = space.job, set(space.values)
        while changes := step_down(config, "update_actor", "CUDA out of memory"):
            config, keys = config.with_values(changes), keys | changes.keys()
        return keys

    free, bound = (
        changed(make_space("ppo-7b", *each, space="long-context", emulate=False))
        for each in (overrides[:2], overrides)
    )
    kept = {key.removeprefix("actor_rollout_ref.") for key in free - bound}
    assert {"actor.ppo_max_token_len_per_gpu", "actor.ulysses_sequence_parallel_size"} <= kept
    assert "actor_rollout_ref.ref.log_prob_max_token_len_per_gpu" in bound
