"""One model as a rank holds and runs it: the sizes that every other part of the estimate starts from."""

import math
from dataclasses import dataclass
from typing import Self

from trainer.config.roles import RoleConfig, previews_mini_batches
from trainer.config.schema import Config, Fsdp
from trainer.pretrained.adapter import AdapterSize, adapter_of
from trainer.specs.families import Shape

FP32 = 4
#: Per-token columns that a pass keeps on the device without rollout correction: its inputs and outputs.
COLUMNS = 6


def compute_width(config: Config) -> int:
    """Bytes in a number of the compute precision."""
    return 2 if config.trainer.device == "cuda" and config.trainer.mixed_precision == "bf16" else FP32


@dataclass(frozen=True)
class Layout:
    """How one model is sharded, stored and run on a rank."""

    shape: Shape
    fsdp: Fsdp
    shards: int
    replicas: int
    ulysses: int
    width: int  # bytes in a number of the compute precision
    trained: bool
    on_gpu: bool
    fused_ops: bool
    fused_head: bool
    head_chunk: int  # 0 for a scalar head
    checkpointed: int | None  # the first layers, recomputed whole; None if nothing is recomputed
    offloads_activations: bool
    columns: int = COLUMNS  # per-token columns that a pass keeps on the device at most
    lora: AdapterSize | None = None  # of the reference model too, whose pass gathers the actor's adapter

    @classmethod
    def of(cls, config: Config, role: RoleConfig, shape: Shape) -> Self:
        model, ranks, on_gpu = role.model, config.world_size, config.trainer.device == "cuda"
        shards = role.fsdp.fsdp_size if 0 < role.fsdp.fsdp_size < ranks else ranks
        whole = math.ceil(model.gradient_checkpointing_share * shape.layers - 1e-9)
        correction = config.algorithm.rollout_correction
        return cls(
            shape=shape,
            fsdp=role.fsdp,
            shards=shards,
            replicas=ranks // shards,
            ulysses=role.ulysses,
            width=compute_width(config),
            trained=role.learner is not None,
            on_gpu=on_gpu,
            fused_ops=on_gpu and model.use_liger,
            fused_head=on_gpu and model.use_fused_kernels,
            head_chunk=role.head_chunk,
            checkpointed=whole if model.enable_gradient_checkpointing else None,
            # On a CPU they would only move within the same memory.
            offloads_activations=on_gpu and model.enable_activation_offload,
            columns=COLUMNS + correction.weighs + correction.rejects + previews_mini_batches(config),
            lora=adapter.size if (adapter := adapter_of(role.model, shape)) else None,
        )

    @property
    def tied(self) -> bool:
        """Whether the embedding is also the head, and so stays gathered for the whole pass."""
        return self.shape.tied and self.head_chunk > 0

    @property
    def own_head(self) -> bool:
        """Whether the head is a second table, in an FSDP2 unit of its own."""
        return not self.shape.tied and self.head_chunk > 0

    @property
    def parameters(self) -> int:
        return self.shape.parameters(language_head=self.head_chunk > 0)

    @property
    def trains_base(self) -> bool:
        """Whether the model's own weights get gradients, and not only an adapter."""
        return self.trained and not self.lora

    @property
    def adapter_parameters(self) -> int:
        return self.lora.parameters if self.lora else 0

    @property
    def trained_parameters(self) -> int:
        return (self.adapter_parameters or self.parameters) * self.trained

    @property
    def stored_width(self) -> int:
        """Bytes per stored weight of the model's own. What is trained is stored in fp32."""
        return FP32 if self.trains_base else self.width

    @property
    def weight_bytes(self) -> float:
        return (self.stored_width * self.parameters + FP32 * self.adapter_parameters) / self.shards

    @property
    def optimizer_bytes(self) -> float:
        return 2 * FP32 * self.trained_parameters / self.shards

    @property
    def offloads_weights(self) -> bool:
        return self.fsdp.param_offload and not self.fsdp.offload_policy

    @property
    def offloads_state(self) -> bool:
        return self.fsdp.optimizer_offload and not self.fsdp.offload_policy
