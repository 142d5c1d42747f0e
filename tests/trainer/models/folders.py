"""Model folders in the forms in which models are published."""

import json

import torch
from safetensors.torch import load_file, save_file

from trainer.config.schema import Config

ACTOR, CRITIC = "actor_rollout_ref.model", "critic.model"


def job(actor, critic=None, **values):
    """GRPO, or PPO if there is a critic."""
    models = {f"{ACTOR}.path": str(actor), f"{CRITIC}.path": str(critic or actor)}
    algorithm = {
        "algorithm.adv_estimator": "gae" if critic else "grpo",
        "actor_rollout_ref.rollout.name": "hf",
    }
    return Config().with_values(models | algorithm | values)


def edit_json(file, *dropped, **fields):
    kept = {key: value for key, value in json.loads(file.read_text()).items() if key not in dropped}
    file.write_text(json.dumps(kept | fields))


def store_weights(folder, name, shards=1, keep=False):
    """Store ``model.safetensors`` again under this name, whose suffix gives the format."""
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    if not keep:
        (folder / "model.safetensors").unlink()
    stem, suffix = name.split(".")
    save = torch.save if suffix == "bin" else save_file
    if shards == 1:
        save(tensors, folder / name)
        return folder
    files = {key: f"{stem}-{index % shards + 1}.{suffix}" for index, key in enumerate(tensors)}
    for file in set(files.values()):
        save({key: each for key, each in tensors.items() if files[key] == file}, folder / file)
    (folder / f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
