"""Deciding, after an error, whether the ranks can still save the last finished step together."""

import gc
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from trainer.checkpoint.folder import Manifest
from trainer.parallel.optimizer import ShardedAdamW
from trainer.runtime.rank import Rank

#: How long a failed rank waits for its device and for its peers, which may be stuck in a collective.
PATIENCE = timedelta(seconds=10)


class Rescue:
    """Finds out whether a failed step left the weights whole. Every rank must make one, between steps."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        # A group of its own, because a peer may be waiting in any of the others.
        self._group = dist.new_group(backend="gloo") if rank.world.size > 1 else None
        self._shards = [
            (module, name, parameter)
            for role in rank.roles.values()
            for module in role.model.modules()
            for name, parameter in module.named_parameters(recurse=False)
        ]

    def obstacle(self, error: Exception, finished: Manifest) -> str | None:
        """Why the ``finished`` step cannot be saved, or None if every rank is ready to save it."""
        changed = torch.tensor([int(self._has_updated(error, finished))])
        try:
            # A device that becomes idle has no collective left that a peer never joined.
            ThreadPoolExecutor(1).submit(self._rank.world.synchronize).result(PATIENCE.total_seconds())
            if self._group is not None:
                dist.all_reduce(changed, group=self._group, async_op=True).wait(PATIENCE)
        except (RuntimeError, TimeoutError):
            return "another rank or the GPU does not answer"
        return "the next step had already changed some weights" if changed.item() else None

    def abandon_step(self, error: Exception) -> None:
        """Free the failed step's memory, and put the shards back where FSDP2 had left gathered weights."""
        traceback.clear_frames(error.__traceback__)
        for module, name, parameter in self._shards:
            parameter.grad = None
            module.register_parameter(name, parameter)
        with suppress(Exception):  # the engine may be asleep already, or be what failed
            self._rank.engine.sleep()
        gc.collect()

    def _has_updated(self, error: Exception, finished: Manifest) -> bool:
        """Whether an optimizer has stepped since, or was in the middle of a step."""
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_code.co_qualname == ShardedAdamW.step.__qualname__ for frame, _ in frames):
            return True
        return any(
            role.optimizer and role.optimizer.steps != finished.progress[name].optimizer_steps
            for name, role in self._rank.roles.items()
        )
