"""A model is downloaded once, and the hub is not asked about one that is wholly cached."""

import io
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.support.models import make_model
from tests.trainer.models.folders import ACTOR, job, store_weights
from trainer.config.rehearsal import Rehearsal
from trainer.data.tokenizer import local_tokenizer
from trainer.errors import InputError
from trainer.models.vocabulary import check_critic_vocabulary
from trainer.pretrained import progress
from trainer.pretrained.downloads import download_models
from trainer.pretrained.files import names_in
from trainer.runtime.inputs import Inputs

REAL, RANDOM = Rehearsal(), Rehearsal(random_weights=True)


@pytest.fixture
def actor(hub):
    return store_weights(make_model(hub.root / "some/actor"), "model.safetensors", shards=2)


def cache_with_the_client(hub, names):
    for name in names:
        hf_hub_download("some/actor", name)
    hub.requests.clear()
    hub.downloads.clear()


def test_every_role_is_downloaded_once_and_then_no_rank_asks_the_hub(hub, actor):
    make_model(hub.root / "some/critic", seed=1)
    make_model(hub.root / "some/scorer", classifier=True)
    make_model(hub.root / "some/words")
    (actor / "training_args.bin").write_bytes(b"unused")
    values = {
        f"{ACTOR}.tokenizer_path": "some/words",
        "reward.reward_model.enable": True,
        "reward.reward_model.model_path": "some/scorer",
    }
    config = job("some/actor", "some/critic", **values)
    download_models(config, REAL)
    assert len(hub.downloads) == len(set(hub.downloads))
    unused = {"some/actor/training_args.bin", "some/actor/tokenizer.json", "some/words/model.safetensors"}
    assert unused.isdisjoint(hub.downloads)
    hub.requests.clear()
    download_models(config, REAL)
    check_critic_vocabulary(config, REAL)
    inputs = Inputs.open(config, REAL)
    assert inputs.prompts.tokenizer.chat_template
    assert inputs.reward_tokenizer.chat_template
    assert hub.requests == []


@pytest.mark.parametrize("both", [True, False])
def test_only_one_format_of_the_weights_is_downloaded(hub, both):
    store_weights(make_model(hub.root / "some/actor"), "pytorch_model.bin", shards=2, keep=both)
    download_models(job("some/actor"), REAL)
    weights = {name.rpartition("/")[2] for name in hub.downloads if name.endswith((".bin", ".safetensors"))}
    assert weights == ({"model.safetensors"} if both else {"pytorch_model-1.bin", "pytorch_model-2.bin"})


def test_random_weights_need_nothing_for_a_preset_and_only_the_config_of_another_model(hub, actor):
    download_models(job("Qwen/Qwen2.5-7B", "qwen2.5-1.5b"), RANDOM)
    assert hub.requests == []
    download_models(job("some/actor"), RANDOM)
    assert hub.downloads == ["some/actor/config.json"]
    download_models(job("some/actor"), REAL)
    assert sorted(hub.downloads) == sorted(f"some/actor/{name}" for name in names_in(actor))


def test_a_model_that_cannot_be_trained_is_refused_before_its_weights_are_downloaded(hub):
    (make_model(hub.root / "some/actor") / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(InputError, match="no causal model of the type t5"):
        download_models(job("some/actor"), REAL)
    assert hub.downloads == ["some/actor/config.json"]


def test_a_model_that_another_program_cached_needs_no_hub(hub, actor):
    cache_with_the_client(hub, names_in(actor))
    Inputs.open(job("some/actor"), REAL)
    assert hub.requests == []


@pytest.mark.parametrize("ours", [True, False], ids=["cached by us", "cached by another program"])
@pytest.mark.parametrize(
    "lost",
    [
        "model-2.safetensors",
        "model.safetensors.index.json",
        "generation_config.json",
        "chat_template.jinja",
        "tokenizer.json",
        "tokenizer_config.json",
    ],
)
def test_a_partly_cached_model_is_completed(hub, actor, lost, ours):
    if ours:
        download_models(job("some/actor"), REAL)
        next(hub.cache.glob(f"*/snapshots/*/{lost}")).resolve().unlink()
        hub.downloads.clear()
    else:
        cache_with_the_client(hub, names_in(actor) - {lost})
    download_models(job("some/actor"), REAL)
    assert hub.downloads == [f"some/actor/{lost}"]


def test_a_file_that_the_hub_lacks_too_is_asked_for_only_once(hub, actor):
    (actor / "chat_template.jinja").unlink()
    cache_with_the_client(hub, names_in(actor))
    for _ in range(2):
        download_models(job("some/actor"), REAL)
    assert hub.requests == ["/api/models/some/actor"]


def test_a_partly_cached_model_is_not_mixed_with_a_newer_revision(hub, actor):
    download_models(job("some/actor"), RANDOM)
    shutil.rmtree(actor)
    make_model(actor, num_hidden_layers=1)
    hub.commit = "d" * 40
    download_models(job("some/actor"), REAL)
    assert Inputs.open(job("some/actor"), REAL).sources["actor"].shape.layers == 1


def test_a_hub_that_never_answers_is_given_up_on_and_offline_mode_uses_the_cache(hub, actor, monkeypatch):
    cache_with_the_client(hub, names_in(actor) - {"generation_config.json"})
    monkeypatch.setattr("trainer.pretrained.hub.TIMEOUT_SECONDS", 0.1)
    hub.answering.clear()
    with pytest.raises(InputError, match=r"(?s)timed out.*HF_HUB_OFFLINE=1"):
        download_models(job("some/actor"), REAL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    download_models(job("some/actor"), REAL)
    assert Inputs.open(job("some/actor"), REAL).prompts.tokenizer.chat_template


def test_a_copy_that_is_known_to_lack_a_file_is_never_used(hub, actor, monkeypatch):
    config = job("some/actor")
    download_models(config, REAL)
    assert local_tokenizer(config.actor_rollout_ref.model)
    next(hub.cache.glob("*/snapshots/*/chat_template.jinja")).unlink()
    assert local_tokenizer(config.actor_rollout_ref.model) is None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        download_models(config, REAL)


def test_an_unknown_model_is_refused_by_name(hub):
    with pytest.raises(InputError, match=r"some/typo is not a folder.*404"):
        download_models(job("some/typo"), REAL)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_in_a_terminal_and_plain_lines_elsewhere(hub, actor, monkeypatch, terminal):
    class Stderr(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stderr", Stderr())
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    download_models(job("some/actor"), REAL)
    shown = sys.stderr.getvalue()
    assert "Downloading some/actor" in shown
    assert "model-1.safetensors: " in shown
    assert ("%|" in shown, "\r" in shown, "kB of " in shown) == (terminal, terminal, not terminal)


def test_processes_that_start_together_share_one_download_and_import_no_torch(hub, actor):
    program = (
        "import sys\n"
        "from trainer.config.rehearsal import Rehearsal\n"
        "from trainer.config.schema import Config\n"
        "from trainer.pretrained.downloads import download_models\n"
        "download_models(Config.model_validate_json(sys.argv[1]), Rehearsal())\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()\n"
    )
    ranks = [
        subprocess.Popen([sys.executable, "-c", program, job("some/actor").model_dump_json()])
        for _ in range(3)
    ]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    together = sorted(hub.requests)
    shutil.rmtree(hub.cache)
    hub.requests.clear()
    download_models(job("some/actor"), REAL)
    assert together == sorted(hub.requests)
