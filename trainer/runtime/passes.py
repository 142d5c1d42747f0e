"""Running a model over a batch's micro-batches: forward only, or to add up a gradient."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainer.algorithms.aggregation import CountedTokens, MiniBatchSize
from trainer.algorithms.objectives import Objective, Terms
from trainer.batching.batch import Batch, Ints
from trainer.batching.micro_batches import MicroBatch, MicroBatchPlanner, WholePass
from trainer.batching.packing import Pack, pack
from trainer.config.roles import Batching
from trainer.parallel import ulysses
from trainer.parallel.sharding import schedule
from trainer.runtime.role import Role


@dataclass
class Sums:
    """This rank's part of a mini-batch's metrics, on the device."""

    tokens: Tensor  # that ``means`` are summed over
    losses: dict[str, Tensor] = field(default_factory=dict)
    means: dict[str, Tensor] = field(default_factory=dict)

    def add(self, terms: Terms) -> None:
        self.tokens = self.tokens + terms.mask.sum()
        for name, value in terms.losses.items():
            self.losses[name] = self.losses.get(name, 0) + value.detach().float()
        for name, values in terms.means.items():
            self.means[name] = self.means.get(name, 0) + values.detach().float() @ terms.mask


class Pass:
    """One model running over one batch. Nothing in its micro-batch loops waits for the device."""

    def __init__(
        self,
        role: Role,
        batch: Batch,
        batching: Batching,
        temperature: float = 1.0,
        micro_batches: WholePass | None = None,
        columns: Sequence[str] = (),
    ) -> None:
        self.role, self.world, self.temperature = role, role.world, temperature
        self.micro_batches = micro_batches or WholePass()
        self._peers = self.world.neighbours(role.config.ulysses)
        own = batch.only(columns)
        pooled = {self.world.rank: own}
        if len(self._peers) > 1:  # ranks that split sequences between them pool their rows first
            pooled = self.world.exchange(dict.fromkeys(self._peers, own))
        self.batch = own.joined([pooled[rank] for rank in self._peers])
        first = sum(len(pooled[rank].rows) for rank in self._peers if rank < self.world.rank)
        self._own_rows = slice(first, first + len(batch.rows))
        self.planner: MicroBatchPlanner = role.planner(self.batch, batching)
        self.columns = {name: self.flat(column) for name, column in self.batch.columns.items()}
        # Not a closure over self, whose cycle would keep these tensors until the garbage collector runs.
        cells = len(self.batch.rows) * self.batch.width + 1
        zeros = partial(torch.zeros, cells, dtype=torch.float32, device=self.world.device)
        self._outputs: defaultdict[int, Tensor] = defaultdict(zeros)

    def flat(self, column: Tensor) -> Tensor:
        """A column on the device, with one more cell, a zero, for filler tokens."""
        return torch.cat((column.flatten(), column.new_zeros(1))).to(self.world.device)

    def add_columns(self, own: Mapping[str, Tensor]) -> None:
        """Give the objective these columns of this rank's rows too."""
        pooled = self.world.exchange(dict.fromkeys(self._peers, own)) if len(self._peers) > 1 else None
        for name, column in own.items():
            parts = [pooled[rank][name] for rank in self._peers] if pooled else [column]
            self.columns[name] = self.flat(torch.cat(parts))

    def plans(
        self, groups: Sequence[Ints], optimizer_steps: int = 0, left_out: Collection[int] = ()
    ) -> list[list[MicroBatch]]:
        """Micro-batches for each group of row indices, as many on this rank as on every other."""
        plan_of = partial(self.planner.plan, left_out=frozenset(left_out))
        plans = [plan_of(rows.tolist()) for rows in groups]
        counts = self.world.max(torch.tensor([len(plan) for plan in plans])).tolist()
        for at, count in enumerate(counts):
            if len(plans[at]) < count:
                plans[at] = plan_of(groups[at].tolist(), count)
        tokens = sum(self.planner.tokens(micro_batch) for plan in plans for micro_batch in plan)
        self.micro_batches.begin(sum(counts), tokens, optimizer_steps)
        return plans

    def infer(self, only: Collection[int] | None = None, *, sum_pi_squared: bool = False) -> list[Tensor]:
        """The model's outputs for this rank's rows, each ``[rows, width]`` on the host.

        Given ``only``, just the sequences with those ids run. ``sum_pi_squared`` asks for that output too.
        """
        left_out = () if only is None else np.flatnonzero(~np.isin(self.batch.ids, list(only))).tolist()
        (plan,) = self.plans([np.arange(len(self.batch.rows))], left_out=left_out)
        self._infer((each for each, _ in self.micro_batches.iterate(plan, self.planner)), sum_pi_squared)
        return self.outputs()

    def preview(self, plan: Sequence[MicroBatch]) -> Tensor:
        """The first output for this rank's rows, after a forward pass over an update's next mini-batch."""
        with self.micro_batches.preview(plan, self.planner) as micro_batches:
            self._infer(micro_batches)
            return self.outputs()[0]

    def accumulate(self, plan: Sequence[MicroBatch], size: MiniBatchSize, objective: Objective) -> Sums:
        """Add up the gradient of a mini-batch of this size, and this rank's part of its metrics."""
        settings, root = self.role.config.fsdp, self.role.units[0]
        schedule(self.role.units, settings, training=True)
        sums = Sums(torch.zeros((), device=self.world.device))
        for micro_batch, last in self.micro_batches.iterate(plan, self.planner):
            root.set_requires_gradient_sync(last or not settings.use_no_sync_for_gradient_accumulation)
            # Until replicas meet, gradients add up on the GPU. Under offload_policy they then go to the host.
            root.set_requires_all_reduce(last or (settings.offload_policy and settings.accumulate_on_host))
            root.set_reshard_after_backward(last or settings.reshard_after_forward)
            packed, outputs = self._forward(micro_batch)
            self.role.state.fetch()  # if it has waited for another model's to leave
            columns = {name: column[packed.cells] for name, column in self.columns.items()}
            inside = (packed.cells < len(self.batch.rows) * self.batch.width).float()
            mask = columns.get("response_mask", inside)
            terms = objective(
                outputs, columns, CountedTokens(mask, size, partial(self._sequence_sum, packed))
            )
            (terms.loss * self.world.size).backward()  # FSDP2 averages over the ranks
            sums.add(terms)
        return sums

    def outputs(self) -> list[Tensor]:
        """The latest outputs for each of this rank's rows."""
        results = torch.stack(list(self._outputs.values()))
        if len(self._peers) > 1:
            self.world.merge(results, self.world.group(len(self._peers)))
        columns = results[:, :-1].unflatten(1, (len(self.batch.rows), self.batch.width))
        return list(columns[:, self._own_rows].cpu())

    def forget_outputs(self, rows: Ints) -> None:
        """Call before these rows run again: Ulysses peers add up their outputs, and may split a row anew."""
        for output in self._outputs.values() if len(self._peers) > 1 else ():
            output[:-1].view(-1, self.batch.width)[rows] = 0

    def _sequence_sum(self, packed: Pack, values: Tensor) -> Tensor:
        # A filler token's cell lies past the last row, so it counts as a sequence of its own.
        sequences = len(self.batch.rows) + 1
        group = self.world.group(len(self._peers)) if len(self._peers) > 1 else None
        return ulysses.sequence_sum(values, packed.cells // self.batch.width, sequences, group)

    @torch.no_grad()
    def _infer(self, micro_batches: Iterable[MicroBatch], sum_pi_squared: bool = False) -> None:
        schedule(self.role.units, self.role.config.fsdp, training=False)
        for micro_batch in micro_batches:
            self._forward(micro_batch, sum_pi_squared)
        for unit in self.role.units:
            unit.reshard()

    def _forward(
        self, micro_batch: MicroBatch, sum_pi_squared: bool = False
    ) -> tuple[Pack, tuple[Tensor, ...]]:
        part, parts = self._peers.index(self.world.rank), len(self._peers)
        device, padded = self.world.device, self.planner.padded
        packed = pack(self.batch, micro_batch, device, padded=padded, part=part, parts=parts)
        outputs = self.role(packed, self.temperature, sum_pi_squared)
        for index, output in enumerate(outputs):
            self._outputs[index].index_copy_(0, packed.cells, output.detach())
        self.role.heartbeat()
        return packed, outputs
