"""A run's state, to and from sharded checkpoints that any number of ranks can read."""

import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed.checkpoint as dcp
from torch import Tensor

from trainer.checkpoint.adapter import write_adapter
from trainer.checkpoint.contents import ADAPTER_FOLDER, MODEL_FOLDER
from trainer.checkpoint.folder import Counters, Manifest, RunFolder, read_manifest, writing
from trainer.checkpoint.pretrained import write_pretrained
from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.parallel.optimizer import ShardedAdamW
from trainer.parallel.world import World
from trainer.runtime.rank import Rank
from trainer.runtime.role import Role

T = TypeVar("T")


def on_first_rank(world: World, action: Callable[[], T]) -> T:
    """Run ``action`` on rank 0. Every rank gets its result, or raises its ``RunError``."""

    def outcome() -> T | RunError:
        try:
            return action()
        except RunError as error:
            return error

    if isinstance(result := world.from_first(outcome), RunError):
        raise result
    return result


def describe(rank: Rank, step: int, identity: dict[str, Any]) -> Manifest:
    """The manifest that a checkpoint would have now."""
    progress = {
        name: Counters(optimizer_steps=optimizer.steps, rounds=role.rounds, skipped=role.skipped)
        for name, role, optimizer in _learners(rank)
    }
    return Manifest(
        step=step,
        kl_coef=rank.kl.value,
        progress=progress,
        identity=identity,
        untrained_prompts=rank.untrained_prompts,
    )


def save(rank: Rank, folder: RunFolder | None, step: int, manifest: Manifest | None) -> Path:
    """Write a checkpoint or, without a ``manifest``, only the trained actor. Rank 0 has the ``folder``.

    If the disk refuses, every rank raises the same ``RunError``, so the run can go on.
    """

    def begin() -> Path:
        assert folder is not None
        return folder.begin_save(step)

    def publish() -> Path:
        assert folder is not None
        with writing(final):
            if failure:
                raise failure
        return folder.publish(partial, manifest)

    partial, group = on_first_rank(rank.world, begin), rank.world.host_group
    final = partial.with_name(f"global_step_{step}")
    try:
        with writing(final):
            for name, role, optimizer in _learners(rank) if manifest else ():
                with _at_hand(role), _unwrapped():
                    dcp.save(_tensors(role, optimizer), checkpoint_id=partial / name, process_group=group)
                rank.meter.heartbeat()
        failure = _export(rank, partial if folder else None)
        return on_first_rank(rank.world, publish)
    except BaseException:
        if folder:
            shutil.rmtree(partial, ignore_errors=True)
        raise


def result_folders(config: Config) -> list[str]:
    """The folders of a save that hold the trained actor: its adapter, its whole weights, or both."""
    if not config.actor_rollout_ref.model.uses_lora:
        return [MODEL_FOLDER]
    return [ADAPTER_FOLDER, MODEL_FOLDER] if config.trainer.save_merged_model else [ADAPTER_FOLDER]


def _export(rank: Rank, folder: Path | None) -> OSError | None:
    """Write the trained actor. If that fails, still join the remaining gathers, in which the peers wait."""
    results = result_folders(rank.config)
    weights = rank.actor_weights() if MODEL_FOLDER in results else iter(())
    try:
        if ADAPTER_FOLDER in results:
            write_adapter(rank, folder and folder / ADAPTER_FOLDER)
        if MODEL_FOLDER in results:
            write_pretrained(rank, weights, folder and folder / MODEL_FOLDER)
    except OSError as error:
        for _ in weights:
            rank.meter.heartbeat()
        return error
    return None


def rehearse_save(rank: Rank) -> None:
    """Use the memory that saving does, and write nothing."""
    for _, role, _optimizer in _learners(rank):
        with _at_hand(role):
            rank.meter.sampler.poll()
    _export(rank, None)


def load(rank: Rank, checkpoint: Path) -> Manifest:
    """Load a checkpoint into the rank's trained models and their optimizers."""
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
        rank.meter.heartbeat()
    rank.untrained_prompts = manifest.untrained_prompts
    control = rank.config.algorithm.kl_ctrl
    # A user who resumes with another kl_coef wants that one, not what the old one had adapted to.
    same_start = manifest.identity.get("algorithm.kl_ctrl.kl_coef", control.kl_coef) == control.kl_coef
    if control.type == "adaptive" and same_start:
        rank.kl.value = manifest.kl_coef
    return manifest


def _learners(rank: Rank) -> list[tuple[str, Role, ShardedAdamW]]:
    return [(name, role, role.optimizer) for name, role in rank.roles.items() if role.optimizer]


def _tensors(role: Role, optimizer: ShardedAdamW) -> dict[str, dict[str, Tensor]]:
    """What training changes. Frozen weights are read from the model's own files again."""
    return {
        "model": {name: p.detach() for name, p in role.model.named_parameters() if p.requires_grad},
        "optimizer": optimizer.moments,
    }


@contextmanager
def _at_hand(role: Role) -> Iterator[None]:
    role.weights.wait()
    role.state.wait()
    yield
    role.offload()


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
