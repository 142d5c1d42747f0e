"""A run's state, to and from sharded checkpoints that any number of ranks can read."""

import dataclasses
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from trainer.checkpoint.folder import Manifest, Progress, RunFolder, read_manifest, writing
from trainer.checkpoint.pretrained import write_pretrained
from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.inputs import Inputs
from trainer.parallel.optimizer import ShardedAdamW
from trainer.rank import Rank
from trainer.role import Role

#: With other values, the saved step would mean another place in the data, or another objective.
SAME_JOB = (
    "algorithm.adv_estimator",
    "algorithm.gamma",
    "algorithm.lam",
    "algorithm.norm_adv_by_std_in_grpo",
    "algorithm.use_kl_in_reward",
    "algorithm.kl_penalty",
    "algorithm.kl_ctrl.type",
    "actor_rollout_ref.actor.use_kl_loss",
    "actor_rollout_ref.actor.loss_agg_mode",
    "actor_rollout_ref.rollout.n",
    "reward.reward_model.enable",
    "data.train_batch_size",
    "data.shuffle",
    "data.seed",
    "trainer.seed",
)


def identity(config: Config, rehearsal: Rehearsal, inputs: Inputs) -> dict[str, Any]:
    """Models and data count by their content, so that they may move. The keys are part of the format."""
    fields = {key: config.value(key) for key in SAME_JOB}
    fields["data.train_files"] = inputs.prompts.fingerprint
    for name, source in inputs.sources.items():
        fields[f"{name}.weights"] = source.files.fingerprint() if source.files else "random"
        fields |= {f"{name}.shape.{key}": value for key, value in dataclasses.asdict(source.shape).items()}
    fields["rehearsal.emulate_or_lengths"] = rehearsal.emulate or rehearsal.lengths is not None
    return fields


def save(rank: Rank, folder: RunFolder | None, step: int, job: dict[str, Any] | None) -> Path | None:
    """Write a checkpoint of ``job``, or without one only the trained actor. Rank 0 has the ``folder``."""
    partial = Path(rank.config.trainer.default_local_dir).expanduser() / f"global_step_{step}.partial"
    group = rank.world.host_group
    try:
        with writing(partial.with_suffix("")):
            for name, role, optimizer in _learners(rank) if job else ():
                with _at_hand(role), _unwrapped():
                    dcp.save(_tensors(role, optimizer), checkpoint_id=partial / name, process_group=group)
                rank.meter.beat()
            write_pretrained(rank, partial / "actor" / "huggingface" if folder else None)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    progress = {
        name: Progress(optimizer_steps=optimizer.steps, rounds=role.rounds, skipped=role.skipped)
        for name, role, optimizer in _learners(rank)
    }
    manifest = Manifest(step=step, kl_coef=rank.kl.value, progress=progress, identity=job) if job else None
    return folder.publish(partial, manifest) if folder else None


def rehearse_save(rank: Rank) -> None:
    """Use the memory that saving does, and write nothing."""
    for _, role, _optimizer in _learners(rank):
        with _at_hand(role):
            rank.meter.sampler.poll()
    write_pretrained(rank, None)


def load(rank: Rank, checkpoint: Path) -> int:
    """Returns the checkpoint's step."""
    manifest, group = read_manifest(checkpoint), rank.world.host_group
    for name, role, optimizer in _learners(rank):
        try:
            with _at_hand(role), _unwrapped():
                dcp.load(_tensors(role, optimizer), checkpoint_id=checkpoint / name, process_group=group)
                role.weights.changed()
                role.state.changed()
        except OSError as error:
            raise InputError(
                f"Cannot read the checkpoint {checkpoint / name}: {error}\n"
                f"If it is damaged, move {checkpoint} away to resume from the one before."
            ) from error
        progress = manifest.progress[name]
        optimizer.steps = progress.optimizer_steps
        role.rounds, role.skipped = progress.rounds, progress.skipped
        rank.meter.beat()
    if rank.config.algorithm.kl_ctrl.type == "adaptive":
        rank.kl.value = manifest.kl_coef
    return manifest.step


def _learners(rank: Rank) -> list[tuple[str, Role, ShardedAdamW]]:
    return [(name, role, role.optimizer) for name, role in rank.roles.items() if role.optimizer]


def _tensors(role: Role, optimizer: ShardedAdamW) -> dict[str, dict[str, Tensor]]:
    return {
        "model": {name: p.detach() for name, p in role.model.named_parameters()},
        "optimizer": optimizer.moments,
    }


@contextmanager
def _at_hand(role: Role) -> Iterator[None]:
    role.weights.wait()
    role.state.wait()
    yield
    role.park()


@contextmanager
def _unwrapped() -> Iterator[None]:
    """torch wraps each rank's failure in one BaseException; raise the first as a file error."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    except dcp.CheckpointException as wrapped:
        error = next(iter(wrapped.failures.values()))[0]
        # A full disk surfaces as torch's own error while it closes the file.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise (cause if isinstance(cause, OSError) else OSError(str(cause))) from None
