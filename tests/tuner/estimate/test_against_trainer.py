"""The estimate's tensors against the bytes that the real trainer allocates, which repeat exactly."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import pytest

from trainer.config.load import load_job
from trainer.config.roles import roles
from trainer.pretrained.model_config import load_shape
from trainer.specs.presets import presets
from trainer.units import GIB
from tuner.estimate.memory.layout import Layout
from tuner.estimate.memory.model import MemoryModel

ROOT = Path(__file__).parents[3]
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 2048,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
JOB = {
    "data.max_prompt_length": 32,
    "data.max_response_length": 64,
    "data.train_batch_size": 64,
    "actor.ppo_max_token_len_per_gpu": 512,
    "critic.ppo_max_token_len_per_gpu": 512,
    "actor.entropy_from_logits_chunk_size": 32,
    "ref.entropy_from_logits_chunk_size": 32,
    "rollout.checkpoint_engine.update_weights_bucket_megabytes": 1,
}
#: So few tokens beside such wide layers that FSDP2's buffers decide the peak, and not the activations.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
FEW_TOKENS = {"actor.ppo_max_token_len_per_gpu": 96, "critic.ppo_max_token_len_per_gpu": 96}

MODEL, FSDP = "actor_rollout_ref.model", "actor.fsdp_config"
TIED, QWEN3, MOE = "qwen2.5-1.5b", "qwen3-4b", "qwen3-30b-a3b"
SYNC = ("update_weights", "old_log_prob", "update_actor")
ALL = (*SYNC, "ref", "values", "update_critic")
SHARE = f"{MODEL}.gradient_checkpointing_share"
NO_CHECKPOINTS = {f"{MODEL}.enable_gradient_checkpointing": False}
LORA = {f"{MODEL}.lora_rank": 8, "critic.model.lora_rank": 8}
REWARD_MODEL = {
    "reward_model.enable": True,
    "reward_model.model_path": "{folder}",
    "reward_model.forward_max_token_len_per_gpu": 600,
}
PADDED = {
    "actor.ppo_micro_batch_size_per_gpu": 6,
    "rollout.log_prob_micro_batch_size_per_gpu": 8,
    f"{MODEL}.use_remove_padding": False,
}


@dataclass(frozen=True)
class Case:
    keys: dict
    model: str = "qwen2-7b"
    phases: tuple = ("old_log_prob", "update_actor")
    wide: bool = False
    dtype: str = "float32"
    fused: bool = False  # with stand-ins that allocate as the GPU's kernels do
    whole: bool = False  # the phase itself at maximum lengths, not only its fullest micro-batch

    def config(self, folder):
        folder.mkdir()
        fields = {key: value for key, value in presets()[self.model].items() if key != "hub_id"}
        (folder / "config.json").write_text(json.dumps(fields | SHAPE | (WIDE if self.wide else {})))
        keys = JOB | (FEW_TOKENS if self.wide else {}) | self.keys
        overrides = [f"{key}={str(value).format(folder=folder)}" for key, value in keys.items()]
        return load_job(None, overrides, model=str(folder), gpus=4, device="cpu").config

    def estimate(self, config):
        def layout(*arguments, real=Layout.of):
            width = 2 if self.dtype == "bfloat16" else 4
            return replace(real(*arguments), width=width, fused_ops=self.fused, fused_head=self.fused)

        model = MemoryModel({name: load_shape(role.model) for name, role in roles(config).items()}, 1.0)
        with mock.patch.object(Layout, "of", layout):
            phases = model.phases(config)
        wanted = dict.fromkeys(self.phases, ("gradients", "gathered", "activations", "head"))
        sizes = {name: sum(phases[name].parts[part] for part in parts) for name, parts in wanted.items()}
        sizes["shards"] = phases["adv"].parts["weights"] + phases["adv"].parts["optimizer"]
        return {name: gib * GIB for name, gib in sizes.items()}


CASES = {
    "checkpointed": Case({}, phases=ALL),
    "nothing recomputed": Case(NO_CHECKPOINTS),
    "half checkpointed": Case({SHARE: 0.5}, TIED),
    "qwen3": Case(NO_CHECKPOINTS, QWEN3),
    "large head chunk": Case({"actor.entropy_from_logits_chunk_size": 2048}),
    "fixed size, padded": Case(PADDED),
    "ulysses": Case(NO_CHECKPOINTS | {"actor.ulysses_sequence_parallel_size": 4}),
    "shared prompts": Case(NO_CHECKPOINTS | {"algorithm.adv_estimator": "grpo", "rollout.n": 4}),
    "reward model": Case(REWARD_MODEL, phases=("reward",)),
    "bf16": Case(NO_CHECKPOINTS, dtype="bfloat16"),
    "fused": Case({}, dtype="bfloat16", fused=True, phases=("old_log_prob", "update_actor", "update_critic")),
    "fused, nothing recomputed": Case(NO_CHECKPOINTS, QWEN3, dtype="bfloat16", fused=True),
    "fused, cheap recompute": Case({SHARE: 0.0}, dtype="bfloat16", fused=True),
    "buffers": Case({}, phases=ALL, wide=True, dtype="bfloat16"),
    "buffers, tied": Case({}, TIED, SYNC, wide=True, dtype="bfloat16"),
    "one shard": Case({f"{FSDP}.fsdp_size": 1}, TIED, SYNC, wide=True, dtype="bfloat16"),
    "two shards": Case({f"{FSDP}.fsdp_size": 2}, wide=True),
    "one micro-batch": Case({"data.train_batch_size": 4, "actor.ppo_max_token_len_per_gpu": 4096}, wide=True),
    "no reshard": Case(
        {f"{FSDP}.reshard_after_forward": False, "data.train_batch_size": 12}, wide=True, whole=True
    ),
    "no sync": Case({f"{FSDP}.use_no_sync_for_gradient_accumulation": True}, wide=True),
    "experts": Case({}, MOE, ALL),
    "experts, nothing recomputed": Case(NO_CHECKPOINTS, MOE, dtype="bfloat16", fused=True),
    "experts, buffers": Case({}, MOE, SYNC, wide=True, dtype="bfloat16"),
    "gemma": Case({}, "gemma-2-2b", ("update_actor", "update_critic"), dtype="bfloat16"),
    "gemma, half checkpointed": Case({SHARE: 0.5}, "gemma-3-1b-it", dtype="bfloat16"),
    "other prefetch": Case({f"{FSDP}.forward_prefetch": True, f"{FSDP}.backward_prefetch": False}, wide=True),
    "lora": Case(LORA, phases=ALL[1:]),
    "lora, nothing recomputed": Case(LORA | NO_CHECKPOINTS, QWEN3, dtype="bfloat16"),
    "lora, fused": Case(LORA | {SHARE: 0.5}, TIED, dtype="bfloat16", fused=True),
    "lora, buffers": Case(LORA, phases=ALL[1:], wide=True, dtype="bfloat16", fused=True),
    "lora, one shard": Case(LORA | {f"{FSDP}.fsdp_size": 1}, TIED, SYNC, wide=True, dtype="bfloat16"),
}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Each case's config and peaks, all from one process."""
    folder = tmp_path_factory.mktemp("peaks")
    configs = [case.config(folder / str(index)) for index, case in enumerate(CASES.values())]
    cases = [
        vars(case) | {"config": config.model_dump(mode="json")}
        for case, config in zip(CASES.values(), configs, strict=True)
    ]
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, "-m", "tests.support.tensor_peaks", folder / "cases.json", folder / "out.json"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    peaks = json.loads((folder / "out.json").read_text())
    return dict(zip(CASES, zip(configs, peaks, strict=True), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_estimate_matches_the_allocated_peak(measured, name):
    config, peaks = measured[name]
    assert CASES[name].estimate(config) == pytest.approx(peaks, rel=0.05)
