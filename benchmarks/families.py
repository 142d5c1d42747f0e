"""Time an update through transformers' own model against the fast decoder, on the same tokens.

    python -m benchmarks.families benchmarks/jobs/grpo-1.5b.yaml [KEY=VALUE ...]

The job's model must be a Qwen model. A sliding window that no layer uses sends it to transformers' code.
"""

import argparse
import gc
from pathlib import Path

from benchmarks.lora import update_seconds
from trainer.config.keys import MODEL, ROLLOUT
from trainer.config.load import load_job
from trainer.pretrained.model_config import load_shape
from trainer.runtime.startup import join


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", type=Path)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    job = load_job(arguments.job, arguments.overrides).config
    one_step = {"data.train_batch_size": job.actor_rollout_ref.actor.ppo_mini_batch_size}
    no_reference = {"actor_rollout_ref.actor.use_kl_loss": False, "algorithm.use_kl_in_reward": False}
    fast = job.with_values({f"{ROLLOUT}.name": "hf"} | one_step | no_reference)
    model = fast.actor_rollout_ref.model
    if (shape := load_shape(model)).family not in ("qwen2", "qwen3") or not shape.fast:
        parser.error("The job needs a dense Qwen model.")
    unused_window = {"use_sliding_window": True, "max_window_layers": shape.layers}
    stock = fast.with_values({f"{MODEL}.override_config": model.override_config | unused_window})
    world = join(fast, emulate=True)
    ours = update_seconds("The fast decoder", fast, world)
    gc.collect()  # FSDP2's hooks form cycles
    theirs = update_seconds("transformers' model", stock, world)
    print(f"Tokens/s through transformers' model ÷ the fast decoder: {ours / theirs:.3f}")


if __name__ == "__main__":
    main()
