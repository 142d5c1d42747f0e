"""verl 0.9.1's own FSDP2 worker on the same work, called in this process: ``MODEL example|expert``.

Run it with a Python that has verl. As in this trainer's emulation, it is rank 0 and its peers mirror it.
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from hydra import compose, initialize_config_module
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM
from verl.utils import tensordict_utils
from verl.utils.device import set_expandable_segments
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.utils.padding import left_right_2_no_padding, no_padding_2_padding

from benchmarks.speed import work

PRESETS = Path(__file__).parents[2] / "trainer/specs/presets.json"
EXPERT = [
    "model.use_liger=True",
    "model.enable_gradient_checkpointing=False",
    "++actor.optim.override_optimizer_config={fused:True}",
]


def emulate(ranks: int) -> None:
    """Make this process rank 0 of ``ranks``, with peers that mirror it."""

    def gather(output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        for row in output_tensor.view(ranks, -1)[1:]:
            row.copy_(input_tensor)

    def scatter(output: torch.Tensor, input: torch.Tensor, **_: Any) -> None:
        output.copy_(input[: output.numel()])

    os.environ.update(
        RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    mock.patch.multiple(dist, all_gather_into_tensor=gather, reduce_scatter_tensor=scatter).start()


def drawn_on_the_gpu(*, config: Any, torch_dtype: torch.dtype, **_: Any) -> Any:
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch_dtype)


def start_worker(model: str, setting: str, folder: str) -> Any:
    """Build verl's actor worker with random weights, at the example or the expert setting."""
    limit = 12288 if setting == "expert" else 24000
    keys = [
        f"model.path={folder}",
        "+model.load_tokenizer=False",
        "model.use_remove_padding=True",
        "actor.strategy=fsdp2",
        "actor.use_dynamic_bsz=True",
        f"actor.ppo_max_token_len_per_gpu={limit}",
        f"actor.ppo_mini_batch_size={work.SEQUENCES * work.MODELS[model]}",
        "rollout.log_prob_max_token_len_per_gpu=24000",  # no gradients, so nothing asks for less
        *(EXPERT if setting == "expert" else []),
    ]
    overrides = [re.sub(r"^\+*", r"\g<0>actor_rollout_ref.", key) for key in keys]
    with initialize_config_module("verl.trainer.config", version_base=None):
        worker = ActorRolloutRefWorker(compose("ppo_trainer", overrides).actor_rollout_ref, role="actor")
    with mock.patch.object(AutoModelForCausalLM, "from_pretrained", drawn_on_the_gpu):
        worker.init_model()
    set_expandable_segments(True)  # as a verl job has it from its first weight sync on
    return worker


def random_batch(vocab: int) -> Any:
    tokens = torch.randint(vocab, (work.SEQUENCES, work.PROMPT + work.RESPONSE))
    prompts, responses = tokens.split([work.PROMPT, work.RESPONSE], dim=1)
    fields = {
        "input_ids": tokens,
        "prompts": prompts,
        "responses": responses,
        "attention_mask": torch.ones_like(tokens),
        "response_mask": torch.ones_like(responses),
        "position_ids": torch.arange(tokens.shape[1]).expand_as(tokens).clone(),
        "advantages": torch.randn(responses.shape),
    }
    return left_right_2_no_padding(tensordict_utils.get_tensordict(fields, {"temperature": 1.0}))


def main(model: str, setting: str) -> None:
    repeats, ranks = work.wait_for_turn(), work.MODELS[model]
    fields = json.loads(PRESETS.read_text())[model]
    fields = {key: value for key, value in fields.items() if value is not None and key != "hub_id"}
    torch.cuda.set_device(0)
    emulate(ranks)
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(**fields, architectures=["Qwen2ForCausalLM"]).save_pretrained(folder)
        worker = start_worker(model, setting, folder)
    work.report_versions(f"{model} verl", "verl", "torch", "transformers", "liger-kernel")
    batch, outputs = random_batch(fields["vocab_size"]), []

    def asking(**options: Any) -> Any:
        request = batch.copy()
        tensordict_utils.assign_non_tensor(request, **options)
        return request

    def log_probs() -> None:
        outputs.append(worker.compute_log_prob(asking(calculate_entropy=True, compute_loss=False)))

    def update() -> None:
        sizes = dict.fromkeys(("global_batch_size", "mini_batch_size"), work.SEQUENCES * ranks)
        worker.update_actor(asking(calculate_entropy=False, compute_loss=True, epochs=1, **sizes))

    work.report(f"{model} verl log-prob {setting}", **work.timed(log_probs, repeats))
    batch["old_log_probs"] = no_padding_2_padding(outputs[-1]["log_probs"], batch).float()
    work.report(f"{model} verl update {setting}", **work.timed(update, repeats))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
