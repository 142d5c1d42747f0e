"""The critic must read the actor's token ids as the actor does."""

import json

import pytest

from tests.support.models import CHARACTERS, SPECIAL, make_model
from tests.support.training import metrics, train, write_job
from tests.trainer.models.folders import ACTOR, CRITIC, job
from trainer.config.rehearsal import Rehearsal
from trainer.errors import InputError
from trainer.models.vocabulary import check_critic_vocabulary

TOKENS = len(SPECIAL) + len(CHARACTERS)
REAL, RANDOM = Rehearsal(), Rehearsal(random_weights=True)


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("actor"), vocab_size=64)


@pytest.mark.parametrize("rehearsal", [REAL, RANDOM])
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"0": 5, "1": 4}, "'0' has the id 4 for the actor and the id 5 for the critic"),
        ({"!": TOKENS}, f"'!' has no id for the actor and the id {TOKENS} for the critic"),
    ],
)
def test_other_ids_are_refused_in_a_table_of_the_same_size(actor, tmp_path, changes, named, rehearsal):
    file = make_model(tmp_path) / "tokenizer.json"
    stored = json.loads(file.read_text())
    stored["model"]["vocab"] |= changes
    file.write_text(json.dumps(stored))
    with pytest.raises(InputError, match=named):
        check_critic_vocabulary(job(actor, tmp_path), rehearsal)
    check_critic_vocabulary(job(actor, tmp_path, **{f"{CRITIC}.tokenizer_path": str(actor)}), rehearsal)


def test_padding_may_differ_but_every_token_needs_a_row(actor, tmp_path):
    for rows in (TOKENS, 128):
        check_critic_vocabulary(job(actor, make_model(tmp_path, vocab_size=rows)), REAL)
    with pytest.raises(InputError, match=f"vocab_size is {TOKENS - 1}"):
        check_critic_vocabulary(job(actor, make_model(tmp_path, vocab_size=TOKENS - 1)), REAL)


def test_a_critic_without_a_tokenizer_needs_a_row_for_each_of_the_actors(actor, tmp_path):
    (make_model(tmp_path, vocab_size=64) / "tokenizer.json").unlink()
    check_critic_vocabulary(job(actor, tmp_path), REAL)
    (make_model(tmp_path, vocab_size=63) / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="smaller vocabulary"):
        check_critic_vocabulary(job(actor, tmp_path), REAL)


def test_presets_of_one_family_go_together_without_a_download(hub):
    check_critic_vocabulary(job("qwen2.5-7b", "qwen2.5-1.5b"), RANDOM)
    check_critic_vocabulary(job("qwen2.5-1.5b", "qwen2.5-7b"), RANDOM)
    with pytest.raises(InputError, match="smaller vocabulary"):
        check_critic_vocabulary(job("qwen2.5-7b", "llama-3.2-1b"), RANDOM)
    assert hub.requests == []


@pytest.mark.slow
def test_a_critic_with_less_padding_reads_all_that_the_actor_emits(tmp_path):
    values = {
        f"{ACTOR}.path": str(make_model(tmp_path / "actor", vocab_size=512)),
        f"{CRITIC}.path": str(make_model(tmp_path / "critic", vocab_size=TOKENS)),
        "algorithm.adv_estimator": "gae",
        "data": {"train_batch_size": 2, "max_response_length": 8},
        "trainer": {"total_training_steps": 1, "val_before_train": False},
    }
    train(write_job(tmp_path, values), tmp_path / "run")
    assert metrics(tmp_path / "run")[0]["critic/grad_norm"] > 0
